"""`StepState`: where an engine stands between one update and the next."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple

from truezero.errors import UsageError


class StepStatus(enum.Enum):
    """
    IDLE --end_backward--> ACCUMULATING --end_backward--> DUE --update--> UPDATING --> IDLE
                                                                             |
    IDLE <--recover-- FAILED <--fail-----------------------------------------+

    A script may also update early, or move the boundary. A load may fail too.
    """

    # No backward pass has ended since the last update.
    IDLE = enum.auto()
    ACCUMULATING = enum.auto()
    # The last micro-batch has had a backward pass, so the next `step` updates.
    DUE = enum.auto()
    UPDATING = enum.auto()
    # An update or a load has stopped halfway, and the weights are in no defined state.
    FAILED = enum.auto()


_BETWEEN_UPDATES = StepStatus.IDLE, StepStatus.ACCUMULATING, StepStatus.DUE


class SavedStep(NamedTuple):
    """What a checkpoint holds of a `StepState`, under the names in its manifest. The `LossScaler` saves the scale."""

    global_steps: int
    # None in a checkpoint that does not say.
    micro_steps: int | None
    accumulation: int
    first_micro_step: int
    pending_passes: int
    # If the save came between backward and step: whether that step updates.
    owed_step: bool | None


class StepState:
    """Counts one engine's passes, micro-batches and updates, and knows its status.

    The engine reports forward passes and the ends of micro-batches, the `GradCollector` backward passes, and the
    optimizer updates. A *window* is the micro-batches of one update. Anyone may read the public fields, and only the
    methods below write them. Each transition checks the status that it starts from.
    """

    def __init__(self, length: int, *, is_managed: bool = True, trains: bool = True) -> None:
        self.status = StepStatus.IDLE
        # `gradient_accumulation_steps`.
        self.length = length
        # False if the script's every `step` is an update. Nothing then tells which backward pass is a window's last.
        self.is_managed = is_managed
        self.loss_scale = 1.0
        # Updates so far, skipped ones included, and whether the last `engine.step()` was one.
        self.steps, self.last_step_updated = 0, False
        # This rank's calls of the engine, backward passes and micro-batches so far.
        self.forward_passes = self.passes = self.micro_steps = 0
        # The backward passes of the current micro-batch.
        self.pending_passes = 0
        # Until the engine's first update, all weights are fingerprinted, to find code that writes to them unseen.
        self.is_first_step = trains
        # Set by a script that decides for itself which micro-batch is the last.
        self.forced_boundary = None if is_managed else False
        # Inside `no_sync`, and inside `coalesce_grad_reduction`, where gradients stay on their rank at every stage.
        self.no_sync = self.is_coalescing = False
        # The `position` at which this rank last got a gradient, in this window.
        self.last_gradient_at: tuple[int, bool] | None = None
        # After loading a checkpoint that was saved between backward and step: whether that step updates.
        self.owed_step: bool | None = None
        # What the script has cleared since. That comes before the owed step only if the script takes it itself.
        self._postponed_clears: list[Callable[[], None]] = []
        # The micro-step from which windows of the present `length` are counted.
        self._first_micro_step = 0
        # The backward passes of the last micro-batch that had any.
        self._usual_passes = 1
        self._failure = ""

    @property
    def is_boundary(self) -> bool:
        """Whether an update follows the current micro-batch."""
        if self.forced_boundary is not None:
            return self.forced_boundary
        if self.owed_step is not None:
            return self.owed_step
        return (self.micro_steps - self._first_micro_step + 1) % self.length == 0

    @property
    def step_is_next(self) -> bool:
        """Whether this micro-batch has had its backward passes, as far as the one before tells."""
        can_tell = self.is_managed and not self.is_coalescing
        return self.owed_step is not None or (can_tell and self.pending_passes >= self._usual_passes)

    @property
    def position(self) -> tuple[int, bool]:
        """Orders a window's micro-batches alike on all ranks. With forced boundaries, their number may differ."""
        return self.micro_steps if self.forced_boundary is None else 0, self.is_boundary

    def is_overtaken_by(self, peer_gradient_at: tuple[int, bool] | None, *, peer_is_here: bool) -> bool:
        """Whether a peer has gradients of a micro-batch that this rank has not come to."""
        own = self.position if peer_is_here else self.last_gradient_at or self.position
        return peer_gradient_at is not None and peer_gradient_at > own

    # A step.

    def begin_forward(self) -> None:
        self.check_intact()
        self.forward_passes += 1

    def note_gradient(self) -> None:
        """A backward pass is giving gradients."""
        if self.status not in _BETWEEN_UPDATES:
            self.check_intact()
            raise UsageError(
                "A backward pass ran inside the optimizer's step(), where the engine cannot reduce its gradients. "
                "Run it before step(), or pass it as step()'s closure."
            )
        if self.owed_step is not None:
            raise UsageError(
                "The loaded checkpoint was saved between backward and step, and that step is still to be taken. "
                "Call engine.step() directly after load_checkpoint()."
            )
        self.last_gradient_at = self.position

    def end_backward(self) -> None:
        """Also after a pass that has raised."""
        self.passes, self.pending_passes = self.passes + 1, self.pending_passes + 1
        self._move_between_updates(has_gradients=True)

    def begin_step(self) -> None:
        """`engine.step()` begins. It may run `update`, and then calls `end_step`."""
        self.check_intact()
        if self.no_sync:
            raise UsageError("step() was called inside no_sync() or coalesce_grad_reduction(). Leave the block first.")
        self.last_step_updated = False

    @contextlib.contextmanager
    def update(self) -> Iterator[None]:
        """Around an update, also one that is skipped. An error outside `changing_masters` leaves it to be taken."""
        self._expect(*_BETWEEN_UPDATES)
        before, self.status, self.is_first_step = self.status, StepStatus.UPDATING, False
        try:
            yield
        except BaseException:
            if self.status is StepStatus.UPDATING:
                self.status = before
            raise
        self._expect(StepStatus.UPDATING)
        self.status, self.steps = StepStatus.IDLE, self.steps + 1
        self._end_micro_batch()

    def end_step(self, *, updated: bool) -> None:
        self._expect(*_BETWEEN_UPDATES)
        self.micro_steps, self.last_step_updated = self.micro_steps + 1, updated
        self._end_micro_batch()
        self._move_between_updates()

    def _end_micro_batch(self) -> None:
        self._usual_passes, self.pending_passes, self.owed_step = self.pending_passes or self._usual_passes, 0, None

    def _move_between_updates(self, *, has_gradients: bool | None = None) -> None:
        """Choose among IDLE, ACCUMULATING and DUE. An update or a failure is not ended in this way."""
        if self.status not in _BETWEEN_UPDATES:
            return
        if has_gradients is False or (has_gradients is None and self.status is StepStatus.IDLE):
            self.status = StepStatus.IDLE
        elif (self.pending_passes or self.owed_step is not None) and self.is_boundary:
            self.status = StepStatus.DUE
        else:
            self.status = StepStatus.ACCUMULATING

    def _expect(self, *statuses: StepStatus) -> None:
        if self.status not in statuses:
            raise AssertionError(f"The step is {self.status.name}, not {[status.name for status in statuses]}.")

    # Failure.

    @contextlib.contextmanager
    def changing_masters(self) -> Iterator[None]:
        """Masters change in place, so after an error there is no old state to return to."""
        try:
            yield
        except BaseException as error:
            if self.status is not StepStatus.FAILED:
                self.fail(f"of {type(error).__name__}: {error}".rstrip("."))
            raise

    def fail(self, reason: str) -> None:
        self.status, self._failure = StepStatus.FAILED, reason

    def check_intact(self) -> None:
        if self.status is StepStatus.FAILED:
            raise UsageError(
                f"An update was left half done, because {self._failure}. The engine will not compute, step or save "
                "with these weights. Load a checkpoint, or start again."
            )

    @contextlib.contextmanager
    def despite_failure(self) -> Iterator[None]:
        """For the parts of a load that a failed engine would otherwise refuse."""
        if has_failed := self.status is StepStatus.FAILED:
            self.status = StepStatus.IDLE
        try:
            yield
        finally:
            if has_failed:
                self.status = StepStatus.FAILED

    def recover(self) -> None:
        """A load has replaced all that the failure had touched."""
        self._expect(StepStatus.FAILED)
        self.status = StepStatus.IDLE
        self._move_between_updates(has_gradients=self.owed_step is not None or self.pending_passes > 0)

    # What the script sets.

    def force_boundary(self, is_boundary: bool | None) -> None:
        """Decide whether the next `step` updates. None goes back to counting micro-batches."""
        self.forced_boundary = is_boundary
        self._move_between_updates()

    def set_length(self, length: int) -> None:
        """Windows have this length from the current micro-batch on."""
        if length != self.length:
            self.length, self._first_micro_step = length, self.micro_steps
            self._move_between_updates()

    def set_steps(self, steps: int) -> None:
        self.steps = steps

    def set_micro_steps(self, micro_steps: int) -> None:
        self.micro_steps, self._first_micro_step = micro_steps, 0
        self._move_between_updates()

    def set_loss_scale(self, scale: float) -> None:
        self.loss_scale = float(scale)

    @contextlib.contextmanager
    def syncing(self, enabled: bool, *, coalesce: bool = False) -> Iterator[None]:
        """Without it, gradients stay on their rank at stages 0 and 1, and with `coalesce` at every stage."""
        outer = self.no_sync, self.is_coalescing
        self.no_sync, self.is_coalescing = not enabled, coalesce or self.is_coalescing
        try:
            yield
        finally:
            self.no_sync, self.is_coalescing = outer

    def note_zero_grad(self) -> None:
        """The status stays, since a due `step` still counts as an update, and advances the schedule."""
        self.pending_passes = 0

    def forget_gradients(self) -> None:
        """All ranks have dropped their gradients together."""
        self.last_gradient_at = None

    def clear_now_or_later(self, clear: Callable[[], None]) -> None:
        """Clear gradients for the script, unless an owed step may still need them."""
        if self.owed_step is None:
            clear()
        else:
            self._postponed_clears.append(clear)

    def apply_postponed_clears(self) -> None:
        while self._postponed_clears:
            self._postponed_clears.pop(0)()

    # Checkpoints.

    def saved(self) -> SavedStep:
        self._expect(*_BETWEEN_UPDATES)
        counts = int(self.steps), int(self.micro_steps), self.length, self._first_micro_step, self.pending_passes
        return SavedStep(*counts, self.is_boundary if self.step_is_next else None)

    def resume(self, saved: SavedStep, *, keeps_window: bool, has_gradients: bool) -> None:
        """Without `keeps_window`, a new window begins. `has_gradients` says that the saved ones are loaded too."""
        self._expect(*_BETWEEN_UPDATES, StepStatus.FAILED)
        self._end_micro_batch()
        self.steps, self._postponed_clears = saved.global_steps, []
        self.micro_steps = (saved.micro_steps or 0) if keeps_window else saved.global_steps * self.length
        self._first_micro_step = saved.first_micro_step if keeps_window else 0
        self.pending_passes = saved.pending_passes if has_gradients and not self.is_managed else 0
        self.owed_step = saved.owed_step if keeps_window and self.is_managed else None
        self._move_between_updates(has_gradients=has_gradients or self.owed_step is not None)

    @contextlib.contextmanager
    def taking_owed_step(self) -> Iterator[None]:
        """Set aside what the script has prepared for its next step, and apply that afterwards."""
        boundary, clears, self._postponed_clears = self.forced_boundary, self._postponed_clears, []
        self.force_boundary(None)
        try:
            with self.syncing(True):
                yield
        finally:
            self._postponed_clears = clears
            self.force_boundary(boundary)
        self.apply_postponed_clears()
