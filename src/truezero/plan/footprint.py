"""The bytes that a rank keeps for a flat from step to step. The engine and `truezero plan` share this arithmetic."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from truezero.distributed.mesh import MeshShape
from truezero.plan.placement import ON_DEVICE, TierSpec
from truezero.plan.shard_plan import FlatPlan


class Allocation(NamedTuple):
    kind: Literal["weights", "gradients"]
    tier: TierSpec
    nbytes: int


def memory_footprint(flat: FlatPlan, mesh: MeshShape, *, trains: bool = True) -> Iterator[Allocation]:
    """The bytes that a flat keeps on each tier of a rank with an accelerator, without the optimizer's state."""
    layout, placement = flat.layout(mesh), flat.placement
    tier, itemsize = placement.master_tier, placement.dtype.itemsize
    master_bytes = layout.shard_numel * placement.master_dtype.itemsize
    is_wider, is_offloaded = placement.master_dtype != placement.dtype, tier != ON_DEVICE
    if placement.persistent:
        yield Allocation("weights", ON_DEVICE, layout.numel * itemsize)
    if not placement.persistent or is_wider or is_offloaded:  # Otherwise the master is a view of those weights.
        yield Allocation("weights", tier, master_bytes)
    if placement.trainable and trains:
        yield Allocation("gradients", tier, layout.shard_numel * placement.grad_dtype.itemsize)
    if not placement.persistent and is_offloaded and (is_wider or tier.medium != placement.cache_tier.medium):
        yield Allocation("weights", placement.cache_tier, layout.shard_numel * itemsize)
    if placement.is_expert_parallel and not placement.is_stage3:  # The rank's own experts stay gathered.
        expert_shard_numel = layout.numel // placement.expert_shards
        if expert_shard_numel > layout.shard_numel or (is_wider and not is_offloaded):
            yield Allocation("weights", ON_DEVICE, expert_shard_numel * itemsize)
    if placement.hpz_size > 1:
        yield Allocation("weights", placement.cache_tier, layout.numel // placement.hpz_size * itemsize)
