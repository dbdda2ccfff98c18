"""Makes all ranks launch the same collectives in the same order, whichever path their own code took.

Ranks talk on the host, in rounds. In a round each rank posts its requests and its phase, and gets the union of all
requests back. Here rank 1 skips block 2, and still takes part in its all-gather:

    round   rank 0 posts            rank 1 posts            both launch
    1       WORKING, gather 1       WORKING, gather 1       gather 1
    2       WORKING, gather 2       AFTER_FORWARD           gather 2
    3       AFTER_FORWARD           AFTER_FORWARD           nothing, and both return to the script

Ranks that repeat the last step agree on a whole pass in its first round: each adds a digest of its `Forecast`. If all
are equal, the later rounds send no message. A rank that then wants anything else first launches the rest of the
forecast, for the others' sake, so the order of launches is still the same on all ranks. Here rank 1 skips block 2 of 3:

    round   rank 0 posts            rank 1 posts            both launch
    1       gather 1, digest        gather 1, digest        gather 1
    2       nothing is sent         nothing is sent         gather 2, which rank 1 discards
    3       nothing is sent         nothing is sent         gather 3
    4       AFTER_FORWARD           has joined 2 rounds     nothing

The coordinator only agrees. Its methods yield each finished round as data, and the `Executor` carries it out.
`Rendezvous` decides when a waiting rank goes on.
"""

import enum
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from truezero.distributed.forecast import Forecast, Post


class Phase(enum.IntEnum):
    """Where a rank stands, in the order of a training step.

    A waiting rank goes on when no rank is in an earlier phase. If rank 0 has finished backward while rank 1 has only
    finished forward, rank 1 goes on and rank 0 waits, because rank 1's backward will need rank 0's shards.
    """

    WORKING = 0
    # The script has used a sharded parameter outside a forward or backward pass.
    AFTER_USE = 1
    # Inside a pass, before work that is cheaper if all ranks do it at once.
    IN_FORWARD = 2
    AFTER_FORWARD = 3
    IN_BACKWARD = 4
    AFTER_BACKWARD = 5
    # Before something that all ranks usually do at the same place, though one may do it alone.
    WAITING_FOR_PEERS = 6
    # In a wait that may end with no round: for some of the ranks, or for a collective that gloo has launched.
    OFFERING = 7
    # Before something that all ranks must do, such as a step, a save or a collective of the script's.
    BLOCKED = 8


class RequestKind(enum.IntEnum):
    """What a rank can ask for, in the order in which a round carries it out."""

    COMMIT_WRITES = 0
    ALL_GATHER_QUANTIZED = 1
    ALL_GATHER = 2
    REDUCE = 3
    READ = 4
    # Never posted. A rank that has left a forecast joins its remaining reductions with zeros.
    JOIN_REDUCE = 5
    # Some rank has gradients for these parameters: in a reduction that this one joined, or summed locally.
    MARK_PRESENT = 6
    # All ranks run a `Service` of a higher layer.
    SERVE = 7


# The other kinds exchange messages of their own, and are too rare to predict.
_PREDICTABLE = {RequestKind.ALL_GATHER_QUANTIZED, RequestKind.ALL_GATHER, RequestKind.REDUCE}


class Request(NamedTuple):
    kind: RequestKind
    # The number of a `FlatParam` or a `Service`.
    target: int
    # What the ranks that asked have said about it.
    details: list[Any]


class CallId(NamedTuple):
    """Names a call alike on all ranks that make it. They match the calls of one series by their order."""

    series: int
    number: int


class Round(NamedTuple):
    """The same collectives on every rank. One that has left a forecast sees JOIN_REDUCE where others see REDUCE."""

    requests: list[Request]
    earliest_phase: Phase
    # By rank: the values passed to `exchange` or `offer`.
    values: list[Any]
    # By rank.
    phases: Sequence[int] = ()
    has_announcements: bool = False


class ControlChannel(Protocol):
    def start(self, value: Any) -> Callable[[], list[Any]]:
        """Post `value`. The returned function blocks until it can give every rank's."""

    def start_among(self, members: Sequence[int], tag: int, value: Any) -> Callable[[], list[Any]]:
        """`start` among some ranks. It is ordered only with those of the same positive `tag`."""


class Coordinator:
    """One rank's side of the protocol. Carry out each yielded round before taking the next."""

    def __init__(self, channel: ControlChannel) -> None:
        self.channel = channel
        self._queued: dict[tuple[int, int], Any] = {}
        # By series: how many calls this rank has made, has yet to announce, and has heard of from each rank.
        self._calls: Counter[int] = Counter()
        self._announcements: dict[int, int] = {}
        self._announced: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._posted: Callable[[], list[Any]] | None = None
        # The answer to the posted round, if `offer` has been called for it.
        self.offered: Future[list[Any]] | None = None
        # How many rounds this rank has received.
        self.rounds = 0
        self.forecast = Forecast()
        # The rounds of the forecast that this rank has launched only for the others.
        self._joined: list[Post] = []

    @property
    def has_posted(self) -> bool:
        return self._posted is not None

    def request(self, kind: RequestKind, target: int, detail: Any = None) -> None:
        """Queue a request for the next round that this rank posts."""
        self._queued[int(kind), target] = detail

    def withdraw(self, kind: RequestKind, target: int) -> None:
        self._queued.pop((int(kind), target), None)

    def has_queued(self, kind: RequestKind) -> bool:
        return any(queued == kind for queued, _ in self._queued)

    def count_call(self, series: int) -> CallId:
        """Number this rank's next call of a series. Its next message tells the others."""
        self._calls[series] += 1
        self.announce(call := CallId(series, self._calls[series]))
        return call

    def take_back(self, call: CallId) -> None:
        """Undo the latest `count_call` of a series."""
        self._calls[call.series] = self._announcements[call.series] = call.number - 1

    def announce(self, call: CallId) -> None:
        self._announcements[call.series] = call.number

    def yet_to_call(self, call: CallId, members: Iterable[int]) -> list[int]:
        """The members that have not announced `call` in the rounds so far."""
        announced = self._announced[call.series]
        return [member for member in members if announced[member] < call.number]

    def forget_calls(self) -> None:
        """All ranks call this together."""
        self._calls.clear()
        self._announced.clear()

    def receive(self) -> Iterator[Round]:
        """Finish the round that this rank has posted, if there is one."""
        if self._posted:
            yield self._receive()

    def post(self) -> Iterator[Round]:
        """Post the queued requests and do not wait for the answer, so that computation hides the round trip."""
        yield from self.receive()
        if not self._queued:
            return
        requests, pending = tuple(self._queued.items()), self.forecast.pending
        if pending and pending[0] == requests and not self._joined:
            self.forecast.note(pending.popleft())
            self._queued, self._posted = {}, lambda: [(Phase.WORKING, requests, None, ())]
            return
        yield from self._leave_forecast()
        if self._queued:
            is_predictable = all(kind in _PREDICTABLE for kind, _ in self._queued)
            self.forecast.note(tuple(self._queued.items()) if is_predictable else None)
            self._post(Phase.WORKING, self.forecast.propose() if is_predictable else None)

    def exchange(self, phase: Phase, value: Any) -> Iterator[Round]:
        """Take part in one round as a waiting rank, after `end_sequence`."""
        self._post(phase, value)
        yield self._receive()

    def end_sequence(self) -> Iterator[Round]:
        """Before any wait: finish the open round, and all that the others may be counting on."""
        yield from self.receive()
        yield from self._leave_forecast()
        self.forecast.note(None)

    def _leave_forecast(self) -> Iterator[Round]:
        """Launch the rest of the forecast, and then tell the others how many of its rounds this rank did not want."""
        pending = self.forecast.pending
        while pending:
            self._joined.append(pending.popleft())
            self.rounds += 1
            yield Round(_requests([self._joined[-1]], reduce_as=RequestKind.JOIN_REDUCE), Phase.WORKING, [])
        if self._joined:
            self.forecast.note_miss()
            self._post(Phase.WORKING, len(self._joined))
            yield self._receive()

    def offer(
        self,
        value: Any,
        in_background: Callable[[Callable[[], list[Any]]], Future[list[Any]]],
        result_of: Callable[[Future[list[Any]]], list[Any]],
    ) -> Future[list[Any]]:
        """Post a round unless one is open, and await it on another thread. `receive` does not block once it is done."""
        if self._posted is None:
            self._post(Phase.OFFERING, value)
        if self.offered is None:
            assert self._posted is not None
            self.offered = in_background(self._posted)
            self._posted = functools.partial(result_of, self.offered)
        return self.offered

    def offer_shows(self, call: CallId) -> bool:
        """Whether some rank announces `call` in the offered round, which has ended and is not yet received."""
        assert self.offered
        return any(call in announcements for *_, announcements in self.offered.result())

    def all_gather_in_step(self, value: Any) -> list[Any]:
        """Every rank's `value`, without a round.

        Only where all ranks are known to run the same line: while they carry out a round, or directly after a
        rendezvous of all ranks.
        """
        assert self._posted is None, "a round is under way"
        return self.channel.start(value)()

    def _post(self, phase: Phase, value: Any) -> None:
        requests, self._queued = tuple(self._queued.items()), {}
        announcements, self._announcements = tuple(self._announcements.items()), {}
        self._posted = self.channel.start((int(phase), requests, value, announcements))

    def _receive(self) -> Round:
        assert self._posted is not None
        receive, self._posted, self.offered = self._posted, None, None
        self.rounds += 1
        phases, requests_by_rank, values, announcements = zip(*receive(), strict=True)
        # Beside its requests, a working rank posts the digest of a forecast, the rounds that it has joined, or None.
        notes = {value if phase == Phase.WORKING else None for phase, value in zip(phases, values, strict=True)}
        if len(values) > 1 and len(notes) == 1 and isinstance(next(iter(notes)), bytes):
            self.forecast.accept()
        requests = _requests(requests_by_rank)
        if self._joined:
            requests = self._confirm(unwanted=min(note if isinstance(note, int) else 0 for note in notes)) + requests
        if has_announcements := any(announcements):
            for rank, counts in enumerate(announcements):
                for series, number in counts:
                    self._announced[series][rank] = number
        return Round(requests, Phase(min(phases)), list(values), phases, has_announcements)

    def _confirm(self, unwanted: int) -> list[Request]:
        """The joined reductions that some rank has asked for. No rank wanted the forecast's last `unwanted` rounds."""
        wanted, self._joined = self._joined[: len(self._joined) - unwanted], []
        requests = (request for post in wanted for request in _requests([post], reduce_as=RequestKind.MARK_PRESENT))
        return [request for request in requests if request.kind is RequestKind.MARK_PRESENT]


def _requests(posts: Iterable[Post], reduce_as: RequestKind = RequestKind.REDUCE) -> list[Request]:
    """The union of `posts`, in the order in which it is carried out."""
    union: dict[tuple[int, int], list[Any]] = {}
    # Most ranks post the same, and each distinct post is read once.
    for key, detail in itertools.chain.from_iterable(dict.fromkeys(posts)):
        union.setdefault(key, []).append(detail)
    return [
        Request(reduce_as if kind == RequestKind.REDUCE else RequestKind(kind), target, details)
        for (kind, target), details in sorted(union.items(), key=lambda item: item[0][0])
    ]
