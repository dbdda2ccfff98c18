"""Launches the script's collectives at the same point of the launch order on all their members.

NCCL can hang if one rank launches the script's collective and then an all-gather of ours, and another does the reverse.
So a call is first queued and announced. The next round carries the announcement, and all members launch the collective
at the end of the round that brings the last of them:

    round   rank 0                        rank 1                           both launch
    1       asks for gather 1             has called all-reduce 1          gather 1
    2       has called all-reduce 1       waits for it                     all-reduce 1
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple

from truezero.distributed.coordinator import Coordinator, Phase, Round


class Series(NamedTuple):
    """Calls that their members match by order: the collectives of one group, or the messages of one rank to another."""

    # The same on all members.
    key: int
    members: Sequence[int]
    group: Any
    # gloo runs each group on threads of its own, so the order of launches across groups does not matter to it.
    on_host: bool
    is_message: bool
    # If set, it replaces the engine's rank timeout.
    timeout: timedelta | None


class Turn(NamedTuple):
    """Names a wait alike on its members. A rank in `Phase.IN_SUBGROUP` posts it."""

    members: tuple[int, ...]
    # Of the notes that the members send each other.
    tag: int
    # The call, and the key of its series.
    number: int
    key: int
    # False for a poll, after which the script goes on, and for a message, which another call may answer.
    blocks: bool = True


class ScriptCall:
    """One collective or message of the script's, from the call to its launch."""

    def __init__(self, series: Series, number: int, launch: Callable[[], Any]) -> None:
        self.series, self.number, self._launch = series, number, launch
        # What the launch has returned or raised.
        self.launched: Future[Any] = Future()

    def launch(self) -> None:
        """Launch the call. This may happen in the middle of a round, so an error is kept for whoever waits."""
        try:
            self.launched.set_result(self._launch())
        except Exception as error:
            self.launched.set_exception(error)


class LaunchQueue:
    """This rank's calls that are yet to be launched, and how far every rank has come in each series."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self.pending: list[ScriptCall] = []
        # By series: the number of this rank's calls, and the number that each rank has announced.
        self._counts: Counter[int] = Counter()
        self._announced: defaultdict[int, Counter[int]] = defaultdict(Counter)

    def add(self, series: Series, launch: Callable[[], Any]) -> ScriptCall:
        self._counts[series.key] += 1
        self._coordinator.announce(series.key, self._counts[series.key])
        self.pending.append(ScriptCall(series, self._counts[series.key], launch))
        return self.pending[-1]

    def withdraw(self, call: ScriptCall) -> None:
        """Take back the latest call of a series, which has raised before its launch."""
        self.pending.remove(call)
        self._counts[call.series.key] -= 1
        self._coordinator.announce(call.series.key, self._counts[call.series.key])

    def up_to(self, call: ScriptCall) -> list[ScriptCall]:
        """The pending calls of its series that are not later than `call`."""
        return [each for each in self.pending if each.series.key == call.series.key and each.number <= call.number]

    def launch(self, call: ScriptCall) -> None:
        for each in self.up_to(call):
            self.pending.remove(each)
            each.launch()

    def have_called(self, members: Sequence[int], key: int, number: int) -> bool:
        announced = self._announced[key]
        return all(announced[member] >= number for member in members)

    def some_wait_is_over(self, agreed: Round) -> bool:
        """Whether a rank has posted from a wait whose members have all come, and so is about to go on."""
        turns = (turn for phase, turn in zip(agreed.phases, agreed.values, strict=True) if phase == Phase.IN_SUBGROUP)
        return any(self.have_called(turn.members, turn.key, turn.number) for turn in turns)

    def is_deadlocked(self, agreed: Round, rank: int) -> bool:
        """Whether `rank` and another are each blocked in a call that the other has not made."""
        posted = enumerate(zip(agreed.phases, agreed.values, strict=True))
        turns = {at: turn for at, (phase, turn) in posted if phase == Phase.IN_SUBGROUP and turn.blocks}

        def awaits(first: int, second: int) -> bool:
            turn = turns[first]
            return second in turn.members and not self.have_called([second], turn.key, turn.number)

        return rank in turns and any(awaits(rank, other) and awaits(other, rank) for other in turns)

    def end_round(self, agreed: Round) -> None:
        """Launch the calls whose last member this round has announced, in one order on all ranks."""
        if not any(agreed.announcements):
            return
        for rank, announcements in enumerate(agreed.announcements):
            for key, count in announcements:
                self._announced[key][rank] = count
        for call in sorted(self.pending, key=lambda call: (call.number, call.series.key)):
            if self.have_called(call.series.members, call.series.key, call.number):
                self.launch(call)

    def reset(self) -> None:
        """Forget the counts of all series. All ranks call this together."""
        self._counts.clear()
        self._announced.clear()
