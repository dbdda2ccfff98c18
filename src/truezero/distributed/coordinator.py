"""Makes all ranks launch the same collectives in the same order, whichever path their own code took.

Ranks talk on the host, in rounds. In a round each rank posts its requests and its phase, and gets the union of all
requests back. Here rank 1 skips block 2, and still takes part in its all-gather:

    round   rank 0 posts            rank 1 posts            both launch
    1       WORKING, gather 1       WORKING, gather 1       gather 1
    2       WORKING, gather 2       AFTER_FORWARD           gather 2
    3       AFTER_FORWARD           AFTER_FORWARD           nothing, and both return to the script

The coordinator only agrees. Its methods yield each finished round as data, and the `Executor` carries it out.
"""

import enum
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol


class Phase(enum.IntEnum):
    """Where a rank stands, in the order of a training step.

    A waiting rank goes on when no rank is in an earlier phase. If rank 0 has finished backward while rank 1 has only
    finished forward, rank 1 goes on and rank 0 waits, because rank 1's backward will need rank 0's shards.
    """

    WORKING = 0
    # The script has used a sharded parameter outside a forward or backward pass.
    AFTER_USE = 1
    AFTER_FORWARD = 2
    AFTER_BACKWARD = 3
    # Before something that all ranks usually do at the same place, though one may do it alone.
    WAITING_FOR_PEERS = 4
    # Before a collective of the script's over some of the ranks.
    IN_SUBGROUP = 5
    # Before something that all ranks must do at the same place, such as a step, a save or the script's barrier.
    IN_ALL_GATHER_OBJECT = 6


class RequestKind(enum.IntEnum):
    """What a rank can ask for, in the order in which a round carries it out."""

    COMMIT_WRITES = 0
    ALL_GATHER_QUANTIZED = 1
    ALL_GATHER = 2
    REDUCE = 3
    READ = 4


class Request(NamedTuple):
    kind: RequestKind
    # The number of a `FlatParam`.
    target: int
    # What the ranks that asked have said about it.
    details: list[Any]


class Round(NamedTuple):
    """The same on every rank."""

    requests: list[Request]
    earliest_phase: Phase
    # By rank: the values passed to `wait`.
    values: list[Any]


class ControlChannel(Protocol):
    def start(self, value: Any) -> Callable[[], list[Any]]:
        """Post `value`. The returned function blocks until it can give every rank's."""


class Coordinator:
    """One rank's side of the protocol. Carry out each yielded round before taking the next."""

    def __init__(self, channel: ControlChannel) -> None:
        self._channel = channel
        self._queued: dict[tuple[int, int], Any] = {}
        self._posted: Callable[[], list[Any]] | None = None
        # The answer to the posted round, if `offer` has been called for it.
        self.offered: Future[list[Any]] | None = None
        # How many rounds this rank has received.
        self.rounds = 0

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

    def receive(self) -> Iterator[Round]:
        """Finish the round that this rank has posted, if there is one."""
        if self._posted:
            yield self._receive()

    def post(self) -> Iterator[Round]:
        """Post the queued requests and do not wait for the answer, so that computation hides the round trip."""
        yield from self.receive()
        if self._queued:
            self._post(Phase.WORKING, None)

    def flush(self) -> Iterator[Round]:
        """Post the queued requests and wait for the answer."""
        yield from self.post()
        yield from self.receive()

    def wait(self, phase: Phase, value: Any = None) -> Iterator[Round]:
        """Take part in the other ranks' rounds until none of them is in an earlier phase."""
        yield from self.receive()
        while True:
            self._post(phase, value)
            yield (finished := self._receive())
            if finished.earliest_phase == phase:
                return

    def offer(self, in_background: Callable[[Callable[[], list[Any]]], Future[list[Any]]]) -> Future[list[Any]]:
        """Post a round unless one is open, and await it on another thread. `receive` does not block once it is done."""
        if self._posted is None:
            self._post(Phase.IN_SUBGROUP, None)
        if self.offered is None:
            assert self._posted is not None
            self.offered = in_background(self._posted)
            self._posted = self.offered.result
        return self.offered

    def all_gather_in_step(self, value: Any) -> list[Any]:
        """Every rank's `value`, without a round.

        Only where all ranks are known to run the same line: while they carry out a round, or directly after
        `all_gather_object`.
        """
        assert self._posted is None, "a round is under way"
        return self._channel.start(value)()

    def _post(self, phase: Phase, value: Any) -> None:
        requests, self._queued = tuple(self._queued.items()), {}
        self._posted = self._channel.start((int(phase), requests, value))

    def _receive(self) -> Round:
        assert self._posted is not None
        receive, self._posted, self.offered = self._posted, None, None
        self.rounds += 1
        phases, requests_by_rank, values = zip(*receive(), strict=True)
        union: dict[tuple[int, int], list[Any]] = {}
        # Most ranks post the same, and each distinct post is read once.
        for key, detail in itertools.chain.from_iterable(dict.fromkeys(requests_by_rank)):
            union.setdefault(key, []).append(detail)
        requests = [Request(RequestKind(kind), target, details) for (kind, target), details in union.items()]
        return Round(sorted(requests, key=lambda request: request.kind), Phase(min(phases)), list(values))
