"""The bytes that one rank holds and sends in a step on an accelerator, from the engine's own plan of the model."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import nn

from truezero.config import Settings
from truezero.core.grad_collector import LARGEST_BUCKET
from truezero.core.subclasses import inner_tensors
from truezero.distributed.mesh import size_along
from truezero.distributed.quantize import payload_bytes
from truezero.features.memory.experts import mixtures
from truezero.features.memory.tracing import Trace
from truezero.features.memory.uses import FlatFacts
from truezero.optim.build import build_optimizer
from truezero.optim.kinds import ELEMENT_WISE, state_copies, steps_like
from truezero.optim.whole import deal_out
from truezero.plan.experts import tokens_in_a_wave
from truezero.plan.footprint import memory_footprint
from truezero.plan.placement import Medium
from truezero.plan.shard_plan import FlatPlan, Parts, is_quantized, make_plan

# The gradients of this many buckets wait for the ranks to agree, while those of one more are under way.
_WAITING_BUCKETS = 2


@dataclass(frozen=True)
class Estimate:
    """Bytes per rank. The first six are on the device. Parts peak at different times, so `peak` is below their sum."""

    weights: int
    gradients: int
    optimizer: int
    # Gathered weights, and gradients on their way to their owners.
    buffers: int
    activations: int
    peak: int
    host: int
    disk: int
    # Bytes sent to other ranks in one optimizer step.
    sent: int


def estimate(
    model: nn.Module, settings: Settings, ranks: int, trace: Trace, tokens: int = 0, reference: nn.Module | None = None
) -> Estimate:
    """Estimate one rank's memory and traffic. `model` may be on the meta device. The default optimizer is Adam.

    The `tokens` of a micro-batch matter only where they travel to experts. A `reference` is a frozen model that
    has an engine of its own with the same settings, and runs forward once in each micro-batch.
    """
    rank = _Rank(model, settings, ranks)
    state, weights, optimizer = rank.state, rank.state["weights", "device"], rank.state["optimizer", "device"]
    peak, buffers = rank.backward_peak(trace)
    for_experts, tokens_sent = rank.expert_buffers(), 0.0
    if layers := list(mixtures(model)) if settings.expert_ranks > 1 else []:
        sizes = settings.expert_ranks, settings.dtype.itemsize
        waves = (min(tokens, tokens_in_a_wave(settings, layer.width, layer.top_k)) for layer in layers)
        for_experts += max(layer.workspace(wave, *sizes) for layer, wave in zip(layers, waves, strict=True))
        tokens_sent = sum(layer.sent(tokens, *sizes) for layer in layers) * settings.batch(ranks).accumulation
    found = Estimate(
        weights=weights,
        gradients=max(state["gradients", "device"], rank.unreduced_bytes()),
        optimizer=optimizer,
        buffers=buffers + for_experts,
        activations=max(trace.values(), default=0),
        peak=weights + optimizer + max(peak + for_experts, rank.update_peak()),
        host=rank.bytes_on("cpu"),
        disk=rank.bytes_on("nvme"),
        sent=rank.gather_traffic() + rank.gradient_traffic() + rank.update_traffic() + round(tokens_sent),
    )
    return found if reference is None else _with_reference(found, _Rank(reference, settings, ranks))


def _with_reference(found: Estimate, reference: "_Rank") -> Estimate:
    weights, buffers = reference.bytes_on("device"), reference.kept_bytes()
    return replace(
        found,
        weights=found.weights + weights,
        buffers=found.buffers + buffers,
        peak=found.peak + weights + buffers,
        host=found.host + reference.bytes_on("cpu"),
        disk=found.disk + reference.bytes_on("nvme"),
        sent=found.sent + reference.gather_traffic(has_backward=False),
    )


def assumed_flats(model: nn.Module, settings: Settings, ranks: int) -> list[FlatFacts]:
    """The flats as an engine would find them on NCCL, where it sends 16-bit gradients if the link is slow."""
    return _Rank(model, settings, ranks).facts()


class _Rank:
    def __init__(self, model: nn.Module, settings: Settings, ranks: int) -> None:
        self._settings, self._zero, self._ranks = settings, settings.zero, ranks
        model_plan = make_plan(model, settings, ranks, parts=_parts(model))
        mesh, self._units, plans = model_plan.mesh_shape, model_plan.units, model_plan.flats
        self._accumulation = settings.batch(ranks).accumulation
        self._shards = {plan: size_along(mesh, plan.placement.shard_axes) for plan in plans}
        self._layouts = {plan: plan.layout(mesh) for plan in plans}
        self._trained = [plan for plan in plans if plan.placement.trainable]
        self._gathered = [plan for plan in plans if plan.placement.is_gathered_in_passes]
        self._experts = [plan for plan in plans if plan.placement.is_expert_parallel]
        # The flats whose gradients come whole from autograd.
        self._dense = [plan for plan in self._trained if not plan.placement.is_expert_parallel]
        copies, self._whole_tensors = _optimizer_state(model, settings)

        self.state: Counter[tuple[str, Medium]] = Counter()
        for plan in plans:
            for kind, tier, nbytes in memory_footprint(plan, mesh):
                self.state[kind, tier.medium] += nbytes
        self._held = self._held_whole(copies) if self._whole_tensors else set()
        self._moments: dict[FlatPlan, int] = {}
        for plan in self._trained:
            size = plan.placement.moment_dtype.itemsize
            moments = {name: copies.get(name, 0) * numel * size for name, numel in _numels(plan)}
            if self._whole_tensors:
                nbytes = sum(moments[name] for name in moments.keys() & self._held)
            else:
                nbytes = sum(moments.values()) * self._layouts[plan].shard_numel // max(plan.numel, 1)
            self.state["optimizer", self._medium(plan)] += nbytes
            self._moments[plan] = nbytes

    def bytes_on(self, medium: Medium) -> int:
        return sum(nbytes for (_, place), nbytes in self.state.items() if place == medium)

    def facts(self) -> list[FlatFacts]:
        return [
            FlatFacts(
                plan,
                is_trained=plan.placement.trainable,
                is_offloaded=self._medium(plan) != "device",
                moment_bytes=self._moments.get(plan, 0),
                wire_itemsize=(self._settings.communication_dtype or plan.placement.dtype).itemsize,
                reduces_in_one_launch=shards > 1 and not self._zero.quantized_gradients,
            )
            for plan, shards in self._shards.items()
        ]

    def _held_whole(self, copies: dict[str, int]) -> set[str]:
        """The parameters assigned to the most loaded rank, for an optimizer that needs whole tensors."""
        held: set[str] = set()
        for shards in {self._shards[plan] for plan in self._trained}:
            plans = (plan for plan in self._trained if self._shards[plan] == shards)
            sizes = {name: numel for plan in plans for name, numel in _numels(plan)}
            owners, loads = deal_out(sizes, [0] * shards), Counter[int]()
            for name, owner in owners.items():
                loads[owner] += sizes[name] * (2 + copies.get(name, 0))
            fullest = max(loads, key=loads.__getitem__)
            held |= {name for name, owner in owners.items() if owner == fullest}
        return held

    def _held_bytes(self, plan: FlatPlan) -> int:
        return sum(numel for name, numel in _numels(plan) if name in self._held) * _grad_size(plan)

    def _medium(self, plan: FlatPlan) -> Medium:
        return plan.placement.master_tier.medium

    def _bytes(self, plan: FlatPlan) -> int:
        return self._numel(plan) * _itemsize(plan)

    def _numel(self, plan: FlatPlan) -> int:
        """What a rank computes with: all of a flat, or its expert shard."""
        return self._layouts[plan].numel // plan.placement.expert_shards

    def _sharers(self, plan: FlatPlan) -> int:
        """The ranks over which that is sharded."""
        return self._shards[plan] // plan.placement.expert_shards

    def _shard_bytes(self, plan: FlatPlan) -> int:
        return self._layouts[plan].shard_numel * _grad_size(plan)

    def unreduced_bytes(self) -> int:
        """Stages 0 and 1 add up whole gradients until the last micro-batch."""
        waits = self._zero.stage < 2 and self._accumulation > 1
        return sum(self._shard_bytes(plan) * self._shards[plan] for plan in self._dense) * waits

    # Peak memory.

    def backward_peak(self, trace: Trace) -> tuple[int, int]:
        """Simulate a step's last backward. Returns peak bytes beyond weights and optimizer, and peak buffer bytes."""
        plan_of = {name: plan for plan in self._dense for name in plan.shapes}
        arrivals = {name: trace[name] for name in trace if name in plan_of}
        arrivals |= {name: 0 for name in reversed(plan_of) if name not in trace}
        missing = {plan: len(plan.shapes) for plan in self._trained}
        sizes = {name: numel * _itemsize(plan) for plan in self._trained for name, numel in _numels(plan)}
        in_use, ahead, kept = self._gathered_bytes()
        done, unreduced = 0, self.unreduced_bytes()
        has_shards = self._accumulation > 1 and not unreduced
        # The experts' gradient shards are counted from the start.
        of_experts = (plan for plan in self._experts if plan.placement.trainable and self._medium(plan) == "device")
        shards_held = self.state["gradients", "device"] if has_shards else sum(map(self._shard_bytes, of_experts))
        everything = sum(map(self._bytes, self._gathered))
        buckets: list[list[FlatPlan]] = [[]]
        under_way: list[FlatPlan] = []
        waiting = travelling = peak = most_buffers = 0

        def note(activations: int) -> None:
            nonlocal peak, most_buffers
            # Weights that backward has passed are dropped, since the update will change them.
            buffers = in_use + max(ahead, kept - done) + waiting + travelling if everything else waiting + travelling
            peak, most_buffers = max(peak, shards_held + unreduced + buffers + activations), max(most_buffers, buffers)

        def reduce(bucket: list[FlatPlan], activations: int) -> None:
            """Simulate one round: the reductions in flight finish, and then those of `bucket` start."""
            nonlocal waiting, travelling, shards_held, unreduced, under_way
            for plan in under_way:
                shards_held += self._shard_bytes(plan) * (not has_shards and self._medium(plan) == "device")
                note(activations)
                travelling -= self._travelling_bytes(plan)
            under_way = bucket
            for plan in bucket:
                travelling += self._travelling_bytes(plan)
                note(activations)
                if unreduced:
                    unreduced -= self._shard_bytes(plan) * self._shards[plan]
                else:
                    waiting -= sum(sizes[name] for name in plan.shapes)

        bucket_numel = min(self._zero.reduce_bucket_size, LARGEST_BUCKET)
        for name, activations in arrivals.items():
            note(activations)
            plan = plan_of[name]
            waiting += 0 if unreduced else sizes[name]
            missing[plan] -= 1
            if not missing[plan]:
                done += 0 if plan.placement.persistent else self._bytes(plan)
                buckets[-1].append(plan)
                if sum(self._layouts[plan].numel for plan in buckets[-1]) >= bucket_numel:
                    if len(buckets) == _WAITING_BUCKETS:
                        reduce(buckets.pop(0), max(activations - sizes[name], 0))
                    buckets.append([])
        in_use = ahead = kept = 0
        for bucket in (*buckets, []):
            reduce(bucket, 0)
        return peak, most_buffers

    def expert_buffers(self) -> int:
        """At stage 3, a rank's own experts of two layers. At every stage, one layer's gradients."""

        def needs(plan: FlatPlan) -> int:
            placement = plan.placement
            is_copy = self._sharers(plan) > 1 or placement.master_dtype != placement.dtype
            gathered = 2 * self._bytes(plan) * (placement.is_stage3 and (is_copy or self._medium(plan) != "device"))
            return gathered + (self._bytes(plan) + self._travelling_bytes(plan)) * placement.trainable

        return max(map(needs, self._experts), default=0)

    def _travelling_bytes(self, plan: FlatPlan) -> int:
        whole = self._numel(plan) * self._wire_bytes(plan) if self._sharers(plan) > 1 else 0
        return whole + self._shard_bytes(plan) * (self._medium(plan) != "device")

    def _wire_bytes(self, plan: FlatPlan) -> int:
        dtype = self._settings.communication_dtype or torch.promote_types(plan.placement.dtype, torch.float32)
        return dtype.itemsize

    def _gathered_bytes(self) -> tuple[int, int, int]:
        """Peak bytes of gathered weights: in use, prefetched, and prefetched or kept for reuse."""
        if not self._gathered:
            return 0, 0, 0
        of_unit: Counter[str] = Counter()
        for plan in self._gathered:
            of_unit[plan.unit_name] += self._bytes(plan)
        in_use = max(sum(of_unit[above.name] for above in unit.lineage()) for unit in self._units)
        zero, others = self._zero, of_unit.total() - in_use
        itemsize = max(_itemsize(plan) for plan in self._gathered)
        block = max((of_unit[unit.name] for unit in self._units[1:]), default=0) or 1
        prefetches = bool(zero.max_live_parameters and zero.prefetch_bucket_size)
        live = min(max(zero.max_live_parameters * itemsize // block, prefetches) * block, others)
        ahead = min(-(-zero.prefetch_bucket_size * itemsize // block) * block, live)
        # Until the first step has shown the distances, any weight may be needed again soon.
        return in_use, ahead, live if zero.max_reuse_distance else ahead

    def kept_bytes(self) -> int:
        """The gathered weights of a frozen model that stay from one of its passes to the next."""
        return self._gathered_bytes()[2] if self._zero.max_reuse_distance else 0

    def update_peak(self) -> int:
        """Peak extra bytes in the update. A whole-tensor optimizer copies its share of the weights and gradients."""
        copies = [2 * self._held_bytes(plan) for plan in self._trained]
        streamed = self._zero.offload_optimizer.device != "none"
        shards_held = self.state["gradients", "device"]
        return shards_held + max(copies, default=0) if streamed else max(shards_held, sum(copies))

    # Traffic.

    def gather_traffic(self, *, has_backward: bool = True) -> int:
        zero, passes = self._zero, (1 + has_backward) * self._accumulation
        persistent = (plan for plan in self._trained if plan.placement.persistent)
        sent = sum(self._bytes(plan) * _to_others(self._shards[plan]) for plan in persistent)
        for plan in self._experts:
            gathers = passes if plan.placement.is_stage3 else int(plan.placement.trainable)
            sent += gathers * self._bytes(plan) * _to_others(self._sharers(plan))
        room, distance = zero.max_live_parameters, 0
        # The root's weights stay gathered, so they come first. Then come the flats that forward used last.
        of_root = [plan for plan in self._gathered if plan.unit_name == self._units[0].name]
        for plan in dict.fromkeys([*of_root, *reversed(self._gathered)]):
            numel, shards = self._layouts[plan].numel, self._shards[plan]
            is_kept = bool(zero.max_reuse_distance) and distance <= zero.max_reuse_distance and numel <= room
            room, distance = room - numel * is_kept, distance + 2 * numel
            gathers = int(plan.placement.trainable) if is_kept else passes
            quantized = plan.placement.quantized
            from_masters = int(plan.placement.trainable) if plan.placement.hpz_size > 1 else gathers
            sent += from_masters * (payload_bytes(numel, 8) if quantized else self._bytes(plan)) * _to_others(shards)
            sent += (gathers - from_masters) * self._bytes(plan) * _to_others(plan.placement.hpz_size)
        return round(sent)

    def gradient_traffic(self) -> int:
        sent = 0.0
        for plan in self._trained:
            numel, sharers, is_dense = self._numel(plan), self._sharers(plan), not plan.placement.is_expert_parallel
            quantized = self._zero.quantized_gradients and is_dense
            whole = payload_bytes(numel, 4) if quantized else numel * self._wire_bytes(plan)
            once = whole * _to_others(sharers) + 2 * whole / sharers * _to_others(self._ranks // self._shards[plan])
            sent += once * (1 if self._zero.stage < 2 and is_dense else self._accumulation)
        return round(sent)

    def update_traffic(self) -> int:
        """Bytes sent for a whole-tensor optimizer: pieces go to each tensor's owner, and new weights come back."""
        sent = 0.0
        for plan in (plan for plan in self._trained if self._whole_tensors and self._shards[plan] > 1):
            held, shards = self._held_bytes(plan), self._shards[plan]
            sent += 2 * (self._shard_bytes(plan) - held / shards) + held * _to_others(shards)
        return round(sent)


def _parts(model: nn.Module) -> Parts:
    """The tensors of each quantised weight. Below stage 3 they come out as persistent, and so whole, as they are."""
    quantized = ((name, p) for name, p in model.named_parameters() if is_quantized(p) and p.layout == torch.strided)
    return cast(Parts, {name: {name + path: part for path, part in inner_tensors(p).items()} for name, p in quantized})


def _grad_size(plan: FlatPlan) -> int:
    return plan.placement.grad_dtype.itemsize


def _itemsize(plan: FlatPlan) -> int:
    return plan.placement.dtype.itemsize


def _numels(plan: FlatPlan) -> list[tuple[str, int]]:
    return [(name, shape.numel()) for name, shape in plan.shapes.items()]


def _to_others(ranks: int) -> float:
    return (ranks - 1) / ranks


def _optimizer_state(model: nn.Module, settings: Settings) -> tuple[dict[str, int], bool]:
    """How many tensors of its own size each parameter gets, and whether the optimizer needs whole tensors."""
    names = {param: name for name, param in model.named_parameters() if param.requires_grad}
    if settings.optimizer is None or not names:
        return dict.fromkeys(names.values(), 2), False
    optimizer = build_optimizer(settings.optimizer, names, names)
    copies: dict[str, int] = {}
    for group in optimizer.param_groups:
        copies |= dict.fromkeys(map(names.__getitem__, group["params"]), state_copies(optimizer, group))
    return copies, not steps_like(optimizer, ELEMENT_WISE)
