"""What each use of spare memory would take for a flat. The engine and `truezero plan` both follow these rules."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from truezero.config import Settings
from truezero.distributed.mesh import MeshShape, size_along
from truezero.features.memory.ladder import Speeds, Spending, StepProfile
from truezero.plan.shard_plan import FlatPlan


class FlatFacts(NamedTuple):
    """What is known of a flat beyond its plan. The engine reads it off the flat, and `truezero plan` assumes it."""

    plan: FlatPlan
    is_trained: bool
    is_offloaded: bool
    # The size of this rank's optimizer state. None if that state cannot change its device.
    moment_bytes: int | None
    # The bytes that an element of the gradient takes on the link.
    wire_itemsize: float
    # Whether its reducer is one collective, which goes on with no help from the host.
    reduces_in_one_launch: bool


def full_cost(flat: FlatFacts, mesh: MeshShape, settings: Settings, micro_batches: int) -> Spending:
    """The bytes that each use takes for this flat, and 0 for a use that does not apply to it."""
    placement, layout = flat.plan.placement, flat.plan.layout(mesh)
    is_sharded, is_replicated = (size_along(mesh, axes) > 1 for axes in (placement.shard_axes, placement.replica_axes))
    gradient_itemsize = placement.grad_dtype.itemsize * flat.is_trained
    # Below stage 2, gradients are already summed locally and reduced once.
    gradient = layout.numel * gradient_itemsize * (settings.zero.stage >= 2)

    is_fetched = placement.is_gathered_in_passes and (is_sharded or flat.is_offloaded)
    may_sum = micro_batches > 1 and not placement.is_expert_parallel and _sums_exactly(settings)
    may_overlap = flat.reduces_in_one_launch and not is_replicated and not flat.is_offloaded
    state = 0
    # Replicas must all update with the same kernel, and one rank alone may have to move its state back.
    if flat.is_offloaded and flat.moment_bytes is not None and not is_replicated:
        state = layout.shard_numel * (placement.master_dtype.itemsize + gradient_itemsize) + flat.moment_bytes
    return Spending(
        weights=layout.numel * placement.dtype.itemsize * is_fetched,
        gradients=gradient * may_sum,
        state=state,
        overlap=gradient * may_overlap,
    )


def _sums_exactly(settings: Settings) -> bool:
    """Whether gradients may be summed locally. Not if the link rounds them: a sum rounds unlike its terms."""
    is_lossless = not settings.zero.quantized_gradients and settings.communication_dtype in (None, torch.float32)
    return is_lossless and settings.managed_gradient_accumulation


def profile_step(
    flats: Sequence[FlatFacts],
    mesh: MeshShape,
    settings: Settings,
    *,
    micro_batches: int,
    recomputed_bytes: int,
    forward_seconds: float,
    speeds: Speeds,
) -> StepProfile:
    """`recomputed_bytes` is what checkpointed blocks would save if they were not checkpointed."""
    costs = (full_cost(flat, mesh, settings, micro_batches) for flat in flats)
    sized = [(flat, flat.plan.layout(mesh).numel) for flat in flats]
    trained = [(flat, numel) for flat, numel in sized if flat.is_trained]
    gradient_numel = sum(numel for _, numel in trained)
    gathered, gathered_and_trained = (
        sum(numel for flat, numel in some if flat.plan.placement.is_gathered_in_passes) for some in (sized, trained)
    )
    return StepProfile(
        wanted=Spending(*map(sum, zip(Spending(activations=recomputed_bytes), *costs, strict=True))),
        micro_batches=micro_batches,
        forward_seconds=forward_seconds,
        trained_share=gathered_and_trained / max(gathered, 1),
        gradient_numel=gradient_numel,
        gradient_itemsize=sum(n * flat.plan.placement.dtype.itemsize for flat, n in trained) / max(gradient_numel, 1),
        wire_itemsize=sum(n * flat.wire_itemsize for flat, n in trained) / max(gradient_numel, 1),
        reductions=len(trained),
        speeds=speeds,
    )
