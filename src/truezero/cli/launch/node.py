"""Starts the ranks of one node through torchrun's machinery, and says how they ended."""

import argparse
import json
import logging
import os
import signal
import socket
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.run as torchrun
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.elastic.utils import macros

from truezero import launcher_protocol, log
from truezero.cli.launch import failures, hosts, machine, rendezvous, signal_relay, worker
from truezero.compat import alias
from truezero.cores import usable_cores
from truezero.distributed import launchers
from truezero.distributed.startup import SHARED_DEVICES_VARIABLE
from truezero.errors import RankError, UsageError

_RECEIPTS = "receipts"


def _count_ranks(args: argparse.Namespace, devices: list[str] | None) -> int:
    if devices is not None:
        machine.restrict_devices(devices)
        return len(devices)
    visible = len(machine.visible_devices())
    if args.num_gpus and 0 < visible < args.num_gpus:
        raise UsageError(f"--num_gpus is {args.num_gpus}, but this machine shows only {visible}.")
    try:
        ranks = torchrun.determine_local_world_size(args.nproc_per_node or str(args.num_gpus or visible or 1))
    except ValueError as error:
        raise UsageError(f"--nproc-per-node {args.nproc_per_node}: {error}") from error
    if ranks < 1:
        raise UsageError(f"--nproc-per-node is {ranks}. Give at least 1.")
    return ranks


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _fill_in_rendezvous(args: argparse.Namespace) -> None:
    try:
        fewest, most = torchrun.parse_min_max_nnodes(args.nnodes)
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"--nnodes {args.nnodes} is neither a number nor MIN:MAX.") from error
    if not 0 < fewest <= most or args.max_restarts < 0:
        raise UsageError("--nnodes must be at least 1, with MIN no more than MAX, and --max-restarts at least 0.")
    if most > 1 and (task := launchers.slurm_task(most)) is not None:  # `srun` has started one launcher on each node.
        args.node_rank = task if args.node_rank is None else args.node_rank
        if args.master_addr is None:
            args.master_addr, args.master_port = launchers.slurm_master(), args.master_port or launchers.slurm_port()
    args.node_rank = args.node_rank or 0
    if args.rdzv_backend == "static" and args.node_rank not in range(most):
        raise UsageError(f"--node_rank is {args.node_rank}, but the nodes are numbered 0 to {most - 1}.")
    args.master_addr = args.master_addr or "127.0.0.1"
    # A single-node job needs no fixed port, so concurrent jobs never collide.
    args.master_port = args.master_port or (_free_port() if most == 1 else hosts.DEFAULT_PORT)


def _set_environment(args: argparse.Namespace, ranks: int, errors: Path) -> None:
    alias.add_to_environment(os.environ)
    (errors / _RECEIPTS).mkdir()
    os.environ[launcher_protocol.RECEIPTS_VARIABLE] = str(errors / _RECEIPTS)
    if args.audit:
        os.environ["TRUEZERO_AUDIT"] = "1"
    if args.fast:
        os.environ["TRUEZERO_FAST"] = "1"
    if args.profile_steps:
        os.environ["TRUEZERO_PROFILE_STEPS"] = args.profile_steps
    if args.memory_budget:
        os.environ["TRUEZERO_MEMORY_BUDGET"] = args.memory_budget
    if 0 < (visible := len(machine.visible_devices())) < ranks:
        os.environ[SHARED_DEVICES_VARIABLE] = "1"
        log.warn(f"More ranks ({ranks}) than devices ({visible}): the ranks share them, and communicate over gloo.")
    cores = None
    threads = max(1, min(usable_cores(), torch.get_num_threads()) // ranks)
    if args.bind_cores_to_rank or args.bind_core_list:
        if args.no_python:
            raise UsageError("Only Python ranks can be pinned to cores. Leave out --no_python, or use taskset.")
        cores = machine.share_out_cores(args.bind_core_list, ranks)
        threads = len(cores[0])
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    settings = {"errors": str(errors), "module": args.module, "cores": cores, "own_logs": args.redirects != "0"}
    if args.max_restarts:  # a restarted rank must not read the addresses that the last attempt left in the store
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    os.environ[worker.SETTINGS_VARIABLE] = json.dumps(settings)


def _set_command(args: argparse.Namespace) -> None:
    # torchrun expands `$` in arguments, which must reach the script as they were typed.
    script, *arguments = (word.replace("$", "$$") for word in (args.training_script, *args.training_script_args))
    if args.local_rank_option:
        arguments.insert(0, f"{args.local_rank_option}={macros.local_rank}")
    if not args.no_python:
        args.training_script, arguments = worker.__file__.replace("$", "$$"), [script, *arguments]
    args.training_script_args = arguments
    args.module = args.run_path = False


def _make_log_folder(folder: str | None) -> None:
    try:
        if folder and folder != os.devnull:
            os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot create the folder for logs, {folder}: {error.strerror}.") from error


def _silence_torchrun() -> None:
    """Quiet torchrun's log, which reports each signal that it sends and would bury the script's error."""
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.agent.server.api").setLevel(logging.ERROR)


def _unused_option(args: argparse.Namespace, folder: Path) -> failures.Failure | None:
    """Fail a job in which no engine took up `--audit` or `--memory-budget`. Its silence would look like success."""
    if args.fast and not launcher_protocol.is_confirmed("fast", folder / _RECEIPTS):  # It promises to fail no job.
        log.warn("--fast had no effect: the script started no truezero engine that trains.")
    if args.profile_steps and not launcher_protocol.is_confirmed("profile", folder / _RECEIPTS):
        log.warn(f"There is no profile: no truezero engine took the steps {args.profile_steps}. Use --profile-steps.")
    if args.audit and not launcher_protocol.is_confirmed("audit", folder / _RECEIPTS):
        return failures.unused("--audit checked nothing: no truezero engine ran an audited step")
    if args.memory_budget and not launcher_protocol.is_confirmed("memory-budget", folder / _RECEIPTS):
        return failures.unused("--memory-budget had no effect: the script started no truezero engine that trains")
    return None


def launch(args: argparse.Namespace, devices: list[str] | None) -> failures.Failure | None:
    """Run this node's ranks, on `devices` if they were picked by id."""
    ranks = _count_ranks(args, devices)
    args.nproc_per_node = str(ranks)
    _fill_in_rendezvous(args)
    _silence_torchrun()
    # Until the ranks start, torchrun waits for other nodes in C++, where Python's handler would not run.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with tempfile.TemporaryDirectory(prefix="truezero-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        if args.log_dir is None and args.redirects == args.tee == "0":
            args.log_dir = name  # or torchrun leaves a folder behind on every run
        _make_log_folder(args.log_dir)
        _set_environment(args, ranks, folder)
        _set_command(args)
        if torchrun.parse_min_max_nnodes(args.nnodes)[1] == 1:
            rendezvous.confine(args)
        rendezvous.allow_restarts(args)
        try:
            with signal_relay.relaying(args, folder):
                torchrun.run(args)
        except ChildFailedError as error:
            host = socket.gethostname()
            ends = {r: failures.unexplained(r, host, end.exitcode, end.timestamp) for r, end in error.failures.items()}
            return failures.first((ends | failures.recorded(folder)).values())
        except SignalException as error:
            if signal_relay.ranks_have_saved(folder):
                return failures.preempted()
            stop = failures.interrupted(error.sigval, time.time())
            # Ranks that lost their peers to the signal are of no interest, but one with an error of its own is.
            earlier = [end for end in failures.recorded(folder).values() if end.blame == failures.Blame.RAISED]
            return failures.first([stop, *earlier])
        except (dist.DistError, RendezvousError) as error:
            meeting = args.rdzv_endpoint or f"{args.master_addr}:{args.master_port}"
            raise RankError(
                f"The nodes could not meet at {meeting}: {str(error).splitlines()[0]} "
                "Check that every node runs and reaches that address, and that the port is free (--master_port)."
            ) from error
        return failures.preempted() if signal_relay.ranks_have_saved(folder) else _unused_option(args, folder)
