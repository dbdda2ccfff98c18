"""Collects each parameter's gradient from autograd and schedules its reduce-scatter.

Gradients are additive, so a hook may request a reduction whenever that seems worthwhile, and a sweep after backward
requests the rest.
"""

import functools
from collections.abc import Container, Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from truezero import log, torch_private
from truezero.config import Settings
from truezero.core.backward import BackwardTracker
from truezero.core.executor import Executor
from truezero.core.flat_param import FlatParam, ParamInfo
from truezero.core.grad_edits import EditSummary, GradEdits
from truezero.core.grad_shard import GradShard, Reduction
from truezero.core.observer import Observer
from truezero.core.sharded_parameter import raw_grad
from truezero.core.step_state import StepState
from truezero.distributed.coordinator import RequestKind
from truezero.distributed.reducers import choose_reducer, choose_replica_sum, exact_reducer
from truezero.errors import UsageError
from truezero.plan.shard_plan import can_train

# In elements. A larger bucket would only start the reduction later.
LARGEST_BUCKET = 1 << 21
# A flat that lacks some gradients is reduced as it is once backward has moved this many flats on.
_MOST_INCOMPLETE = 4
UNSCALED_LOSS = (
    "With fp16, a plain loss.backward() lets small gradients underflow. "
    "Call engine.backward(loss), or engine.scale(loss).backward()."
)


class GradCollector:
    """Gives each of an engine's flats a `GradShard`, and hooks their parameters until `close`."""

    def __init__(
        self,
        flats: list[FlatParam],
        settings: Settings,
        step_state: StepState,
        executor: Executor,
        backward: BackwardTracker,
        all_edits: dict[FlatParam, GradEdits],
    ) -> None:
        """`all_edits` is the table of all engines, in which the patches of `.grad` look a flat up."""
        self.flats = [flat for flat in flats if can_train(flat.dtype)]
        self._step_state, self._executor, self._backward = step_state, executor, backward
        self._all_edits = all_edits
        self._bucket = min(settings.zero.reduce_bucket_size, LARGEST_BUCKET)
        self._reduces_every_micro_batch = settings.zero.stage >= 2
        # Flats that are reduced only in an update's last micro-batch, as at stage 1. An extension may set them.
        self.summed_locally: set[FlatParam] = set()
        self._needs_scaled_loss = settings.scales_loss
        self._gathers_in_backward = any(flat.placement.is_gathered_in_passes for flat in flats)
        self._has_warned_of_drops = False
        # The last backward pass ran inside a loss, without the loss scale.
        self.awaits_scaled_pass = False
        # For each flat that backward has reached, the indexes of the gradients that are yet to come.
        self._missing: dict[FlatParam, set[int]] = {}
        # The bucket that is filling, and its elements.
        self._ready: dict[FlatParam, None] = {}
        self._ready_numel = 0
        self._edits: dict[FlatParam, GradEdits] = {}
        for flat in self.flats:
            reduction = _choose_reduction(flat, settings)
            flat.set_grad(GradShard(flat.plan, flat.mesh, flat.context.storage, reduction, step_state))
            all_edits[flat] = self._edits[flat] = GradEdits(flat, backward)
        self.observers: list[Observer[ParamInfo]] = []
        self._hooks = [self._hook(info) for flat in self.flats for info in flat.infos]

    def _hook(self, info: ParamInfo) -> RemovableHandle:
        """Frozen parameters get a hook too, since a script may thaw them."""
        param = info.param
        assert param is not None
        with torch_private.subclasses_off():
            trainable, param.requires_grad = param.requires_grad, True
            hook = param.register_post_accumulate_grad_hook(functools.partial(self._on_grad, info))
            param.requires_grad = trainable
            torch_private.run_first(param, hook)  # The script's hooks then see the gradient of one process.
        return hook

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._executor.coordinator.forecast.forget()
        for flat in self.flats:
            self._all_edits.pop(flat).clear()
            flat.set_grad(None)
        self._hooks, self.flats, self._edits = [], [], {}

    # During backward.

    @torch_private.never_compiled
    def _on_grad(self, info: ParamInfo, param: nn.Parameter) -> None:
        with torch_private.subclasses_off():
            values = raw_grad.__get__(param)
            raw_grad.__set__(param, None)
        self._backward.join(self.after_backward)
        home = self._executor.home_stream
        home.share([values] if values is not None and values.layout == torch.strided else [])
        with home.entered():
            for observer in info.flat.observers:
                observer.gradient_arrived(info, values)
            factor, is_provisional = self.note_gradient()
            if values is not None:
                if values.requires_grad:
                    values = values.detach().clone()  # The graph may still need them as they are.
                    self._edits[info.flat].had_graph.add(info.index)
                info.flat.grad.accumulate(info.index, values, factor, provisional=is_provisional)
            is_due = self._reduces_now and not is_provisional and not self._is_postponed(info.flat)
            if is_due and (finished := self._finished_flat(info)):
                self._add_to_bucket(finished)

    def note_gradient(self) -> tuple[float, bool]:
        """Note that this pass gives gradients.

        Returns the factor from its loss's scaling to that of the gradient shards, and whether they are provisional.
        """
        step_state, scaling = self._step_state, self._backward.scaling
        step_state.note_gradient()
        if scaling.is_inside_loss and step_state.length > 1:
            return step_state.loss_scale / scaling.applied, True
        is_scaled = scaling.by_backward is not None or scaling.by_scale is not None
        if self._needs_scaled_loss and not is_scaled and not scaling.is_inside_loss:
            raise UsageError(UNSCALED_LOSS)
        return step_state.loss_scale / (step_state.length if scaling.wants_average else 1) / scaling.applied, False

    def reduce_expert_shards(self, flat: FlatParam, expert_shards: Mapping[int, Tensor], factor: float) -> None:
        """All ranks call this in step, inside a backward pass. It reduces at once, at every stage."""
        self._backward.join(self.after_backward)
        for index, values in expert_shards.items():
            for observer in flat.observers:
                observer.expert_shard_gradient_produced(flat.infos[index], values)
        self._executor.finish_later(flat.grad.start_reduce_expert_shards(expert_shards, factor))

    def _is_postponed(self, flat: FlatParam) -> bool:
        return flat in self.summed_locally and not self._step_state.is_boundary

    @property
    def _reduces_now(self) -> bool:
        step_state = self._step_state
        is_due = self._reduces_every_micro_batch or (step_state.is_boundary and not step_state.no_sync)
        return is_due and not step_state.is_coalescing

    def _finished_flat(self, arrived: ParamInfo) -> FlatParam | None:
        """A flat that now has all its gradients, or has waited long enough for those that it lacks."""
        flat = arrived.flat
        if flat not in self._missing:
            with torch_private.subclasses_off():
                self._missing[flat] = {info.index for info in flat.infos if getattr(info.param, "requires_grad", False)}
        self._missing[flat].discard(arrived.index)
        if self._missing[flat]:
            if len(self._missing) <= _MOST_INCOMPLETE or flat.layout.numel < self._bucket:
                return None
            flat = next(iter(self._missing))
        del self._missing[flat]
        return flat

    def _add_to_bucket(self, flat: FlatParam) -> None:
        self._ready_numel += flat.layout.numel * (flat not in self._ready)
        self._ready[flat] = None
        if self._ready_numel >= self._bucket:
            # The next unit's all-gather starts a round anyway, and one bucket can wait for that.
            can_wait = self._gathers_in_backward and not self._executor.has_queued(RequestKind.REDUCE)
            self._request_reductions(self._ready)
            self._ready, self._ready_numel = {}, 0
            if not can_wait:
                self._executor.post()

    def _request_reductions(self, flats: Iterable[FlatParam]) -> None:
        for flat in flats:
            if flat.grad.unreduced_grads:
                self._executor.request(RequestKind.REDUCE, flat, flat.grad.request())

    def after_backward(self) -> None:
        for observer in self.observers:
            observer.backward_ending()
        scaling = self._backward.scaling
        for flat in self.flats:
            if flat.placement.persistent:
                flat.writes.note_pass()  # The script may have called the model and not the engine.
        if not scaling.is_inside_loss:
            self.adopt_provisional(average=scaling.wants_average)
            self._step_state.end_backward()
        self.awaits_scaled_pass = scaling.is_inside_loss and self._needs_scaled_loss and scaling.by_scale is None
        if self._reduces_now:
            self._executor.mark_needed()
            self.request_rest([flat for flat in self.flats if not self._is_postponed(flat)])
            # So that `.grad` is None on all ranks or on none, as after a reduction.
            for flat in filter(self._is_postponed, self.flats):
                if not flat.grad.unreduced_grads.keys() <= flat.grad.present:
                    self._executor.request(RequestKind.MARK_PRESENT, flat, flat.grad.request())

    def adopt_provisional(self, *, average: bool = True) -> None:
        for flat in self.flats:
            if flat.grad.provisional:
                flat.grad.adopt_provisional(average=average)

    def request_rest(self, flats: list[FlatParam]) -> None:
        """Queue the reduction of every gradient of `flats` that is still unreduced."""
        self._executor.receive()
        self._missing.clear()
        self._ready, self._ready_numel = {}, 0
        for edits in self._edits.values():
            edits.mark_caught_up()
        self._request_reductions(flats)

    # For the optimizer.

    @property
    def has_grads(self) -> bool:
        return any(flat.grad.unreduced_grads or flat.grad.provisional or flat.grad.present for flat in self.flats)

    def edit_summaries(self) -> dict[str, EditSummary]:
        edited = ((flat, edits) for flat, edits in self._edits.items() if edits.weight)
        return {f"{flat.name} ({flat.infos[0].name})": edits.summary() for flat, edits in edited}

    def present(self) -> list[ParamInfo]:
        """The parameters that have a reduced gradient, in the same order on all ranks."""
        return [flat.infos[index] for flat in self.flats for index in sorted(flat.grad.present)]

    def keep_only(self, wanted: Container[ParamInfo]) -> dict[ParamInfo, None]:
        """Discard the gradients of all other parameters, and return the wanted ones that have a gradient."""
        present = self.present()
        dropped = [info for info in present if info not in wanted]
        for info in dropped:
            self._edits[info.flat].discard(info)
        if dropped and not self._has_warned_of_drops:
            self._has_warned_of_drops = True
            log.warn(
                f"{dropped[0].name} is not in the engine's optimizer, and the step clears its gradient. Freeze it, "
                "add it to the optimizer, or step its own optimizer before engine.step()."
            )
        return {info: None for info in present if info in wanted}

    def squares(self) -> float:
        """This rank's part of the squared norm of the gradient. It waits for the device."""
        by_device: dict[torch.device, list[Tensor]] = {}
        for flat in self.flats:
            if flat.grad.present and flat.replica_group.index == 0:  # Replicas have the same shard.
                by_device.setdefault(flat.grad.squares().device, []).append(flat.grad.squares())
        return sum(value for found in by_device.values() for value in torch.stack(found).tolist())

    def zero_grad(self, *, set_to_none: bool = True) -> None:
        """The script's `zero_grad`. It keeps the gradients that faster ranks have already reduced."""
        self._executor.catch_up()
        self._step_state.note_zero_grad()
        self.awaits_scaled_pass = False
        for flat, edits in self._edits.items():
            clears = [edits.discard_all] if set_to_none else [functools.partial(edits.zero, i) for i in flat.infos]
            for clear in clears:
                self._step_state.clear_now_or_later(clear)

    def clear(self) -> None:
        """After a step or a load, when all ranks are in step."""
        self._step_state.forget_gradients()
        for flat, edits in self._edits.items():
            edits.clear()
            for observer in flat.observers:
                observer.gradients_dropped(flat.infos)


def _choose_reduction(flat: FlatParam, settings: Settings) -> Reduction:
    axes, expert_shards = flat.placement.shard_axes, flat.placement.expert_shards
    quantized = settings.zero.quantized_gradients and not flat.placement.is_expert_parallel
    dtype = None if flat.dtype.is_complex else settings.communication_dtype
    reducer = choose_reducer(flat.mesh, axes, quantized=quantized, dtype=dtype)
    replica_sum = choose_replica_sum(flat.mesh, flat.placement.replica_axes, quantized=quantized, dtype=dtype)
    expert_reducer = (
        exact_reducer(flat.mesh.outer_group(axes, expert_shards, "reduce"), dtype) if expert_shards > 1 else None
    )
    return Reduction(reducer, replica_sum, dtype, expert_reducer)
