"""Finds the batches that a script has drawn but not yet trained on, which a resumed run must get again.

A loop alternates between drawing and training. The draws between two backward passes are a cycle. A loop that draws
ahead shows it by a first cycle that is longer than the later ones: with one batch ahead they have 2, 1, 1, ... draws.
"""

import copy
import math
from collections import deque
from typing import Any, NamedTuple

from truezero.core.step_state import StepState

# A loader's state before one draw.
Place = dict[str, Any]
_MOST_PLACES = 1 << 14


class _Cycle(NamedTuple):
    draws: int
    # The backward passes that followed them.
    passes: int


class DrawHistory:
    """Records the loader's draws and the backward passes between them, so that a save finds `first_untrained`.

    The loader calls `note_draw` for each draw, also for one that finds the epoch over.
    """

    def __init__(self, step_state: StepState) -> None:
        self._step_state = step_state
        self.restart(None)

    def restart(self, saved_lead: int | None) -> None:
        """Begin anew after a load. `saved_lead` is the `lead` of the run that saved."""
        self._saved_lead = saved_lead
        self._first: _Cycle | None = None
        self._lead = 0
        # The shortest later cycle.
        self._usual: _Cycle | None = None
        self._places: deque[Place] = deque(maxlen=_MOST_PLACES)
        # The current cycle's draws, whether the last found the epoch over, and the counters at that draw.
        self._draws, self._has_ended = 0, False
        self._passes_at_draw, self._steps_at_draw = self._step_state.passes, self._step_state.micro_steps

    def copy(self) -> "DrawHistory":
        other = copy.copy(self)
        other._places = self._places.copy()
        return other

    @property
    def lead(self) -> int | None:
        """How many batches the script draws before it first trains. None if it has not trained."""
        return self._lead or (self._draws if self._passes else 0) or self._saved_lead

    @property
    def has_trained(self) -> bool:
        return self._first is not None or self._passes > 0

    @property
    def _passes(self) -> int:
        return self._step_state.passes - self._passes_at_draw if self._draws else 0

    def note_draw(self, place: Place, *, has_ended: bool = False) -> None:
        if self._passes:
            self._close_cycle()
        if self._has_ended and self._first is None and self._draws > 2 and self._places[0]["position"] == 0:
            self.forget_draws()  # The script has only looked through a whole epoch.
        elif self._has_ended:  # The script went straight on to the next epoch, so the end took no batch's turn.
            self._places.pop()
            self._draws -= 1
        self._places.append(place)
        self._draws, self._has_ended = self._draws + 1, has_ended
        self._passes_at_draw, self._steps_at_draw = self._step_state.passes, self._step_state.micro_steps

    def forget_draws(self) -> None:
        """Call this when the script moves the loader, since it will not train on what it drew before."""
        if self._passes:
            self._close_cycle()
        self._places.clear()
        self._draws, self._has_ended = 0, False

    def _close_cycle(self) -> None:
        if self._first is None:
            # The end of an epoch may have cut the cycle short.
            self._lead = max(self._draws, self._saved_lead or 0) if self._has_ended else self._draws
            self._first = _Cycle(self._trained_of_first_cycle(), self._passes)
        elif not self._has_ended and (self._usual is None or self._draws <= self._usual.draws):
            self._usual = _Cycle(self._draws, self._passes)
        self._draws, self._has_ended = 0, False

    def _trained_of_first_cycle(self) -> int:
        """Estimate how many of the first cycle's batches were trained on: one for each micro-step."""
        return min(self._draws, max(1, self._step_state.micro_steps - self._steps_at_draw))

    def first_untrained(self) -> Place | None:
        """Where the oldest batch that still awaits training was drawn. None if there is no such batch."""
        count = min(self._untrained(), len(self._places))
        return self._places[-count] if count > 0 else None

    def _untrained(self) -> int:
        draws, passes = self._draws, self._passes
        if self._first is None:
            if passes:
                return draws - self._trained_of_first_cycle()
            return draws if draws <= (self._saved_lead or 1) else 0  # More than that were drawn to be skipped.
        usual = self._usual or self._first
        if passes and not self._has_ended and (self._usual is None or draws < usual.draws):
            usual = _Cycle(draws, usual.passes)
        ahead, due = max(0, self._lead - usual.draws), min(draws, usual.draws)
        trained = math.ceil(passes * usual.draws / usual.passes)
        # After the end of an epoch, a loop goes on training without drawing.
        return ahead + due - (trained if self._has_ended else min(trained, due))
