"""Decides when an engine under accelerate takes its update. `accelerate_steps.py` sends accelerate's calls here."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.compat.deepspeed.engine import DeepSpeedEngine
from truezero.core.step_state import StepStatus
from truezero.errors import UsageError
from truezero.optim import clipping
from truezero.semantics.patching import patched
from truezero.sharding.model import ShardedModel

# A script that calls one of these methods of the engine believes that the last update is done.
_AFTER_AN_UPDATE = (
    *("forward", "zero_grad", "save_checkpoint", "load_checkpoint"),
    *("save_16bit_model", "_zero3_consolidated_16bit_state_dict"),
)
_SOURCE = "accelerator.clip_grad_norm_()"
_loops: "weakref.WeakSet[AccelerateLoop]" = weakref.WeakSet()


@dataclass
class _Backward:
    """One call of `accelerator.backward`."""

    # The updates before it.
    steps: int
    # Whether accelerate would let `optimizer.step()` update after it, also if a `no_sync` block was open.
    sync_gradients: bool
    # The calls that have clipped since.
    clips: int = 0
    # The learning rates at its end, if the script may go on without `optimizer.step()`.
    rates: list[Any] = field(default_factory=list)


class AccelerateLoop:
    """Runs accelerate's `backward`, clipping, `step` and `zero_grad` on one engine.

    After the last backward pass of an accumulation window the engine's `StepState` is DUE, and `optimizer.step()`
    takes the update. Scripts written only for DeepSpeed may never call that. If a script goes on, say to a forward
    pass, while an update is due, it is taken then. Later ones are taken at the end of `backward`, or after the script's
    last call that clips. A window is what `accumulate` or `no_sync` makes it, or else the config's count of passes.
    """

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self._engine, self._model, self._state = engine, engine._sharded, engine._sharded.step_state
        # What the script has shown of itself: that it calls `optimizer.step()`, and where its windows end.
        self._script_steps = self._marks_windows = False
        # If it does not step: after how many calls that clip the update is taken. None until that is known.
        self._clips_before_update: int | None = None
        # Inside `accelerator.no_sync`. Unlike the engine's, that lets the script step.
        self._no_sync = False
        # None before the first, and once the script has dropped its gradients.
        self._last: _Backward | None = None
        # The count of passes when an update was last taken without `optimizer.step()`, and how many were.
        self._taken_at: int | None = None
        self._unasked_updates = 0
        self._watching = contextlib.ExitStack()
        self._trainer_args: Any = None
        self._trainer_limit = 0.0
        _loops.add(self)

    def follow_trainer(self, args: Any, *, waits: bool) -> None:
        """Clip to Trainer's `max_grad_norm` inside the update, which is fastest.

        With `waits`, the script's code uses the gradients after backward, so the update waits for `optimizer.step()`.
        """
        self._trainer_args, self._trainer_limit = args, limit_of_trainer(args)
        self._script_steps, self._clips_before_update = waits, None if waits else 0
        self._marks_windows = True

    @property
    def _current(self) -> _Backward | None:
        """The last call of `accelerator.backward`, unless an update has followed, also by the engine's own `step`."""
        return self._last if self._last and self._last.steps == self._state.steps else None

    @property
    def _is_due(self) -> bool:
        return self._state.status is StepStatus.DUE and self._current is not None

    @property
    def _is_mid_window(self) -> bool:
        """Whether a script that accumulates by hand may have further passes to run before `optimizer.step()`."""
        return not self._marks_windows and self._state.pending_passes < self._state.length

    @property
    def _has_bare_passes(self) -> bool:
        """Whether all gradients that wait came from `loss.backward()`, or from the backward pass of another engine."""
        return self._current is None and self._state.pending_passes > 0

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside, no backward pass ends a window."""
        outer, self._no_sync = self._no_sync, True
        try:
            yield
        finally:
            self._no_sync = outer

    def backward(self, loss: Tensor, sync_gradients: bool = True, **kwargs: Any) -> None:
        self._go_on()
        engine, args = self._engine, self._trainer_args
        if args is not None and limit_of_trainer(args) != self._trainer_limit:  # A callback has changed it.
            self._model.settings.gradient_clipping = self._trainer_limit = limit_of_trainer(args)
        is_last = sync_gradients and not (self._no_sync or self._state.no_sync)
        self._marks_windows |= not is_last
        engine.set_gradient_accumulation_boundary(is_last)
        engine.backward(loss, **kwargs)
        self._last = last = _Backward(self._state.steps, sync_gradients)
        if is_last and self._clips_before_update == 0 and not self._is_mid_window:
            self._update(is_asked=False)
        elif is_last:
            # Scripts read the norm right after `backward`, some on one rank only.
            engine._early_norm = engine.global_steps, clipping.gradient_norm(self._model)
            if not self._script_steps:
                last.rates = [group.get("lr") for group in engine._optimizer.param_groups]
                self._watch()

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self._trainer_args is not None and not self._script_steps:
            return
        if closure is not None:
            raise UsageError("accelerate takes no closure under a DeepSpeed config. Call it before optimizer.step().")
        if self._unasked_updates + self._is_due > 1 and self._unasked_updates:
            raise UsageError(
                "The script ran several backward passes before its first optimizer.step(), and each has become an "
                "update, as accelerate does for DeepSpeed. Put the loop's body under `with accelerator.accumulate("
                "model)`, or all passes but the last under `with accelerator.no_sync(model)`."
            )
        if self._has_bare_passes and self._state.length > 1:
            raise UsageError(
                "optimizer.step() found gradients that did not come from accelerator.backward() on its engine, "
                "which gradient accumulation needs. Call accelerator.backward(loss) in place of loss.backward(), "
                "and give each model that trains an Accelerator of its own."
            )
        updates = self._has_bare_passes or (self._current is not None and self._current.sync_gradients)
        if updates or (self._last and self._last.sync_gradients):
            self._script_steps, self._clips_before_update, self._unasked_updates = True, None, 0
        if updates and self._trainer_args is not None:
            with patched(self._model.settings, "gradient_clipping", 0.0):  # Trainer has clipped by now.
                self._update(is_asked=True)
        elif updates:
            self._update(is_asked=True)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drop a due update, for a script that skips a step, or the gradients that another model's loss has left.

        Within a window it does nothing, as under DDP. Updates clear the gradients anyway.
        """
        self._go_on(ends_window=True)
        if self._is_due or (self._has_bare_passes and (self._state.length == 1 or self._state.forced_boundary)):
            self._last = None
            self._engine.zero_grad()

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor | float | None:
        if self._comes_too_late():
            self._check_late_limit(max_norm, norm_type, _SOURCE)
        if not self._state.pending_passes:  # Also if the script has called the engine's own `step`.
            return self._engine.get_global_grad_norm()
        norm = clipping.clip_by_norm(self._model, parameters, float(max_norm), norm_type, _SOURCE)
        self._count_clip()
        return norm

    def clip_grad_value_(self, parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
        if self._comes_too_late():
            self._refuse_late_call("accelerator.clip_grad_value_()")
        nn.utils.clip_grad_value_(parameters, clip_value)
        self._count_clip()

    def _comes_too_late(self) -> bool:
        return self._taken_at == self._state.passes

    def _check_late_limit(self, limit: float, norm_type: float, call: str) -> None:
        is_done = float(norm_type) == 2 and limit in (self._trainer_limit, self._engine.gradient_clipping())
        if limit != math.inf and not is_done:
            self._refuse_late_call(call)

    def _refuse_late_call(self, call: str) -> None:
        fix = "Call optimizer.step() after it, in every step."
        if self._trainer_args is not None:
            fix = "Set max_grad_norm, or clip in a callback's on_pre_optimizer_step."
        raise UsageError(f"{call} cannot clip, since accelerator.backward() has already taken the update. {fix}")

    def _count_clip(self) -> None:
        if last := self._current:
            last.clips += 1
            if self._is_due and last.clips == self._clips_before_update and not self._is_mid_window:
                self._update(is_asked=False)

    def _update(self, *, is_asked: bool) -> None:
        self._watching.close()
        self._engine.set_gradient_accumulation_boundary(True)
        self._engine.step()
        if not is_asked:
            self._taken_at = self._state.passes
            if self._trainer_args is None:
                self._unasked_updates += self._engine.was_step_applied() if self._engine.settings.scales_loss else 1

    def _watch(self) -> None:
        """Notice if the script goes on without `optimizer.step()`."""
        self._watching.close()
        engine = self._engine
        for owner, name in (
            *((engine, name) for name in _AFTER_AN_UPDATE),
            (engine.module, "zero_grad"),
            (engine.module, "state_dict"),
        ):
            call = functools.partial(self._go_on_to, getattr(owner, name), name == "zero_grad")
            self._watching.enter_context(patched(owner, name, call))
        hook = engine.module.register_forward_pre_hook(lambda *_: self._go_on(), prepend=True)
        self._watching.callback(hook.remove)

    @torch_private.never_compiled
    def _go_on_to(self, method: Callable[..., Any], ends_window: bool, /, *args: Any, **kwargs: Any) -> Any:
        self._go_on(ends_window=ends_window)
        return method(*args, **kwargs)

    @torch_private.never_compiled
    def _go_on(self, *, ends_window: bool = False) -> None:
        """Take the update that a script without `optimizer.step()` believes to be done, at the rates that it had."""
        if self._script_steps or not self._is_due or not (last := self._last):
            self._watching.close()
            return
        self._marks_windows |= ends_window and self._is_mid_window
        if self._is_mid_window:
            return
        self._clips_before_update = last.clips
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._state.syncing(True))
            stack.enter_context(torch.inference_mode(False))
            for group, rate in zip(self._engine._optimizer.param_groups, last.rates, strict=False):
                if group.get("lr") is not rate:
                    stack.callback(group.__setitem__, "lr", group["lr"])
                    group["lr"] = rate
            self._update(is_asked=False)


def check_in_time(model: ShardedModel, limit: float) -> None:
    """Raise if the script calls torch's `clip_grad_norm_` for an update that was taken without that limit."""
    for loop in _loops:
        if loop._model is model and loop._comes_too_late():
            loop._check_late_limit(limit, 2, "clip_grad_norm_()")


def limit_of_trainer(args: Any) -> float:
    return max(float(args.max_grad_norm or 0), 0.0)
