"""`truezero.memory_budget`: keeps a rank under the budget, and spends what is left of it on speed."""

import contextlib
import dataclasses
import math
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truezero import device_memory, launcher_protocol, log, torch_private
from truezero.config.memory import USABLE_SHARE, decimal_size, parse_amount
from truezero.core.extension import Extension
from truezero.core.runtime import runtime
from truezero.features.memory import allocator, meter
from truezero.features.memory.baseline import BaselineStep, Reading, Size, WorkKind, Workload
from truezero.features.memory.caches import CacheManager
from truezero.features.memory.generation import Generation
from truezero.features.memory.ladder import Spending, describe, plan_memory
from truezero.features.memory.savers import BatchFitter
from truezero.features.memory.uses import profile_step
from truezero.optim.state import ShardedState
from truezero.sharding import hooks
from truezero.sharding.model import ShardedModel
from truezero.transforms.base.model_parts import by_name
from truezero.transforms.chunks_and_tiles import ChunksAndTiles
from truezero.transforms.eager_checkpoint import EagerCheckpoint

# After an overshoot, this share of the budget is left unspent in addition.
_OVERSHOOT_MARGIN = 0.02
# After this many updates with no overshoot, half of what is held back is spent again.
_CALM_UPDATES = 10
# Tensors and unusable gaps are meant to stay within `USABLE_SHARE` of the device's room. Beyond this, they overshoot.
_MAX_DEVICE_SHARE = 0.95
_ACTIVITY = "planning the memory budget"


class Budget(Extension):
    """Carries out `ladder.plan_memory` for one engine.

    For a language model, a `BatchFitter` first turns on what each batch needs in order to fit.

    A rank either runs a *baseline* step, with nothing spent, and measures it, or it is *spending*. Spending is safe
    for work that a baseline step has measured, and for more of that work while the spare memory covers the growth.
    For anything else, such as a far longer batch, an evaluation or a save, the rank first gives all memory back, and
    measures until the update. After such an update the ranks share their readings, and all make the same choice.
    Rare work between two steps is not worth measuring, so after it the rank goes back to spending. `generate` is no
    part of a step's readings: `Generation` fits it into the budget, pass by pass.

    An *overshoot* is a peak over the budget, foreseen or real, or a device so full that the allocator has to retry.
    The rank gives all memory back, and all ranks hold some back for a while.
    """

    def __init__(
        self, model: ShardedModel, state: ShardedState, tiles: ChunksAndTiles | None, probe: meter.SpeedProbe
    ) -> None:
        """All ranks call this."""
        self._model, self._probe = weakref.proxy(model), probe
        self._device, self._step_state = model.world.device, model.step_state
        self._amount = parse_amount(model.settings.truezero.memory_budget)
        room = meter.capacity(model.world)
        # What the device has room for, and the budget as far as it lies within that.
        self._room, self._limit = room.free + room.reserved, room.limit(self._amount)
        # What is left unspent after overshoots, and the updates since it last changed.
        self._held_back = self._calm_updates = 0
        self._cleanup = contextlib.ExitStack()

        self._fitter = BatchFitter(model, tiles) if tiles else None
        # The modules that are called with a batch of tokens, and the decoder if it may compute fewer.
        self._roots = weakref.WeakSet((model.module, tiles.parts.model) if tiles else ())
        self._decoders = weakref.WeakSet(
            [tiles.parts.decoder] if tiles and self._fitter and self._fitter.is_compact else ()
        )
        for module in (*self._roots, *self._decoders):
            hooks.follow(module, self)

        self._caches, self._workload, self._generation = CacheManager(model, state), Workload(), Generation(model)
        self._baseline: BaselineStep | None = None
        # The largest of all ranks' readings so far.
        self._worst: Reading | None = None
        self._chosen = self._spent = Spending()
        # What the other uses leave for kept activations, for growth and for gaps.
        self._spare = 0
        # Since spending began: the highest foreseen peak, the bytes of kept activations that larger batches have cost,
        # and whether `_review_activations` has handed out the slack.
        self._expected_peak, self._forgone, self._has_used_slack = 0, 0, False
        # In this step: the largest growth of any work, and whether `_give_back` must follow a local drop of caches.
        self._growth, self._has_overshot, self._owes_memory = 1.0, False, False
        # Whether it was spending until work other than training came.
        self._is_paused = False
        self._retries = allocator.usage(self._device).retries
        self._last_message = ""
        self._passes, self._passes_at_update = -1, self._step_state.passes
        # The modules whose calls count as work.
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        # The modules that transformers may checkpoint.
        self._blocks = weakref.WeakSet[nn.Module]()
        self._with_buffers = weakref.WeakSet(each for each in model.module.modules() if [*each.buffers(recurse=False)])
        # Engines share the device, so only one spends. An earlier one may have been collected on some ranks only.
        self.spends = not any(runtime.all_gather_object(_ACTIVITY, is_any_spending()))
        if self.spends:
            self._begin_measuring(model)
        else:
            log.warn("An earlier engine spends this process's memory budget, so this one spends nothing.")

    def _begin_measuring(self, model: ShardedModel) -> None:
        self._cleanup.enter_context(allocator.expandable_segments(self._device))
        self._baseline = BaselineStep(self._model)
        self._cleanup.enter_context(self._caches.activations.intercepting_checkpoints())
        self._cleanup.callback(self._caches.release_local)
        self._blocks.update(each for each in model.module.modules() if hasattr(type(each), "gradient_checkpointing"))
        self._cleanup.callback(EagerCheckpoint.remove_from, self._blocks)
        device_memory.when_full.append(self._when_full)
        self._cleanup.callback(device_memory.when_full.remove, self._when_full)
        for module, plan in model.units.items():
            self._names[module] = plan.name
            hooks.follow(module, self, compute=not plan.has_children)
        for other in ShardedModel.instances:
            self.engine_started(other.module)
        launcher_protocol.confirm("memory-budget")

    def engine_started(self, module: nn.Module) -> None:
        """Another engine's forward passes need memory too."""
        if self.spends and module not in self._names:
            self._names[module] = f"another engine's {type(module).__name__}"
            hooks.follow(module, self)

    @property
    def kept_bytes(self) -> int:
        """The activations that are kept just now."""
        return self._caches.activations.kept_bytes

    def close(self) -> None:
        self._cleanup.close()

    # Before work that needs memory.

    def before_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch_private.in_backward():  # A recomputation belongs to a forward pass that has been counted.
            return
        fitter, name, is_root = self._fitter, self._names.get(module), module in self._roots
        arguments = by_name(["input_ids"], args, kwargs) if is_root else {}
        if name is not None and self._generation.is_running and not torch.is_grad_enabled():
            self._generation.before_unit(name, (args, kwargs), self._limit - self._held_back, self._pause)
        elif name is not None:
            self._generation.release()
            size = Size.of(torch_private.instances_in(Tensor, (args, kwargs)))
            is_own = module in self._model.units
            if fitter and fitter.is_compact and is_root:
                # The blocks will tell how many tokens are real. Only logits may come in the padded shape.
                size = Size(1 if fitter.skips_padded_logits(arguments) else size.elements)
            elif fitter and is_own:
                size = size.scaled(fitter.share)
            self._before_unit(name, size, is_training=torch.is_grad_enabled() and is_own)
        if torch.is_grad_enabled() and (is_root or module is self._model.module):
            EagerCheckpoint.install_on(self._blocks)
        if fitter and is_root:
            fitter.before_model(arguments, self._limit)

    @contextlib.contextmanager
    def around_generation(self, module: nn.Module) -> Iterator[None]:
        if not self.spends or module not in self._model.module.modules():
            yield
            return
        self._expected_peak = self._peak()
        if self._baseline:
            self._baseline.sample()
        self._generation.begin()
        try:
            yield
        finally:
            self._generation.end()

    def after_module(self, module: nn.Module) -> None:
        if self._fitter and module in self._decoders:
            self._fitter.after_decoder(self._limit)

    def _before_unit(self, name: str, size: Size, *, is_training: bool) -> None:
        if is_training:
            if self._is_paused and self._may_resume():
                self._begin_spending()
            self._is_paused = False
            self._caches.activations.thread = threading.get_ident()
        self._note(name, size, is_training=is_training)
        if self._baseline:
            self._baseline.sample()
        elif any(self._spent):
            self._check_room()

    def _may_resume(self) -> bool:
        """Whether no training pass has begun since the update, and the other work needs no measuring and is gone."""
        assert self._worst is not None
        is_first_pass = self._caches.activations.thread is None and self._step_state.passes == self._passes_at_update
        if not is_first_pass or self._has_overshot or self._workload.has_new_routine:
            return False
        left_behind = allocator.usage(self._device).in_use - self._worst.floor
        unspent = self._limit - self._held_back - self._worst.peak - sum(self._chosen)
        return left_behind <= unspent + _OVERSHOOT_MARGIN * self._limit

    def _check_room(self) -> None:
        """Give all memory back if the rest of the pass would overshoot.

        Otherwise allow fewer kept activations, by as much as the batch and the allocator's gaps have grown.
        """
        assert self._worst is not None
        now = allocator.usage(self._device)
        # A process's resident bytes include the freed memory that the rest of the pass will use again.
        still_to_come = (self._worst.peak - self._worst.peak_at_units) * (self._device.type != "cpu")
        expected = now.in_use + int(self._growth * still_to_come)
        self._expected_peak = max(self._expected_peak, expected)
        if expected > self._limit or expected + now.unusable > _MAX_DEVICE_SHARE * self._room:
            self._has_overshot = True
            self._give_back()
        elif self._spent.activations:
            gaps = max(self._limit + now.unusable - int(USABLE_SHARE * self._room), 0)
            self._caches.activations.allow(self._spare - self._grown_bytes() - gaps)

    def before_compute(self, module: nn.Module) -> None:
        if self._baseline and not (self._generation.is_running or torch_private.in_backward()):
            self._baseline.begin_block(module)

    def after_compute(self, module: nn.Module) -> None:
        if self._baseline and not (self._generation.is_running or torch_private.in_backward()):
            self._baseline.end_block(module)

    def before_other_work(self, work: str, elements: int) -> None:
        if self.spends:
            self._generation.release()
            self._note(work, Size(elements), is_training=False)

    def before_serving(self, work: str, elements: int) -> None:
        if self.spends and not self._takes_growth(self._workload.note(WorkKind(work, True, 0), Size(elements))):
            self._owes_memory = True
            with runtime.executor.home_stream.entered():
                self._caches.release_local()

    def _when_full(self) -> None:
        if any(self._spent):
            self._has_overshot = self._owes_memory = True
            with runtime.executor.home_stream.entered():
                self._caches.drop()
        with runtime.executor.home_stream.entered():
            self._generation.release()

    def release_memory(self) -> None:
        """The script counts on offloaded state being off the device."""
        self._caches.return_state()

    def _note(self, name: str, size: Size, *, is_training: bool) -> None:
        position = min(self._step_state.passes - self._passes_at_update, 2)
        workload, has_changed = self._workload, False
        if self._passes != self._step_state.passes:
            self._passes = self._step_state.passes
            workload.end_micro_batch()
            has_changed = workload.note(WorkKind("trainable parameters", True, 0), self._trainable_size()) > 1
            # Batch norm that leaves `eval()` begins to change its buffers.
            in_training = Size(sum(module.training for module in self._with_buffers))
            has_changed |= workload.note(WorkKind("modules with buffers", True, 0), in_training) > 1
        growth = workload.add(WorkKind(name, is_training, position), size)
        if has_changed or self._owes_memory or not self._takes_growth(growth):
            self._pause()
            self._is_paused &= not (is_training or has_changed)

    def _takes_growth(self, growth: float) -> bool:
        """Make room for `growth` times the measured work. False if the step has to be measured instead.

        Growth is overestimated, so fewer activations are kept. Once that has cost all the spare bytes, measure again.
        """
        if self._baseline or growth <= self._growth:
            return True
        if growth == math.inf:
            return False
        self._growth, activations = growth, self._caches.activations
        if activations.kept_bytes > self._spare - self._grown_bytes():
            activations.drop()
        return self._forgone + self._grown_bytes() <= self._spare

    def _grown_bytes(self) -> int:
        return int((self._growth - 1) * (self._worst.peak - self._worst.floor)) if self._worst else 0

    def _trainable_size(self) -> Size:
        with torch_private.subclasses_off():
            infos = self._model.infos.values()
            return Size(sum(info.shape.numel() for info in infos if getattr(info.param, "requires_grad", False)))

    def _pause(self) -> None:
        """Give all memory back, with leave to spend it again when training goes on."""
        self._is_paused = (self._baseline is None or self._is_paused) and not self._owes_memory
        self._give_back()

    def _give_back(self) -> None:
        if self._baseline is None:
            with runtime.executor.guard.held("giving memory back"), runtime.executor.home_stream.entered():
                self._caches.give_back()
                self._workload.forget_earlier_micro_batches()
                self._baseline, self._spent, self._owes_memory = BaselineStep(self._model), Spending(), False
                runtime.world.coordinator.forecast.forget()

    # After each update.

    def has_news(self) -> bool:
        if any(self._spent):
            earlier, self._retries = self._retries, allocator.usage(self._device).retries
            self._has_overshot |= self._retries > earlier or self._peak() > self._limit
        return bool(self._baseline) or self._has_overshot or self._owes_memory

    def after_update(self) -> None:
        if not self.spends:
            return
        self._calm_updates, self._is_paused = self._calm_updates + 1, False
        if self._spent.activations:
            self._review_activations()
        if self._model.has_news or (self._held_back and self._calm_updates >= _CALM_UPDATES):
            self._plan_together()
        elif self._baseline:  # It began during the update, too late to tell the others.
            self._baseline = BaselineStep(self._model)
        self._workload.end_step()
        self._growth, self._passes, self._passes_at_update = 1.0, -1, self._step_state.passes
        self._caches.activations.thread = None
        if self._fitter:
            self._fitter.end_step()

    def _plan_together(self) -> None:
        baseline, workload = self._baseline, self._workload
        is_ready = not baseline or baseline.has_optimizer_state
        reading = baseline.finish(workload.this_step) if baseline and is_ready and workload.has_no_rare_work else None
        if reading and self._fitter and self._fitter.needs_to_save_more(reading.peak, self._limit):
            reading, is_ready = None, False  # The next forward pass turns more on, and is measured in its place.
        reports = runtime.all_gather_object(_ACTIVITY, (reading, self._has_overshot, is_ready))
        readings, overshoots, ready = zip(*reports, strict=True)
        is_changed = self._hold_back(any(overshoots)) or any(overshoots) or any(readings)
        if not (is_changed or baseline or self._owes_memory) and all(ready):
            return
        self._has_overshot = self._owes_memory = False
        self._caches.give_back()
        runtime.world.coordinator.forecast.forget()
        for each in filter(None, readings):
            workload.mark_measured(each.sizes)
            self._worst = each.worse_of(self._worst or each)
        if is_changed:
            self._choose()
        if self._worst and all(ready):
            self._begin_spending()
        else:
            self._baseline, self._spent = BaselineStep(self._model), Spending()

    def _hold_back(self, has_overshot: bool) -> bool:
        """Whether the amount that is held back has changed."""
        before, margin = self._held_back, int(_OVERSHOOT_MARGIN * self._limit)
        if has_overshot:
            self._held_back, self._calm_updates = min(before + margin, self._limit), 0
        elif self._calm_updates >= _CALM_UPDATES:
            self._held_back, self._calm_updates = before // 2 * (before > margin), 0
        return self._held_back != before

    def _begin_spending(self) -> None:
        assert self._worst is not None
        self._baseline, self._spent = None, self._caches.spend(self._chosen)
        others = sum(self._spent) - self._spent.activations
        self._spare = max(self._limit - self._held_back - self._worst.peak - others, self._spent.activations)
        self._expected_peak, self._forgone, self._has_used_slack = 0, 0, False
        self._retries = allocator.usage(self._device).retries
        meter.reset_peak(self._device)

    def _peak(self) -> int:
        return max(self._expected_peak, device_memory.peak_memory(self._device))

    def _review_activations(self) -> None:
        activations, grown = self._caches.activations, self._grown_bytes()
        self._forgone += min(max(activations.wanted + grown - self._spare, 0), grown)
        # The plan assumes that all uses peak together. If the real peak is lower, activations get the slack, once.
        if self._workload.is_largest and not self._has_used_slack:
            self._has_used_slack = True
            self._spare = max(self._spare, activations.most_kept + self._limit - self._held_back - self._peak())

    def _choose(self) -> None:
        """All ranks call this in step."""
        assert self._worst is not None
        model, worst, room = self._model, self._worst, meter.capacity(self._model.world)
        profile = profile_step(
            list(self._caches.facts().values()),
            model.mesh.shape,
            model.settings,
            micro_batches=self._step_state.length,
            recomputed_bytes=self._caches.activations.wanted,
            forward_seconds=worst.forward_seconds,
            speeds=self._probe.speeds,
        )
        mine = room.limit(self._amount), profile.wanted
        limits, wishes = zip(*model.world.coordinator.all_gather_in_step(mine), strict=True)
        self._room = room.free + room.reserved
        self._limit, wanted = min(limits), Spending(*map(max, zip(*wishes, strict=True)))
        profile = dataclasses.replace(
            profile, wanted=wanted._replace(activations=0) if worst.changes_buffers else wanted
        )
        self._chosen = plan_memory(self._limit - self._held_back, worst.peak, profile=profile).spending
        self._report(self._amount.in_bytes(room.total), worst, self._chosen, wanted)

    def _report(self, asked: int, worst: Reading, chosen: Spending, wanted: Spending) -> None:
        budget, baseline = decimal_size(asked), decimal_size(worst.peak)
        if worst.peak > asked:
            if not self._last_message.startswith("over"):
                log.warn(
                    f"The config alone takes {baseline} on a rank, which is {decimal_size(worst.peak - asked)} over "
                    f"the memory budget of {budget}. Nothing is spent. `truezero plan` shows configs that take less."
                )
            self._last_message = "over"
        elif not self._held_back and (message := describe(chosen, wanted)) != self._last_message:
            self._last_message = message
            if self._limit < asked:
                budget += f", of which the device has room for {decimal_size(self._limit)}"
            if worst.changes_buffers and wanted.activations:
                message += ". Blocks are still recomputed, because the model changes its buffers as it runs"
            log.inform(f"Memory budget {budget}. The config takes {baseline}. Spending {message}.")


def is_any_spending() -> bool:
    return any(isinstance(each, Budget) and each.spends for each in runtime.extensions)
