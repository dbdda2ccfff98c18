"""What a memory budget would be spent on, with estimates in place of the engine's measurements."""

from torch import nn

from truezero.distributed.mesh import SHARD
from truezero.estimator.choices import Choice
from truezero.plan.placement import ON_DEVICE
from truezero.plan.shard_plan import make_plan
from truezero.plan.spending import Measurements, Spending, sums_exactly

# Roughly what an H100 sustains.
_FLOPS, _MEMORY_SPEED = 500e12, 2.7e12


def estimated_measurements(
    model: nn.Module, choice: Choice, ranks: int, *, tokens: int, recomputed: int, link_speed: float
) -> Measurements:
    """`recomputed` is the bytes of activations that checkpointing saves."""
    settings, plan = choice.settings, make_plan(model, choice.settings, ranks)
    numels = {flat: flat.layout(plan.mesh_shape).numel // flat.placement.stripes for flat in plan.flats}
    is_sharded, micro_batches = (
        settings.zero.stage > 0 and plan.mesh_shape[SHARD] > 1,
        settings.batch(ranks).accumulation,
    )
    trained = [flat for flat in plan.flats if flat.placement.trainable]
    gathered = [flat for flat in plan.flats if flat.placement.is_gathered_in_passes]
    gathered = [flat for flat in gathered if is_sharded or flat.placement.master_tier != ON_DEVICE]
    weights = {flat: numels[flat] * flat.placement.dtype.itemsize for flat in gathered}
    gradients = sum(numels[flat] * flat.placement.grad_dtype.itemsize for flat in trained) * (settings.zero.stage >= 2)
    wanted = Spending(
        weights=sum(weights.values()),
        gradients=gradients if micro_batches > 1 and sums_exactly(settings) else 0,
        activations=recomputed,
        state=choice.estimate.host + choice.estimate.disk,
        backlog=gradients if is_sharded and not settings.zero.quantized_gradients else 0,
    )
    return Measurements(
        peak=choice.estimate.peak,
        wanted=wanted,
        micro_batches=micro_batches,
        forward_seconds=2 * sum(numels.values()) * tokens / _FLOPS,
        trained_share=sum(weights.get(flat, 0) for flat in trained) / max(wanted.weights, 1),
        gradient_numel=sum(numels[flat] for flat in trained),
        gradient_itemsize=settings.dtype.itemsize,
        wire_itemsize=(settings.communication_dtype or settings.dtype).itemsize,
        reductions=len(trained),
        link_speed=link_speed if ranks > 1 else float("inf"),
        memory_speed=_MEMORY_SPEED,
    )
