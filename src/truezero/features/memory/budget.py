"""`truezero.memory_budget`: keeps a rank under the budget, and spends what is left of it on speed."""

import contextlib
import dataclasses
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from truezero import launcher_protocol, log, torch_private
from truezero.config.memory import ActivationPolicy, parse_amount
from truezero.core.extension import Extension
from truezero.core.runtime import runtime
from truezero.device_memory import memory_in_use
from truezero.features.memory import meter
from truezero.features.memory.activation_size import MicroBatch, ModelSizes
from truezero.features.memory.baseline import BaselineStep, Reading, Size, WorkKind, Workload
from truezero.features.memory.caches import CacheManager
from truezero.features.memory.estimate import estimate
from truezero.features.memory.ladder import Spending, decimal_size, describe, plan_memory
from truezero.features.memory.tracing import Trace
from truezero.features.memory.uses import profile_step
from truezero.optim.state import ShardedState
from truezero.plan.placement import ON_DEVICE
from truezero.sharding import hooks
from truezero.sharding.model import ShardedModel
from truezero.transforms.chunks_and_tiles import ChunksAndTiles

# After memory has overshot the budget, this share of the budget is left unspent in addition.
_OVERSHOOT_MARGIN = 0.02
# A run that leaves more than this share of the device idle is told about the budget.
_IDLE_SHARE = 0.35
_DOING = "planning the memory budget"


class Budget(Extension):
    """Carries out `ladder.plan_memory` for one engine.

    Before each forward pass of a language model, a rank asks whether the batch fits, and turns on what it needs. That
    stays on: otherwise a shorter batch could take more memory than a longer one that has been measured.

    A rank either runs a *baseline* step, with nothing spent, and measures it, or it is *spending*. Spending is safe
    for work that a baseline step has measured. For anything else, such as a longer batch, an evaluation or a save, the
    rank first gives all memory back, and measures until the update. After each update the ranks share their readings,
    and all make the same choice from them.
    """

    def __init__(
        self, model: ShardedModel, state: ShardedState, tiles: ChunksAndTiles | None, probe: meter.SpeedProbe
    ) -> None:
        """All ranks call this."""
        self._model, self._tiles, self._probe = weakref.proxy(model), tiles, probe
        self._device, self._step_state = model.world.device, model.step_state
        self._amount = parse_amount(model.settings.truezero.memory_budget)
        # The budget as far as the device has room for it, and what is left unspent of it after overshooting.
        self._limit, self._held_back = meter.capacity(model.world).limit(self._amount), 0
        self._cleanup = contextlib.ExitStack()

        # The modules that are called with a batch of tokens.
        self._roots = weakref.WeakSet((model.module, tiles.parts.model) if tiles else ())
        # The peak apart from activations: estimated at first, and raised by measurements.
        self._fixed_bytes = _estimate_fixed_bytes(model) if tiles else 0
        # This step's largest micro-batch, and the bytes that were predicted for its activations.
        self._largest: tuple[int, MicroBatch | None] = (0, None)
        for module in self._roots:
            hooks.follow(module, self)

        self._caches, self._workload = CacheManager(model, state), Workload()
        self._baseline: BaselineStep | None = None
        # The largest of all ranks' readings so far.
        self._worst: Reading | None = None
        # Since spending began.
        self._expected_peak, self._has_overshot, self._has_used_slack = 0, False, False
        self._chosen = self._spent = Spending()
        self._last_message = ""
        self._passes, self._passes_at_update = -1, self._step_state.passes
        # The modules whose calls count as work.
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._with_buffers = weakref.WeakSet(each for each in model.module.modules() if [*each.buffers(recurse=False)])
        # Engines share the device, so only one spends. An earlier one may have been collected on some ranks only.
        self.spends = not any(runtime.all_gather_object(_DOING, _is_any_spending()))
        if self.spends:
            self._begin_measuring(model)
        else:
            log.warn("An earlier engine spends this process's memory budget, so this one spends nothing.")

    def _begin_measuring(self, model: ShardedModel) -> None:
        self._baseline = BaselineStep(self._model)
        self._cleanup.enter_context(self._caches.activations.intercepting_checkpoints())
        self._cleanup.callback(self._caches.release_local)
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

    def close(self) -> None:
        self._cleanup.close()

    # Before work that needs memory.

    def before_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch_private.in_backward():  # A recomputation belongs to a forward pass that has been counted.
            return
        if (name := self._names.get(module)) is not None:
            tensors = torch_private.instances_in(Tensor, (args, kwargs))
            is_training = torch.is_grad_enabled() and module in self._model.units
            self._before_unit(name, Size.of(tensors), is_training)
        if module in self._roots:
            candidates = kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args
            if isinstance(inputs := next((each for each in candidates if each is not None), None), Tensor):
                self._fit_batch(inputs.shape[:2].numel())

    def _fit_batch(self, all_tokens: int) -> None:
        assert self._tiles is not None
        tiles, settings = self._tiles, self._model.settings
        sizes = ModelSizes.from_config(tiles.parts.config, settings.dtype.itemsize)
        batch = MicroBatch(
            sizes if torch.is_grad_enabled() else sizes._replace(depth=0),
            tokens=-(-all_tokens // settings.truezero.sequence_parallel),
            checkpointing=any(getattr(block, "gradient_checkpointing", False) for block in tiles.parts.blocks),
            allowed=ActivationPolicy.of(settings.truezero, sizes.width, default=True),
        )
        policy = plan_memory(self._limit, self._fixed_bytes + batch.nbytes(tiles.policy), tiles.policy, batch).policy
        if added := ", ".join(name for name in policy.names if name not in tiles.policy.names):
            log.inform(f"{batch.tokens:,} tokens on a rank would exceed the memory budget. Turning on {added}.")
            tiles.turn_on(policy)
        if (nbytes := batch.nbytes(policy)) > self._largest[0]:
            self._largest = nbytes, batch

    def _before_unit(self, name: str, size: Size, is_training: bool) -> None:
        if is_training:
            self._caches.activations.thread = threading.get_ident()
        self._note(name, size, is_training=is_training)
        if self._baseline:
            self._baseline.sample()
        elif self._worst and any(self._spent):
            still_to_come = self._worst.peak - self._worst.peak_at_units
            self._expected_peak = max(self._expected_peak, memory_in_use(self._device) + still_to_come)
            if self._expected_peak > self._limit:
                self._has_overshot = True
                self._give_back()

    def before_compute(self, module: nn.Module) -> None:
        if self._baseline and not torch_private.in_backward():
            self._baseline.begin_block(module)

    def after_compute(self, module: nn.Module) -> None:
        if self._baseline and not torch_private.in_backward():
            self._baseline.end_block(module)

    def before_other_work(self, work: str, elements: int) -> None:
        if self.spends:
            self._note(work, Size(elements), is_training=False)

    def release_memory(self) -> None:
        """The script counts on offloaded state being off the device."""
        self._caches.return_state()

    def _note(self, name: str, size: Size, *, is_training: bool) -> None:
        position = min(self._step_state.passes - self._passes_at_update, 2)
        is_measured = True
        if self._passes != self._step_state.passes:
            self._passes = self._step_state.passes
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
                self._caches.give_back()
                self._baseline, self._spent = BaselineStep(self._model), Spending()
                runtime.world.coordinator.forecast.forget()

    # After each update.

    def after_update(self) -> None:
        if not self.spends:
            return
        baseline, workload = self._baseline, self._workload
        is_ready = not baseline or baseline.has_optimizer_state
        reading = baseline.finish(workload.this_step) if baseline and is_ready and workload.has_no_rare_work else None
        if reading and self._needs_to_save_more(reading.peak):
            reading, is_ready = None, False  # The next forward pass turns more on, and is measured in its place.
        if any(self._spent):
            self._review_peak()
        reports = runtime.all_gather_object(_DOING, (reading, self._has_overshot, is_ready))
        readings, overshoots, ready = zip(*reports, strict=True)
        workload.end_step()
        self._has_overshot, self._passes, self._passes_at_update = False, -1, self._step_state.passes
        self._caches.activations.thread, self._largest = None, (0, None)
        self._held_back += int(_OVERSHOOT_MARGIN * self._limit) * any(overshoots)
        has_news = any(readings) or any(overshoots)
        if baseline or has_news or not all(ready):
            self._caches.give_back()
            runtime.world.coordinator.forecast.forget()
            for each in filter(None, readings):
                self._take_in(each)
            if has_news:
                self._choose()
            if self._worst and all(ready):
                self._begin_spending()
            else:
                self._baseline, self._spent = BaselineStep(self._model), Spending()

    def _needs_to_save_more(self, peak: int) -> bool:
        """Correct the prediction by a measured `peak`. True if this step's batches then need a stricter policy."""
        predicted, batch = self._largest
        if not (self._tiles and batch):
            return False
        self._fixed_bytes, policy = max(self._fixed_bytes, peak - predicted), self._tiles.policy
        return plan_memory(self._limit, peak, policy, batch).policy != policy

    def _begin_spending(self) -> None:
        self._baseline, self._spent = None, self._caches.spend(self._chosen)
        self._expected_peak, self._has_used_slack = 0, False
        meter.reset_peak(self._device)

    def _review_peak(self) -> None:
        """The plan assumes that all uses peak together. If the real peak is lower, activations get the slack, once."""
        peak = max(self._expected_peak, meter.peak_memory(self._device))
        self._has_overshot |= peak > self._limit
        if self._spent.activations and self._workload.is_largest and not self._has_used_slack:
            self._has_used_slack = True
            self._caches.activations.widen(max(self._limit - self._held_back - peak, 0))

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
        elif (message := describe(chosen, wanted)) != self._last_message:
            self._last_message = message
            if self._limit < asked:
                budget += f", of which the device has room for {decimal_size(self._limit)}"
            if worst.changes_buffers and wanted.activations:
                message += ". Blocks are still recomputed, because the model changes its buffers as it runs"
            log.inform(f"Memory budget {budget}. The config takes {baseline}. Spending {message}.")


class BudgetHint(Extension):
    """For an engine with no budget: says once that a budget would help, if much of the device lies idle."""

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._updates = weakref.proxy(model), 0

    def after_update(self) -> None:
        self._updates += 1
        world = self._model.world
        if self._updates != 3 or world.device.type == "cpu" or _is_any_spending():
            return
        room = meter.capacity(world)
        idle = room.free + room.reserved - meter.peak_memory(world.device)
        if idle > _IDLE_SHARE * room.total and _could_use_memory(self._model):
            log.inform(
                f"{decimal_size(idle)} of this device's memory lie idle. To spend them on speed, add "
                '"truezero": {"memory_budget": "90%"} to the config.'
            )


def _is_any_spending() -> bool:
    return any(isinstance(each, Budget) and each.spends for each in runtime.extensions)


def _estimate_fixed_bytes(model: ShardedModel) -> int:
    """What is in memory now beside the weights, such as a reference model, is taken to stay."""
    state = estimate(model.module, model.settings, model.world.size, Trace())
    return state.peak + max(memory_in_use(model.world.device) - state.weights, 0)


def _could_use_memory(model: ShardedModel) -> bool:
    stage, accumulates = model.settings.zero.stage, model.step_state.length > 1
    repeats_traffic = model.world.size > 1 and (stage == 3 or (stage == 2 and accumulates))
    offloads = any(flat.placement.master_tier != ON_DEVICE for flat in model.flats)
    recomputes = any(vars(module).get("gradient_checkpointing") is True for module in model.module.modules())
    return repeats_traffic or offloads or recomputes
