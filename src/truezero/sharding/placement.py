"""Turns settings into placements: what is sharded over which group, and kept where. A stage is nothing more."""

from dataclasses import dataclass
from typing import Any

import torch

from truezero.config import Settings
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
        return Disk(offload.nvme_path)
    return Memory(torch.device("cpu"), pinned=offload.pin_memory and device.type != "cpu")


def _check_divides(key: str, size: int, total: int, what: str) -> None:
    if total % size:
        fitting = ", ".join(str(count) for count in range(1, total + 1) if total % count == 0)
        raise ConfigError(f"{key} is {size}, which does not divide the {total} {what}. Choose one of {fitting}.")
