"""Reads a device's memory and speeds."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from truezero.config.memory import USABLE_SHARE, MemoryAmount
from truezero.device_memory import memory_in_use
from truezero.distributed.group import Group
from truezero.distributed.timing import Timestamp
from truezero.distributed.world import World
from truezero.features.memory.host import host_memory
from truezero.features.memory.ladder import Speeds
from truezero.sharding.model import ShardedModel
from truezero.torch_private import unobserved

_PROBE_BYTES = 1 << 28


class Capacity(NamedTuple):
    total: int
    # What neither this process nor any other has claimed.
    free: int
    # What this process has claimed, in tensors or in the allocator's cache.
    reserved: int

    def limit(self, budget: MemoryAmount) -> int:
        """The bytes of `budget` that this device has room for."""
        return min(budget.in_bytes(self.total), int(USABLE_SHARE * (self.free + self.reserved)))


def capacity(world: World) -> Capacity:
    """On CPU, the ranks of a node share its memory equally."""
    device = world.device
    if device.type == "cpu":
        host = host_memory()
        return Capacity(host.total // world.node_size, host.available // world.node_size, memory_in_use(device))
    free, total = torch.accelerator.get_memory_info(device)
    reserved = torch.accelerator.memory_reserved(device)
    if device.type == "cuda":
        free = min(free, int(total * torch.cuda.get_per_process_memory_fraction(device)) - reserved)
    return Capacity(total, free, reserved)


def reset_peak(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        return
    with contextlib.suppress(OSError):  # Without it the peak reads too high, so less is spent.
        Path("/proc/self/clear_refs").write_text("5")


class SpeedProbe:
    """Measures an engine's link and memory once, when first asked. All ranks must ask in step."""

    def __init__(self, model: ShardedModel) -> None:
        self._flats, self._world = model.flats, model.world

    @functools.cached_property
    def speeds(self) -> Speeds:
        flat = max(self._flats, key=lambda flat: flat.layout.numel)
        return measure_speeds(flat.shard_group, self._world, flat.layout.numel * flat.dtype.itemsize)


def measure_speeds(group: Group, world: World, most_bytes: int) -> Speeds:
    """All ranks call this in step, and get the same result. It allocates no more than `most_bytes`."""
    with unobserved():
        whole = torch.zeros(group.size, max(min(most_bytes, _PROBE_BYTES) // 4 // group.size, 1), device=world.device)
        gathering = _best_seconds(lambda: group.all_gather(whole)(), world.device)
        adding = _best_seconds(lambda: whole.add_(1), world.device)
    # A rank that arrives early also counts its wait for the others, so the shortest time is the true one.
    gathering, adding = map(min, zip(*world.coordinator.all_gather_in_step((gathering, adding)), strict=True))
    return Speeds(whole.nbytes / gathering if group.size > 1 else float("inf"), 2 * whole.nbytes / adding)


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    times = [Timestamp(device)]
    for _ in range(3):
        work()
        times.append(Timestamp(device))
    return max(min(map(Timestamp.seconds_since, times[1:], times)), 1e-9)
