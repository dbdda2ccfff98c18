"""Ranks agree on the host before any data moves.

They proceed in rounds. In a round each rank posts its requests and its stance, and every rank then serves the union of
the requests in one order, so all launch the same collectives whichever path their own code took. A working rank posts
a round and concludes it later, which hides its latency. A rank that is about to return to the script pauses, and one
that needs all others at the same place meets them; both serve rounds for as long as others work.
"""

import contextlib
import enum
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from truezero.errors import RankError, TruezeroError
from truezero.torch_private import unobserved
from truezero.transport.channel import Channel
from truezero.transport.group import Transfer
from truezero.transport.watch import Watch, describe_ranks


class Stance(enum.IntEnum):
    """When no rank works, those paused at the earliest stance go on: the others will be needed again."""

    WORKING = 0
    AFTER_USE = 1
    AFTER_FORWARD = 2
    AFTER_BACKWARD = 3
    # Before something that all ranks usually do at the same place, though one may do it alone.
    AWAITING = 4
    MEETING = 5


class Verb(enum.IntEnum):
    """What can be asked for, in the order in which a round serves it."""

    SETTLE = 0
    GATHER = 1
    GATHER_EXACT = 2
    REDUCE = 3
    READ_GRADIENT = 4


# Called on every rank with the target and the details given by the ranks that asked.
Server = Callable[[Any, list[Any]], None]
_servers: dict[int, Server] = {}


def serves(verb: Verb) -> Callable[[Server], Server]:
    return lambda server: _servers.setdefault(verb, server)


class _Scope(NamedTuple):
    stance: Stance
    doing: str


class Agreement:
    def __init__(self, channel: Channel, watch: Watch) -> None:
        self._channel, self._watch = channel, watch
        self._targets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._queued: dict[tuple[int, int], Any] = {}
        self._posted: Callable[[], list[Any]] | None = None
        self._followed: list[Transfer] = []
        self._scopes: list[_Scope] = []
        self._engaged = False
        self._interrupted: Stance | None = None
        # A round has raised on all ranks, wherever each was. They then return to the script together.
        self._refused = False
        # Those that every rank is known to have posted.
        self.rounds = 0

    def enroll(self, target: Any) -> int:
        """A number by which ranks name `target`. All ranks enroll their targets in the same order."""
        number = next(self._numbers)
        self._targets[number] = target
        return number

    def ask(self, verb: Verb, target: int, detail: Any = None) -> None:
        """Queue a request for the next round that this rank posts."""
        self._queued[int(verb), target] = detail
        self._engaged = True

    def withdraw(self, verb: Verb, target: int) -> None:
        self._queued.pop((int(verb), target), None)

    def has_queued(self, verb: Verb) -> bool:
        return any(queued == verb for queued, _ in self._queued)

    def post(self) -> None:
        """Conclude the round under way, and start another if there are requests."""
        self.conclude()
        if self._queued:
            self._post(Stance.WORKING)

    def conclude(self) -> None:
        if self._posted:
            self._serve_round()

    def insist(self) -> None:
        """Have the queued requests served now."""
        self.post()
        self.conclude()

    def follow(self, transfer: Transfer) -> None:
        """Advance `transfer` by a phase in each later round, and finish it before any rank returns to the script."""
        self._followed.append(transfer)

    def finish_transfers(self) -> None:
        """Only while all ranks are in step, since a later phase may launch a collective."""
        while self._followed:
            self._advance_transfers()

    def share(self, value: Any) -> list[Any]:
        """Every rank's `value`. Only while all ranks are in step: inside a server, or directly after a meeting."""
        return self._channel.start(value)()

    def meet(self, doing: str, value: Any = None) -> list[Any]:
        """Serve the others until all are here, and return every rank's `value`."""
        self.catch_up()
        with self._doing(doing):
            try:
                self.conclude()
                while True:
                    self._post(Stance.MEETING, (doing, value))
                    stances, notes = self._serve_round()
                    if min(stances) == Stance.MEETING:
                        break
            finally:
                if self._refused and not self._scopes:
                    self._pause(Stance.AFTER_USE)
        if any(other != doing for other, _ in notes):
            raise RankError(
                f"The ranks are doing different things:{describe_ranks([other for other, _ in notes])}\n"
                "All ranks must make these calls, in the same order. Do not put them under `if rank == 0`, "
                "and give every rank the same number of optimizer steps."
            )
        return [value for _, value in notes]

    @property
    def in_scope(self) -> bool:
        return bool(self._scopes)

    def enter(self, stance: Stance, doing: str) -> None:
        """Start a stretch of work, such as a forward pass. Only the outermost one ends in a pause."""
        if not self._scopes:
            self.catch_up()
            self._engaged, self._watch.doing = False, doing
        self._scopes.append(_Scope(stance, doing))

    def engage(self) -> None:
        """Others may need this rank in the current scope, even if it asks for nothing itself."""
        self._engaged = True

    def leave(self, error: BaseException | None = None) -> None:
        """End a scope. A rank that raised still serves the others, so that the script can catch the error."""
        scope = self._scopes.pop()
        hopeless = isinstance(error, RankError) or (error is not None and not isinstance(error, Exception))
        if not self._scopes and self._engaged:
            if hopeless:
                self._interrupted = scope.stance
            else:
                self._pause(scope.stance)

    def catch_up(self) -> None:
        """Make the pause that an interrupt skipped, so that nothing from before it is still on its way."""
        if self._interrupted and not self._scopes:
            stance, self._interrupted = self._interrupted, None
            self._pause(stance)

    def await_others(self, doing: str) -> None:
        """Serve the others until each awaits or meets. Ranks that have more passes to run thus run them first."""
        with self.scope(Stance.AWAITING, doing):
            self.engage()

    @contextlib.contextmanager
    def scope(self, stance: Stance, doing: str) -> Iterator[None]:
        self.enter(stance, doing)
        try:
            yield
        except BaseException as error:
            self.leave(error)
            raise
        self.leave()

    def _pause(self, stance: Stance) -> None:
        refusal: TruezeroError | None = None
        while True:
            try:
                self.conclude()
                stance = Stance.AFTER_USE if self._refused else stance
                self._post(stance)
                if min(self._serve_round()[0]) == stance:
                    break
            except RankError:
                raise
            except TruezeroError as error:
                refusal = refusal or error
        self._refused = False
        if refusal:
            raise refusal

    @contextlib.contextmanager
    def _doing(self, doing: str) -> Iterator[None]:
        self._watch.doing = doing
        try:
            yield
        finally:
            if self._scopes:
                self._watch.doing = self._scopes[0].doing

    def _post(self, stance: Stance, note: Any = None) -> None:
        requests, self._queued = tuple(self._queued.items()), {}
        self._posted = self._channel.start((int(stance), requests, note))

    def _serve_round(self) -> tuple[list[int], list[Any]]:
        assert self._posted is not None
        receive, self._posted = self._posted, None
        stances, requests, notes = map(list, zip(*receive(), strict=True))
        self.rounds += 1
        union: dict[tuple[int, int], list[Any]] = {}
        for key, detail in itertools.chain.from_iterable(dict.fromkeys(requests)):
            union.setdefault(key, []).append(detail)
        refusal: TruezeroError | None = None
        self._advance_transfers()
        for (verb, number), details in sorted(union.items(), key=lambda request: request[0][0]):
            try:
                with self._watch.all_or_none(), unobserved():
                    _servers[verb](self.target(number), details)
            except RankError:
                raise
            except TruezeroError as error:  # Raised on all ranks alike; the round's other requests still count.
                refusal = refusal or error
        if Stance.WORKING not in stances:
            self.finish_transfers()
        if refusal:
            self._refused = self._engaged = True
            raise refusal
        return stances, notes

    def _advance_transfers(self) -> None:
        for transfer in self._followed:
            with self._watch.all_or_none():
                transfer.advance()
        self._followed = [transfer for transfer in self._followed if not transfer.done]

    def target(self, number: int) -> Any:
        target = self._targets.get(number)
        if target is None:
            raise RankError(
                "Another rank uses a model or an engine that this rank has deleted or never built. "
                "Build, initialize and delete them on all ranks alike."
            )
        return target
