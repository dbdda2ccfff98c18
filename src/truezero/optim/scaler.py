"""Decides what a non-finite gradient means: a smaller loss scale, a skipped step, or the end of the run."""

from collections import deque

from truezero import log
from truezero.config import Settings
from truezero.core.step_state import StepState
from truezero.errors import NonFiniteError

# A search for the loss scale that has skipped this many of twice as many steps leads nowhere. One from 2**32 takes 33.
_LONGEST_SEARCH = 64


class _RecentSkips:
    """Counts the skipped steps among the last `2 * limit`."""

    def __init__(self, limit: int, count: int = 0) -> None:
        self.limit, self._steps = limit, 0
        self._skipped = deque([0] * min(count, limit))

    def __len__(self) -> int:
        return len(self._skipped)

    def note(self, *, skipped: bool) -> None:
        self._steps += 1
        if skipped:
            self._skipped.append(self._steps)
        while self._skipped and self._skipped[0] <= self._steps - 2 * self.limit:
            self._skipped.popleft()

    def __str__(self) -> str:
        span = self._steps - self._skipped[0] + 1
        return f"{len(self)} of the last {span} steps" if span > len(self) else f"{len(self)} steps in a row"


class LossScaler:
    def __init__(self, settings: Settings, step_state: StepState) -> None:
        self._fp16, self._step_state, self._most_skipped = settings.fp16, step_state, settings.max_skipped_steps
        self.dynamic = settings.scales_loss and not self._fp16.loss_scale
        if settings.scales_loss:
            step_state.set_loss_scale(self._fp16.loss_scale or 2**self._fp16.initial_scale_power)
        self._good_steps = 0
        # Steps that no smaller loss scale could have saved, and those that count as the search for one.
        self._bad_steps = _RecentSkips(self._most_skipped)
        self._overflows = _RecentSkips(max(self._most_skipped, _LONGEST_SEARCH))
        self._patience = self._fp16.hysteresis

    @property
    def cur_scale(self) -> float:
        return self._step_state.loss_scale

    loss_scale = cur_scale

    def after_good_step(self) -> None:
        self._good_steps += 1
        self._bad_steps.note(skipped=False)
        self._overflows.note(skipped=False)
        before = self._good_steps - 1  # As in DeepSpeed, the scale grows in the step after a full window.
        grows = self.dynamic and before > 0 and before % self._fp16.loss_scale_window == 0
        if grows:
            self._step_state.set_loss_scale(2 * self.cur_scale)
        if grows or self._fp16.consecutive_hysteresis:
            self._patience = self._fp16.hysteresis

    def can_ignore_steps(self, count: int) -> bool:
        """Whether the next `count` steps can neither change the scale nor end the run, even if all are skipped."""
        is_failing = len(self._bad_steps) > 0 and self._good_steps == 0
        return not self.dynamic and not is_failing and len(self._bad_steps) + count < self._most_skipped

    def after_skipped_step(self, step: int, culprit: str) -> None:
        self._good_steps = 0
        is_searching = self.dynamic and self.cur_scale > self._fp16.min_loss_scale
        self._overflows.note(skipped=is_searching)
        self._bad_steps.note(skipped=not is_searching)
        if len(skips := self._overflows if is_searching else self._bad_steps) >= skips.limit:
            raise NonFiniteError(
                f"The gradients were infinite or NaN in {skips}, last that of {culprit}. "
                "None of these steps changed the weights. Check the data and the loss, lower the learning rate, or "
                "use bf16 in place of fp16. The limit is truezero.max_skipped_steps."
            )
        if is_searching:
            if self._patience > 1:
                self._patience -= 1
            else:
                self._step_state.set_loss_scale(max(self.cur_scale / 2, self._fp16.min_loss_scale))
            log.inform(f"Step {step} overflowed and is skipped. The loss scale is now {self.cur_scale:g}.")
            return
        log.warn(f"Step {step} is skipped, because the gradient of {culprit} is infinite or NaN.")

    def state_dict(self) -> dict[str, float]:
        counts = {"good_steps": self._good_steps, "bad_steps": len(self._bad_steps), "patience": self._patience}
        return {"scale": self.cur_scale, "dynamic": self.dynamic, **counts}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """The scale is taken over only from one dynamic scaler to another."""
        self._bad_steps = _RecentSkips(self._most_skipped, int(state.get("bad_steps", 0)))
        self._overflows = _RecentSkips(self._overflows.limit)
        if self.dynamic and state.get("dynamic", True):
            self._step_state.set_loss_scale(state["scale"])
            self._good_steps = int(state.get("good_steps", 0))
            self._patience = int(state.get("patience", self._fp16.hysteresis))
