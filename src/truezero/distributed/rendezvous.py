"""The one way in which a rank waits for others. It serves their requests meanwhile, and sees when nobody can go on.

A waiting rank posts its `Arrival` in every round, so each round shows all ranks who waits for whom.

    a wait for            ends when                                              and meanwhile the rank
    whoever comes         no rank is in an earlier phase, and no wait is over    posts rounds
    all ranks             a round shows that all have come                       posts rounds
    a subgroup            its members have sent each other a note                offers rounds
    a launched call       gloo has finished it                                   offers rounds

A round needs all ranks, and a subgroup must not wait for the ranks outside it. So its members *offer* a round: they
post one and await it on another thread, beside what they are waiting for. An offer may outlive its wait. That is why
calls are counted: a round that shows all members at or past a call shows that its wait *is over*.
"""

import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from truezero.distributed.coordinator import CallId, Coordinator, Phase, Round
from truezero.distributed.watchdog import Watchdog, describe_ranks, name_ranks
from truezero.errors import RankError

# Members usually come within this time, and then need no round. No result depends on it.
_GRACE_SECONDS = 0.02


class Arrival(NamedTuple):
    """Where a rank waits, and for whom."""

    # Completes "rank 3 is ...". With `key`, such as a layer, it names the place.
    activity: str
    key: Hashable = None
    value: Any = None
    # None for all ranks.
    members: tuple[int, ...] | None = None
    # None if ranks are not matched by the count of their calls.
    call: CallId | None = None
    # Among waits that go on with whoever comes, the one with the lowest order ends first.
    order: tuple[int, ...] = ()
    # False if the wait may end without some member, as a poll does.
    needs_all: bool = True
    sends_notes: bool = False

    def __str__(self) -> str:
        place = self.activity if self.key is None else f"{self.activity} at {self.key}"
        return f"{place}, which needs {name_ranks(list(self.members))}" if self.members else place


class Rendezvous:
    """One rank's side of all waits. The `Executor` calls it, and gives it `execute`, which carries out rounds.

    It keeps no state of a wait between calls. Features use `Executor.rendezvous`.
    """

    def __init__(
        self, coordinator: Coordinator, watchdog: Watchdog, execute: Callable[[Iterable[Round]], Round]
    ) -> None:
        self.coordinator, self._watchdog, self._execute = coordinator, watchdog, execute
        self.rank, self.size = watchdog.rank, watchdog.size
        # How often all ranks have given up their waits. Notes from before that are never read.
        self._epoch = 0
        # By series: the keys that its last wait has left in the store.
        self._store_keys: dict[int, list[str]] = {}

    # Waits that post rounds.

    def wait(self, phase: Phase, arrival: Arrival | None = None) -> Round:
        """Serve until no other rank is in an earlier phase, or is about to leave a wait."""
        self._execute(self.coordinator.end_sequence())
        while True:
            agreed = self._execute(self.coordinator.exchange(phase, arrival))
            if agreed.earliest_phase == phase and all(self.missing(agreed).values()):
                return agreed

    def meet_whoever_comes(self, phase: Phase, arrival: Arrival) -> dict[int, Any]:
        """The values of the ranks that are at this place, once no other can come before this one goes on."""
        while True:
            agreed = self.wait(phase, arrival)
            here = {rank: agreed.values[rank] for rank, theirs in enumerate(agreed.phases) if theirs == phase}
            if arrival.order == min(each.order for each in here.values()):
                return {rank: each.value for rank, each in here.items() if each[:2] == arrival[:2]}

    def meet(self, arrival: Arrival) -> dict[int, Any]:
        """Every member's value. All have then executed the same rounds, and may launch a collective."""
        if arrival.members is None:
            arrivals = dict(enumerate(self.block_until(_have_all_come, arrival).values))
        else:
            call = self.coordinator.count_call(hash(arrival.members))
            try:
                notes = self.exchange_notes(arrival._replace(call=call))
            except BaseException:
                self.coordinator.take_back(call)
                raise
            arrivals = dict(zip(arrival.members, notes, strict=True))
        if any(each[:2] != arrival[:2] for each in arrivals.values()):
            raise _out_of_step(arrivals)
        return {rank: each.value for rank, each in arrivals.items()}

    def block_until(self, is_done: Callable[[Round], bool], arrival: Arrival) -> Round:
        """Serve until `is_done` holds of the last round. The wait is for all ranks."""
        self._execute(self.coordinator.end_sequence())
        agreed = Round([], Phase.WORKING, [])
        while not is_done(agreed):
            self._raise_if_stuck(agreed)
            agreed = self._execute(self.coordinator.exchange(Phase.BLOCKED, arrival))
        return agreed

    # Waits that offer rounds.

    def exchange_notes(self, arrival: Arrival) -> list[Arrival]:
        """Every member's arrival at a counted call, once all have executed the same rounds."""
        assert arrival.call
        series, number = arrival.call
        coordinator, arrival = self.coordinator, arrival._replace(sends_notes=True)
        self.stop_working()
        notes, old_keys = self.send_note(arrival), self._store_keys.pop(series, [])
        passed = CallId(~series, number)

        def round_goes_first(proposal: bool) -> bool:
            """A round may end just as the last member comes. NCCL needs one order, so the first to ask decides."""
            key = f"truezero/order/{series}/{number}/{coordinator.rounds}"
            self._store_keys.setdefault(series, []).append(key)
            return self._watchdog.ask_store(lambda store: store.compare_set(key, "", str(proposal))) == b"True"

        # A member that had no round open has gone on without asking, and says so in the next.
        self.serve_until([notes], arrival, may_execute=lambda: round_goes_first(not coordinator.offer_shows(passed)))
        rounds, arrivals = zip(*self._watchdog.result_of(notes), strict=True)
        if coordinator.rounds < max(rounds) or (coordinator.has_posted and round_goes_first(False)):
            self._execute(coordinator.receive())
        coordinator.announce(passed)
        if old_keys:
            self._watchdog.ask_store(lambda store: [store.delete_key(key) for key in old_keys])
        return list(arrivals)

    def send_note(self, arrival: Arrival) -> Future[list[tuple[int, Arrival]]]:
        """Tell the other members that this rank has come, and after how many rounds. Each sends one note for a call."""
        assert arrival.members and arrival.call
        tag = 1 + hash((arrival.call.series, self._epoch)) % (1 << 30)
        note = self.coordinator.rounds, Arrival(*arrival[:3])
        return self._watchdog.listen(self.coordinator.channel.start_among(arrival.members, tag, note))

    def serve_until(
        self,
        endings: list[Future[Any]],
        arrival: Arrival,
        *,
        may_execute: Callable[[], bool] = lambda: True,
        is_patient: bool = False,
    ) -> None:
        """Offer rounds until one of `endings` is done. A patient wait has no timeout while no rank needs this one."""
        watchdog, since = self._watchdog, time.perf_counter()
        if watchdog.is_any_done(endings, _GRACE_SECONDS):
            return
        self.stop_working()
        while not watchdog.is_any_done(endings):
            either = [*endings, self._offer(arrival)]
            while is_patient and not watchdog.is_any_done(either, 1):
                since = time.perf_counter()
            watchdog.wait_for_any(either, since)
            if watchdog.is_any_done(endings) or not may_execute():
                return
            agreed = self._execute(self.coordinator.receive())
            self._raise_if_stuck(agreed)
            if agreed.earliest_phase < Phase.OFFERING and self._awaited(arrival, agreed):
                since = time.perf_counter()

    def poll(self, arrival: Arrival) -> None:
        """Offer a round, and execute it if it is ready."""
        self.stop_working()
        if self._offer(arrival._replace(needs_all=False)).done():
            self._execute(self.coordinator.receive())

    def stop_working(self) -> None:
        """Execute all that the others may be counting on. An open offer stays open, since they need not answer it."""
        if not self.coordinator.offered:
            self._execute(self.coordinator.end_sequence())

    def _offer(self, arrival: Arrival) -> Future[Any]:
        return self.coordinator.offer(arrival, self._watchdog.listen, self._watchdog.result_of)

    # Who waits for whom.

    def missing(self, agreed: Round) -> dict[int, Sequence[int]]:
        """For each rank that waits for certain others: the ranks that had not come when they posted this round."""
        by_wait: dict[Hashable, Sequence[int]] = {}
        missing = {}
        for rank, phase in enumerate(agreed.phases) if max(agreed.phases) >= Phase.OFFERING else ():
            if phase >= Phase.OFFERING:
                arrival = agreed.values[rank]
                if (wait := (arrival.call, arrival.members)) not in by_wait:
                    by_wait[wait] = self._awaited(arrival, agreed)
                missing[rank] = by_wait[wait]
        return missing

    def _awaited(self, arrival: Arrival, agreed: Round) -> list[int]:
        members = arrival.members or range(self.size)
        if arrival.call:
            return self.coordinator.yet_to_call(arrival.call, members)
        return [rank for rank in members if agreed.phases[rank] != Phase.BLOCKED or agreed.values[rank].call]

    def _raise_if_stuck(self, agreed: Round) -> None:
        """Raise only once no rank works, so that all get the error in one round, and none is left behind."""
        if agreed.earliest_phase < Phase.OFFERING or not all((missing := self.missing(agreed)).values()):
            return
        arrivals = dict(enumerate(agreed.values))
        stuck = {rank for rank, each in arrivals.items() if each.needs_all}
        while free := {rank for rank in stuck if stuck.isdisjoint(missing[rank])}:
            stuck -= free
        if self.rank not in stuck:
            return
        offers = [each for rank, each in arrivals.items() if agreed.phases[rank] == Phase.OFFERING]
        if len(stuck) < self.size or not all(each.sends_notes for each in offers):
            raise _out_of_step(arrivals, "The ranks wait for each other, each at a different collective")
        # A thread that still waits for a note can crash the process as it exits. So once all have left their waits,
        # the missing members answer.
        self.coordinator.all_gather_in_step(None)
        for call, each in sorted({each.call: each for each in offers}.items()):
            if self.rank in each.members and call != arrivals[self.rank].call:
                self._watchdog.result_of(self.send_note(each))
        self.abandon_waits()
        raise _out_of_step(arrivals)

    def abandon_waits(self) -> None:
        """All ranks call this after the same round, which raises on all of them."""
        self._epoch += 1


def _have_all_come(agreed: Round) -> bool:
    return agreed.earliest_phase == Phase.BLOCKED and not any(each.call for each in agreed.values)


def _out_of_step(arrivals: dict[int, Arrival], summary: str = "The ranks are doing different things") -> RankError:
    return RankError(
        f"{summary}:{describe_ranks(map(str, arrivals.values()), arrivals)}\n"
        "All ranks that a call needs must make it, in the same order. Do not put these calls under `if rank == 0`, "
        "and give every rank the same number of optimizer steps."
    )
