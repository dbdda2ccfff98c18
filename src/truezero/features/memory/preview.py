"""What `truezero plan` says of a budget and of long sequences, with estimates in place of the engine's measurements."""

import bisect
from typing import Any, NamedTuple

from truezero.config import Settings
from truezero.config.memory import ActivationPolicy, decimal_size
from truezero.features.memory.activation_size import MicroBatch, ModelSizes
from truezero.features.memory.estimate import assumed_flats, estimate
from truezero.features.memory.ladder import MemoryPlan, Speeds, Spending, plan_memory
from truezero.features.memory.quantization import quantized_numel
from truezero.features.memory.tracing import Trace
from truezero.features.memory.uses import profile_step
from truezero.plan.placement import mesh_shape
from truezero.transforms.base.model_parts import find_parts

# Roughly what an H100 sustains.
_FLOPS, _MEMORY_SPEED = 500e12, 2.7e12
# A model's traces, by whether gradient checkpointing is on.
Traces = dict[bool, Trace]


class BudgetPreview(NamedTuple):
    plan: MemoryPlan
    wanted: Spending


class Preview:
    """One config on a model that is on the meta device, with gradient checkpointing if the model has it."""

    def __init__(self, model: Any, settings: Settings, ranks: int, tokens: int, reference: Any = None) -> None:
        self._model, self._settings, self._ranks, self._tokens = model, settings, ranks, tokens
        self._reference = reference
        self._fixed_bytes = estimate(model, settings, ranks, Trace(), reference=reference).peak
        # The config's own policy, and the micro-batch if the model is one that a policy applies to.
        self.policy, self._batch = ActivationPolicy(), None
        if parts := find_parts(model):
            sizes = ModelSizes.from_config(parts.config, settings.dtype.itemsize)
            self.policy = ActivationPolicy.of(settings.truezero, sizes.width)
            allowed = ActivationPolicy.of(settings.truezero, sizes.width, default=True)
            self._batch = MicroBatch(sizes, tokens, model.supports_gradient_checkpointing, allowed)

    def under_budget(self, limit: int, traces: Traces, link_speed: float) -> BudgetPreview:
        """Plan twice, as `Budget` does: for the first batch, and after a step. Here the trace stands for the step."""
        model, settings, ranks = self._model, self._settings, self._ranks
        policy, batch = self.policy, self._batch
        if batch:
            policy = plan_memory(limit, self._fixed_bytes + batch.nbytes(policy), policy, batch).policy
        traces = self.with_policy(traces, policy)
        plain, step = (
            estimate(model, settings, ranks, traces[on], self._tokens, self._reference)
            for on in (False, True in traces)
        )
        flats = assumed_flats(model, settings, ranks)
        unpacked = (flat.plan for flat in flats if not flat.plan.placement.packed)
        numel = quantized_numel(model) + sum(plan.numel // plan.placement.expert_shards for plan in unpacked)
        profile = profile_step(
            flats,
            mesh_shape(settings, ranks),
            settings,
            micro_batches=settings.batch(ranks).accumulation,
            recomputed_bytes=plain.activations - step.activations,
            forward_seconds=2 * numel * self._tokens / _FLOPS,
            speeds=Speeds(link_speed if ranks > 1 else float("inf"), _MEMORY_SPEED),
        )
        return BudgetPreview(plan_memory(limit, step.peak, policy, batch, profile), profile.wanted)

    def with_policy(self, traces: Traces, policy: ActivationPolicy) -> Traces:
        """The traces are of the plain model. Under `policy`, activations stay below what the engine predicts."""
        if not (self._batch and policy.names):
            return traces
        # Without checkpointing, offloading would move everything, which is too slow to recommend.
        variants = {True: policy, False: policy._replace(offload_activations=False)}
        most = {on: self._batch._replace(checkpointing=on).nbytes(variants[on]) for on in traces}
        return {on: {name: min(nbytes, most[on]) for name, nbytes in trace.items()} for on, trace in traces.items()}

    def longest_sequences(self, limit: int) -> list[str]:
        """One line for each step up from the config, with gradient checkpointing."""
        if not self._batch or limit <= self._fixed_bytes:
            return []
        sizes, everything = self._batch.sizes, self._batch.allowed
        on_device = everything._replace(offload_activations=self.policy.offload_activations)
        steps = [(policy, self._settings.sequence_ranks) for policy in (self.policy, on_device, everything)]
        lines = []
        for policy, sharing in dict.fromkeys([*steps, (everything, self._ranks)]):
            tokens = _most_tokens(self._batch, policy, limit - self._fixed_bytes)
            names = policy.names + [f"sequence_parallel {sharing}"] * (sharing > 1)
            on_host = decimal_size(tokens * sizes.depth * sizes.width * sizes.itemsize)
            lines.append(
                f"{tokens * sharing:>12,}  with {', '.join(names) or 'no other setting'}"
                + f" ({on_host} on the host for each rank)" * policy.offload_activations
            )
        return lines


def _most_tokens(batch: MicroBatch, policy: ActivationPolicy, room: int) -> int:
    def needs(tokens: int) -> int:
        return batch._replace(tokens=tokens, checkpointing=True).nbytes(policy)

    return bisect.bisect_right(range(1, 1 << 32), room, key=needs)
