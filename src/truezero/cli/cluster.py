"""`truezero report --check`: tries what a job needs from a cluster, on every rank."""

import socket
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import psutil
import torch

from truezero.checkpoint import folder, mount
from truezero.core.init_distributed import init_distributed
from truezero.core.runtime import runtime
from truezero.distributed.group import Group
from truezero.errors import RankError, UsageError

_ACTIVITY = "checking the cluster"
_TIMEOUT = timedelta(minutes=2)
_REPEATS = 3


def check(root: Path | None) -> None:
    """Rank 0 prints a line for each rank. All raise if something is wrong."""
    init_distributed(timeout=_TIMEOUT)
    world = runtime.connect()
    say: Callable[[str], None] = print if world.rank == 0 else lambda text: None
    stats = psutil.net_if_stats().get(world.interface or "")
    link = f"{stats.speed / 1000:g} Gbit/s" if stats and stats.speed else "unknown"
    mine = socket.gethostname(), _describe(world.device), world.interface or "gloo's default", link
    rows = [(str(rank), *row) for rank, row in enumerate(runtime.all_gather_object(_ACTIVITY, mine))]
    table = [("rank", "host", "device", "interface", "link"), *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    if world.size == 1:
        say("There is one rank. To check a cluster, start this command as you start your job.")
    else:
        backend = torch.distributed.get_backend()
        shared = [place for place, count in Counter(row[1:3] for row in rows).items() if count > 1]
        if shared and backend == "nccl":
            raise UsageError(f"Several ranks on {shared[0][0]} use {shared[0][1]}. Start one rank for each GPU.")
        speed = _all_gather_speed(world.group([range(world.size)], "gather"), world.device)
        say(f"An all-gather over {backend} brings each rank {speed / 1e9:.2f} GB/s, and the right values.")
    if root is not None:
        mount.check(folder.checked_root(root))
        say(f"All ranks share {root}.")


def _describe(device: torch.device) -> str:
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    if describe is None:
        return str(device)
    properties = describe(device)  # Ranks that each see one GPU all call it 0, so its index does not tell them apart.
    return f"{device} {properties.name} {str(getattr(properties, 'uuid', ''))[:8]}".rstrip()


def _all_gather_speed(group: Group, device: torch.device) -> float:
    """The best speed of a few all-gathers, in bytes a second."""
    total = 1 << 24 if device.type == "cpu" else 1 << 28
    parts = torch.full((group.size, total // 4 // group.size), -1.0, device=device)
    parts[group.index] = group.index
    seconds = []
    for _ in range(_REPEATS):
        runtime.all_gather_object(_ACTIVITY)
        start = time.perf_counter()
        group.all_gather(parts)()
        parts[0, 0].item()  # Waits for the device.
        seconds.append(time.perf_counter() - start)
    is_right = bool((parts == torch.arange(group.size, device=device).unsqueeze(1)).all())
    if not all(runtime.all_gather_object(_ACTIVITY, is_right)):
        raise RankError("An all-gather delivered wrong values. Check the GPUs and the network with nccl-tests.")
    return parts[1:].nbytes / min(seconds)
