"""Launches the script's collectives at the same point of the launch order on all their members.

NCCL can hang if one rank launches the script's collective and then an all-gather of ours, and another does the reverse.
So a call is first queued and counted. The next round carries the count, and all members launch the collective at the
end of the round that brings the last of them:

    round   rank 0                        rank 1                           both launch
    1       asks for gather 1             has called all-reduce 1          gather 1
    2       has called all-reduce 1       waits for it                     all-reduce 1

If all members of a subgroup wait for a call, they launch it with no round, once they have each other's notes.
"""

from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple

from truezero.distributed.coordinator import CallId
from truezero.distributed.rendezvous import Arrival, Rendezvous


class Series(NamedTuple):
    """Calls that their members match by order: the collectives of one group, or the messages of one rank to another."""

    # The same on all members.
    key: int
    # None for all ranks.
    members: tuple[int, ...] | None
    group: Any = None
    # gloo runs each group on threads of its own, so the order of launches across groups does not matter to it.
    on_host: bool = False
    is_message: bool = False
    # False if gloo may finish this call on one member before another has made it, as it may a broadcast.
    needs_all: bool = True
    # If set, it replaces the engine's rank timeout.
    timeout: timedelta | None = None


class ScriptCall:
    """One collective or message of the script's, from the call to its launch."""

    def __init__(self, series: Series, identity: CallId, launch: Callable[[], Any]) -> None:
        self.series, self.id, self._launch = series, identity, launch
        # What the launch has returned or raised.
        self.launched: Future[Any] = Future()
        activity = "waiting in a send or a recv" if series.is_message else "calling a collective"
        self.arrival = Arrival(f"{activity} of the script's own", members=series.members, call=identity)

    def launch(self) -> None:
        """Launch the call. This may happen in the middle of a round, so an error is kept for whoever waits."""
        try:
            self.launched.set_result(self._launch())
        except Exception as error:
            self.launched.set_exception(error)


class LaunchQueue:
    """This rank's calls that are yet to be launched."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous, self._coordinator = rendezvous, rendezvous.coordinator
        self.pending: list[ScriptCall] = []
        # The call whose note this rank has sent because it waits for it. Any other sends its note at the launch.
        self._awaited: ScriptCall | None = None

    def add(self, series: Series, launch: Callable[[], Any]) -> ScriptCall:
        self.pending.append(ScriptCall(series, self._coordinator.count_call(series.key), launch))
        return self.pending[-1]

    def withdraw(self, call: ScriptCall) -> None:
        """Take back the latest call of a series, which has raised before its launch."""
        self.pending.remove(call)
        self._coordinator.take_back(call.id)

    def launch(self, call: ScriptCall) -> None:
        for each in self._up_to(call):
            self.pending.remove(each)
            if each.series.members and not each.series.on_host and each is not self._awaited:
                self._rendezvous.send_note(each.arrival)
            each.launch()

    def wait_for_launch(self, call: ScriptCall, vote: bool = False) -> bool:
        """Serve until `call` is launched. True if all ranks were blocked in it, and voted yes."""
        if call.series.members is None:
            arrival = call.arrival._replace(value=vote)
            posted = self._rendezvous.block_until(lambda _: call.launched.done(), arrival).values
            return vote and bool(posted) and all(each == arrival for each in posted)
        self._rendezvous.stop_working()
        try:
            while earlier := self._up_to(call):
                self._awaited = earlier[0]
                self._rendezvous.exchange_notes(self._awaited.arrival)
                self.launch(self._awaited)
        finally:
            self._awaited = None
        return False

    def launch_announced(self) -> None:
        """Launch the calls whose last member a round has announced, in one order on all ranks."""
        for call in sorted(self.pending, key=lambda call: call.id[::-1]):
            if not self._coordinator.yet_to_call(call.id, call.series.members or range(self._rendezvous.size)):
                self.launch(call)

    def _up_to(self, call: ScriptCall) -> list[ScriptCall]:
        """The pending calls of its series that are not later than `call`."""
        return [each for each in self.pending if each.id.series == call.id.series and each.id <= call.id]
