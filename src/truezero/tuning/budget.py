"""`truezero.memory_budget`: spends spare memory for speed, and gives it back before anything else may need it."""

import contextlib
import threading
import weakref

from torch import nn

from truezero import log, torch_private
from truezero.config.memory import USABLE_SHARE, MemoryAmount
from truezero.device_memory import memory_in_use
from truezero.execution.runtime import runtime
from truezero.intercept.checkpoints import wrapping_checkpoint_hooks
from truezero.optim.state import ShardedState
from truezero.plan.spending import Measurements, Spending, choose, decimal_size, describe
from truezero.sharding.model import ShardedModel
from truezero.tuning import meter
from truezero.tuning.baseline import BaselineStep, Reading
from truezero.tuning.spender import Spender
from truezero.tuning.watch import watch
from truezero.tuning.wire import Wire
from truezero.tuning.workload import Size, WorkKind, Workload

# After memory has overshot the budget, this share of the budget is left unspent in addition.
_OVERSHOOT_MARGIN = 0.02


class MemoryBudget:
    """A rank either runs a *baseline* step, as it would with no budget, and measures it, or it is *spending*.

    Spending is safe for work that a baseline step has measured. For anything else, such as a longer batch, an
    evaluation or a save, the rank first gives all memory back, and measures until the update. After each update the
    ranks share their readings, and all make the same choice from them.
    """

    def __init__(self, model: ShardedModel, state: ShardedState, amount: MemoryAmount, wire: Wire) -> None:
        self._model, self._amount, self._wire = model, amount, wire
        self._device, self._accumulation = model.world.device, model.accumulation
        self._spender, self._workload = Spender(model, state), Workload()
        self._baseline: BaselineStep | None = BaselineStep(model)
        # The largest of all ranks' readings so far.
        self._worst: Reading | None = None
        # The budget as far as the device has room for it, and what is left unspent of it after overshooting.
        self._limit = self._held_back = 0
        # Since spending began.
        self._expected_peak, self._has_overshot, self._has_used_slack = 0, False, False
        self._chosen = self._spent = Spending()
        self._last_message = ""
        self._passes, self._passes_at_update = -1, self._accumulation.passes
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._with_buffers = [each for each in model.module.modules() if any(True for _ in each.buffers(recurse=False))]
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(wrapping_checkpoint_hooks(self._spender.activations.around))
        self._cleanup.callback(self._spender.release_local)
        self._cleanup.callback(setattr, runtime, "budget", runtime.budget)
        model.on_close(self._cleanup.close)
        runtime.budget = weakref.ref(self)
        for module, plan in model.units.items():
            self._names[module] = plan.name
            watch(module, self._cleanup, times=not plan.has_children)

    def watch_other(self, module: nn.Module) -> None:
        """Count the forward passes of another engine's model too."""
        if module not in self._names:
            self._names[module] = f"another engine's {type(module).__name__}"
            watch(module, self._cleanup, times=False)

    # Before work that needs memory.

    def before_unit(self, module: nn.Module, size: Size, *, has_grad: bool) -> None:
        if (name := self._names.get(module)) is None:
            return
        is_training = has_grad and module in self._model.units
        if is_training:
            self._spender.activations.thread = threading.get_ident()
        self._note(name, size, is_training=is_training)
        if self._baseline:
            self._baseline.sample()
        elif self._worst and any(self._spent):
            still_to_come = self._worst.peak - self._worst.peak_at_units
            self._expected_peak = max(self._expected_peak, memory_in_use(self._device) + still_to_come)
            if self._expected_peak > self._limit:
                self._has_overshot = True
                self._give_back()

    def before_other_work(self, doing: str, elements: int) -> None:
        self._note(doing, Size(elements), is_training=False)

    def before_making_room(self) -> None:
        """The script frees memory for someone else, and counts on offloaded state being off the device."""
        self._spender.return_state()

    def _note(self, name: str, size: Size, *, is_training: bool) -> None:
        position = min(self._accumulation.passes - self._passes_at_update, 2)
        is_measured = True
        if self._passes != self._accumulation.passes:
            self._passes = self._accumulation.passes
            self._workload.end_micro_batch()
            is_measured = self._workload.add(WorkKind("trainable parameters", True, 0), self._trainable_size())
            # Batch norm that leaves `eval()` begins to change its buffers.
            in_training = Size(sum(module.training for module in self._with_buffers))
            is_measured &= self._workload.add(WorkKind("modules with buffers", True, 0), in_training)
        if not (self._workload.add(WorkKind(name, is_training, position), size) and is_measured):
            self._give_back()

    def _trainable_size(self) -> Size:
        with torch_private.subclasses_off():
            infos = self._model.infos.values()
            return Size(sum(info.shape.numel() for info in infos if getattr(info.param, "requires_grad", False)))

    def _give_back(self) -> None:
        if self._baseline is None:
            with runtime.executor.guard.held("giving memory back"), runtime.executor.home_stream.entered():
                self._spender.give_back()
                self._baseline, self._spent = BaselineStep(self._model), Spending()
                runtime.world.coordinator.forecast.forget()

    def begin_block(self, module: nn.Module) -> None:
        if self._baseline and module in self._names:
            self._baseline.begin_block(module)

    def end_block(self, module: nn.Module) -> None:
        if self._baseline:
            self._baseline.end_block(module)

    # After each update.

    def after_update(self) -> None:
        """All ranks call this."""
        baseline, workload = self._baseline, self._workload
        is_ready = not baseline or baseline.has_optimizer_state
        reading = baseline.finish(workload.this_step) if baseline and is_ready and workload.has_no_rare_work else None
        if any(self._spent):
            self._review_peak()
        reports = runtime.all_gather_object("planning the memory budget", (reading, self._has_overshot, is_ready))
        readings, overshoots, ready = zip(*reports, strict=True)
        workload.end_step()
        self._has_overshot, self._passes, self._passes_at_update = False, -1, self._accumulation.passes
        self._spender.activations.thread = None
        self._held_back += int(_OVERSHOOT_MARGIN * self._limit) * any(overshoots)
        has_news = any(readings) or any(overshoots)
        if baseline or has_news or not all(ready):
            self._spender.give_back()
            runtime.world.coordinator.forecast.forget()
            for each in filter(None, readings):
                self._take_in(each)
            if has_news:
                self._choose()
            if self._worst and all(ready):
                self._begin_spending()
            else:
                self._baseline, self._spent = BaselineStep(self._model), Spending()

    def _begin_spending(self) -> None:
        self._baseline, self._spent = None, self._spender.spend(self._chosen)
        self._expected_peak, self._has_used_slack = 0, False
        meter.reset_peak(self._device)

    def _review_peak(self) -> None:
        """`choose` assumes that all uses peak together. If the real peak is lower, activations get the slack, once."""
        peak = max(self._expected_peak, meter.peak_memory(self._device))
        self._has_overshot |= peak > self._limit
        if self._spent.activations and self._workload.is_largest and not self._has_used_slack:
            self._has_used_slack = True
            self._spender.activations.widen(max(self._limit - self._held_back - peak, 0))

    def _take_in(self, reading: Reading) -> None:
        self._workload.mark_measured(reading.sizes)
        worst = self._worst or reading
        self._worst = Reading(
            peak=max(worst.peak, reading.peak),
            peak_at_units=max(worst.peak_at_units, reading.peak_at_units),
            forward_seconds=max(worst.forward_seconds, reading.forward_seconds),
            changes_buffers=worst.changes_buffers or reading.changes_buffers,
            sizes={},
        )

    def _choose(self) -> None:
        """All ranks call this in step."""
        assert self._worst is not None
        model, worst, room = self._model, self._worst, meter.capacity(self._model.world)
        asked = self._amount.in_bytes(room.total)
        mine = min(asked, int(USABLE_SHARE * (room.free + room.reserved))), self._spender.wanted()
        limits, wishes = zip(*model.world.coordinator.all_gather_in_step(mine), strict=True)
        self._limit, wanted = min(limits), Spending(*map(max, zip(*wishes, strict=True)))
        possible = wanted._replace(activations=0) if worst.changes_buffers else wanted
        self._chosen = choose(self._measurements(worst, possible), self._limit - self._held_back)
        self._report(asked, worst, self._chosen, wanted)

    def _measurements(self, worst: Reading, wanted: Spending) -> Measurements:
        flats, speeds = self._model.flats, self._wire.speeds
        trained = [flat for flat in flats if any(info.was_trained for info in flat.infos)]
        gathered = {flat: flat.layout.numel for flat in flats if flat.placement.is_gathered_in_passes}
        numel = sum(flat.layout.numel for flat in trained)
        return Measurements(
            peak=worst.peak,
            wanted=wanted,
            micro_batches=self._accumulation.length,
            forward_seconds=worst.forward_seconds,
            trained_share=sum(gathered.get(flat, 0) for flat in trained) / max(sum(gathered.values()), 1),
            gradient_numel=numel,
            gradient_itemsize=sum(flat.layout.numel * flat.dtype.itemsize for flat in trained) / numel,
            wire_itemsize=sum(flat.layout.numel * flat.grad.wire_itemsize for flat in trained) / numel,
            reductions=len(trained),
            link_speed=speeds.link,
            memory_speed=speeds.memory,
        )

    def _report(self, asked: int, worst: Reading, chosen: Spending, wanted: Spending) -> None:
        budget, baseline = decimal_size(asked), decimal_size(worst.peak)
        if worst.peak > asked:
            if not self._last_message.startswith("over"):
                log.warn(
                    f"The config alone takes {baseline} on a rank, which is {decimal_size(worst.peak - asked)} over "
                    f"the memory budget of {budget}. Nothing is spent. `truezero plan` shows configs that take less."
                )
            self._last_message = "over"
        elif (message := describe(chosen, wanted)) != self._last_message:
            self._last_message = message
            if self._limit < asked:
                budget += f", of which the device has room for {decimal_size(self._limit)}"
            if worst.changes_buffers and wanted.activations:
                message += ". Blocks are still recomputed, because the model changes its buffers as it runs"
            log.inform(f"Memory budget {budget}. The config takes {baseline}. Spending {message}.")
