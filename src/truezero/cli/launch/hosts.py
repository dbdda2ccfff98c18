"""Which hosts and devices a job uses: the hostfile, `--include`, `--exclude` and the counts."""

import argparse
import json
import re
from pathlib import Path

from truezero.cli.launch import machine
from truezero.config.limits import path_fault
from truezero.errors import UsageError

Cluster = dict[str, list[str]]  # the device ids of each host, in the order of node ranks

DEFAULT_PORT = 29500
_DEFAULT_HOSTFILE = Path("/job/hostfile")  # the `deepspeed` command's default
_MOST_SLOTS = 4096
_MOST_SLOTS_IN_ALL = 2**20
_MOST_BYTES = 16 << 20


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The numbered lines of a small text file that are neither blank nor comments."""
    if fault := path_fault(path):
        raise UsageError(f"Cannot read {str(path)!r:.200}: the path {fault}.")
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            raise UsageError(f"{path} is over {_MOST_BYTES >> 20} MB. Check that this is the file you meant.")
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not text. Save it as UTF-8.") from error
    lines = enumerate((line.strip() for line in text.splitlines()), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def read_hostfile(path: Path) -> Cluster:
    cluster: Cluster = {}
    total = 0
    for number, line in read_lines(path):
        # A name that began with a dash would be an option to ssh.
        entry = re.match(r"(\w[\w.@:%-]*)\s+slots\s*=\s*(\d+)(\s|#|$)", line)
        if entry is None:
            raise UsageError(
                f"{path}, line {number}: expected `NAME slots=N`, as in `node1 slots=8`, not {line!r:.200}."
            )
        slots = float(entry[2])  # `int` refuses thousands of digits
        if not 0 < slots <= _MOST_SLOTS:
            raise UsageError(f"{path}, line {number}: slots is {entry[2]:.40}, but must be from 1 to {_MOST_SLOTS}.")
        if (total := total + int(slots)) > _MOST_SLOTS_IN_ALL:
            raise UsageError(f"{path}, line {number}: over {_MOST_SLOTS_IN_ALL:,} slots so far. Check the counts.")
        if entry[1] in cluster:
            raise UsageError(f"{path}, line {number}: {entry[1]} is listed twice. Keep one line for each host.")
        cluster[entry[1]] = [str(slot) for slot in range(int(slots))]
    if not cluster:
        raise UsageError(f"{path} names no host. Add a line `NAME slots=N` for each.")
    return cluster


def _named(spec: str, cluster: Cluster) -> Cluster:
    """What a filter such as `a@b:0,2` names in `cluster`."""
    named: Cluster = {}
    for part in spec.split("@"):
        host, colon, listed = (piece.strip() for piece in part.partition(":"))
        if host not in cluster:
            raise UsageError(f"{spec!r} names the host {host!r}, but the hosts are: {', '.join(cluster)}.")
        devices = [device.strip() for device in listed.split(",")] if colon else cluster[host]
        if missing := [device for device in devices if device not in cluster[host]]:
            raise UsageError(f"{spec!r} names device {missing[0]!r}, but {host} has: {','.join(cluster[host])}.")
        named.setdefault(host, []).extend(devices)
    return named


def _filtered(cluster: Cluster, args: argparse.Namespace) -> Cluster:
    if not args.include and not args.exclude:
        return cluster
    named = _named(args.include or args.exclude, cluster)
    kept = {
        host: [device for device in devices if (device in named.get(host, ())) == bool(args.include)]
        for host, devices in cluster.items()
    }
    if not any(kept.values()):
        raise UsageError(f"--exclude {args.exclude!r} leaves nothing to run on.")
    return {host: devices for host, devices in kept.items() if devices}


def choose(args: argparse.Namespace) -> Cluster | None:
    """The hosts of the job, or None where no hostfile is in play."""
    placed_for_torchrun = args.nnodes != "1:1" or args.rdzv_endpoint or args.standalone
    if args.hostfile and placed_for_torchrun:
        raise UsageError("--hostfile already names the nodes. Leave out --nnodes, --standalone and --rdzv-endpoint.")
    if not args.hostfile and (placed_for_torchrun or args.nproc_per_node or not _DEFAULT_HOSTFILE.is_file()):
        if (args.num_nodes or 1) > 1 or args.force_multi:
            raise UsageError("Other nodes are known only through a hostfile. Add --hostfile FILE.")
        return None
    path = Path(args.hostfile or _DEFAULT_HOSTFILE)
    cluster = _filtered(read_hostfile(path), args)
    if (args.num_nodes or 0) > len(cluster):
        raise UsageError(f"--num_nodes is {args.num_nodes}, but {path} names only {len(cluster)}.")
    return dict(list(cluster.items())[: args.num_nodes])


def local_devices(args: argparse.Namespace) -> list[str] | None:
    """The devices that `--include` or `--exclude` picks on this machine, if either is given."""
    if not args.include and not args.exclude:
        return None
    places_on_cpu = sorted(set(re.findall(r"\d+", args.include or "")), key=int) or ["0"]
    return _filtered({"localhost": machine.visible_devices() or places_on_cpu}, args)["localhost"]


def place(args: argparse.Namespace, cluster: Cluster, node_rank: int) -> tuple[argparse.Namespace, list[str] | None]:
    """The options and the picked devices for one node of `cluster`."""
    devices = list(cluster.values())[node_rank]
    placed = argparse.Namespace(**vars(args))
    placed.nnodes, placed.node_rank = str(len(cluster)), node_rank
    placed.nproc_per_node = args.nproc_per_node or str(args.num_gpus or len(devices))
    return placed, devices if args.include or args.exclude else None


def place_by_hand(args: argparse.Namespace, cluster: Cluster) -> tuple[argparse.Namespace, list[str] | None]:
    """`place` for this machine, under `--no_ssh`, where the user starts the launcher on each node."""
    if len(cluster) > 1:
        if args.node_rank not in range(len(cluster)):
            raise UsageError(
                f"--no_ssh needs --node_rank, from 0 to {len(cluster) - 1}: this host's place in the file."
            )
        args.master_addr = args.master_addr or next(iter(cluster)).rpartition("@")[2]
    return place(args, cluster, args.node_rank if len(cluster) > 1 else 0)
