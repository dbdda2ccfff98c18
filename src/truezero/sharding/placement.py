"""Turns settings into placements: what is sharded over which group, and kept where. A stage is nothing more."""

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from truezero import log
from truezero.config import Settings
from truezero.cores import usable_cores
from truezero.errors import ConfigError
from truezero.sharding.places import Disk, Memory, Place
from truezero.transport.group import Group
from truezero.transport.world import World


@dataclass(frozen=True)
class Placement:
    world: World
    # The ranks over which one copy of the masters is spread.
    shards: Group
    # Stage 3: a script cannot count on whole weights.
    partitioned: bool
    # Where the weights that forward computes with wait, and where what only the update needs does.
    weights_place: Place
    optimizer_place: Place
    # hpZ: the ranks of a node, over which a second copy of the weights is spread.
    node: Group | None = None
    quantized_trainable: bool = False
    quantized_frozen: bool = False
    # Under zero.Init ranks may draw different initial values, and rank 0's count.
    founding: bool = False

    @property
    def on_device(self) -> Memory:
        return Memory(self.world.device)

    @property
    def replicas(self) -> Group:
        """The ranks that own the same shard as this one. All ranks ask for it together the first time."""
        return self.world.group("reduce", self.world.size // self.shards.size, self.shards.size)

    @property
    def disks(self) -> list[Disk]:
        return [place for place in (self.weights_place, self.optimizer_place) if isinstance(place, Disk)]

    def reserve(self, wanted: Iterable[tuple[Place, int]]) -> None:
        """Claim disk room for tensors, each given by its place and its bytes. All ranks call this."""
        if self.disks:
            wanted = list(wanted)
            with self.world.failing_together("claiming room in the offload folders"):
                for disk in self.disks:
                    disk.reserve([nbytes for place, nbytes in wanted if place is disk])

    def check_room(self) -> None:
        """Raise on all ranks if any has found its disk full since the last call."""
        if self.disks:
            with self.world.failing_together("checking the offload folders"):
                for disk in self.disks:
                    disk.check_room()


def shard_count(settings: Settings, ranks: int) -> int:
    zero = settings.zero
    if zero.stage == 0:
        return 1
    if zero.stage < 3 or not zero.mics_shard_size:
        return ranks
    _check_divides("mics_shard_size", zero.mics_shard_size, ranks, "ranks")
    return zero.mics_shard_size


def place(settings: Settings, world: World) -> Placement:
    zero, partitioned = settings.zero, settings.zero.stage == 3
    shards = shard_count(settings, world.size)
    per_node = zero.hpz_partition_size if partitioned else 1
    _check_divides("zero_hpz_partition_size", per_node, shards, "ranks that share the weights")
    with world.failing_together("opening the offload folders"):
        weights_place = offload_place(zero.offload_param if partitioned else None, world.device)
        optimizer_place = offload_place(zero.offload_optimizer, world.device)
    if optimizer_place.device != world.device:
        _use_host_cores(world.node_size)
    return Placement(
        world,
        world.group("gather", shards),
        partitioned,
        weights_place,
        optimizer_place,
        node=world.group("gather", per_node) if per_node > 1 else None,
        quantized_trainable=partitioned and zero.quantized_weights,
        quantized_frozen=partitioned and (zero.quantized_weights or zero.quantized_nontrainable_weights),
    )


def offload_place(offload: Any, device: torch.device) -> Place:
    if offload is None or offload.device == "none":
        return Memory(device)
    if offload.device == "nvme":
        if device.type == "cpu":
            _return_freed_memory()
        return Disk(offload.nvme_path)
    return Memory(torch.device("cpu"), pinned=offload.pin_memory and device.type != "cpu")


def _return_freed_memory() -> None:
    """glibc keeps the holes that aligned buffers of up to 32 MiB leave, until they add up to the whole model."""
    mmap_threshold = -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 256 * 1024)


def _use_host_cores(ranks_on_node: int) -> None:
    """Launchers leave each rank one thread, on which the update of a large model takes many seconds."""
    if torch.get_num_threads() == 1 and (threads := usable_cores() // ranks_on_node) > 1:
        torch.set_num_threads(threads)
        log.inform(f"The offloaded update runs on {threads} threads in each rank. To choose, set OMP_NUM_THREADS > 1.")


def _check_divides(key: str, size: int, total: int, what: str) -> None:
    if total % size:
        fitting = ", ".join(str(count) for count in range(1, total + 1) if total % count == 0)
        raise ConfigError(f"{key} is {size}, which does not divide the {total} {what}. Choose one of {fitting}.")
