"""Gives each iterator of a loader its own place, so that `next(iter(loader))` inside a loop leaves that loop alone."""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakSet

from truezero.core.step_state import StepState

# Puts the loader back where it was.
GoBack = Callable[[], None]


@dataclass(eq=False)
class Iteration:
    """One iterator of the loader."""

    is_open: bool = True
    was_trained_on: bool = False
    # Set while another pass has the loader.
    go_back: GoBack | None = None
    # The pass that this one last took the loader from.
    interrupted: "Iteration | None" = None


class Passes:
    """The loader has one place, that of the running pass. Passes that it has interrupted keep theirs here."""

    def __init__(self, step_state: StepState, bookmark: Callable[[], GoBack]) -> None:
        self._step_state, self._bookmark = step_state, bookmark
        self._running = Iteration(is_open=False)
        self._waiting: WeakSet[Iteration] = WeakSet()
        self._backward_passes = step_state.passes

    def begin(self, *, is_under_way: bool) -> Iteration:
        """A new pass. It interrupts the running one, if that `is_under_way`."""
        self._hand_over(Iteration(), keeps_place=is_under_way)
        return self._running

    def resume(self, wanted: Iteration) -> None:
        """Make `wanted` the running pass. Call this before each draw."""
        if wanted is not self._running:
            self._hand_over(wanted, keeps_place=wanted.go_back is not None)

    def close(self, ended: Iteration) -> None:
        if ended is self._running:
            self.return_to_training(even_before_it_began=True)
        ended.is_open, ended.go_back, ended.interrupted = False, None, None

    def return_to_training(self, *, even_before_it_began: bool = False) -> None:
        """If the running pass only looks at the data, give the loader back to the pass that it interrupted."""
        self._note_training()
        outer = self._running.interrupted
        only_looks = not self._running.was_trained_on
        if outer and outer.go_back and only_looks and (outer.was_trained_on or even_before_it_began):
            self.resume(outer)

    def forget(self) -> None:
        """After a load, all iterators go on from the loaded place."""
        for each in self._waiting:
            each.go_back = None

    def _note_training(self) -> None:
        self._running.was_trained_on |= self._step_state.passes > self._backward_passes
        self._backward_passes = self._step_state.passes

    def _hand_over(self, new: Iteration, *, keeps_place: bool) -> None:
        self._note_training()
        old, self._running = self._running, new
        go_back, new.go_back, new.interrupted = new.go_back, None, old
        if old.is_open and keeps_place:
            old.go_back = self._bookmark()
            self._waiting.add(old)
        # An iterator that only looks at the data must not undo the epochs that were trained meanwhile.
        if go_back and (old.is_open or new.was_trained_on or not old.was_trained_on):
            go_back()
