"""Carries out the requests that the ranks have agreed on, and keeps a waiting rank available to the others."""

import contextlib
import itertools
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from truezero.core.flat_param import FlatParam, FlatState
from truezero.core.grad_shard import PendingReductions
from truezero.core.launch_queue import LaunchQueue
from truezero.core.reads import Read, read_whole
from truezero.core.thread_guard import ThreadGuard
from truezero.core.unsharded import Precision
from truezero.distributed.coordinator import Phase, Request, RequestKind, Round
from truezero.distributed.rendezvous import Arrival, Rendezvous
from truezero.distributed.transfer import Transfer
from truezero.distributed.world import World
from truezero.errors import RankError, TruezeroError, UsageError
from truezero.torch_private import in_backward, profiling, unobserved

ALL_GATHER_KINDS = {Precision.EXACT: RequestKind.ALL_GATHER, Precision.QUANTIZED: RequestKind.ALL_GATHER_QUANTIZED}


class _Scope(NamedTuple):
    phase: Phase
    activity: str


class Service(Protocol):
    def serve(self, details: list[Any]) -> None:
        """Work for the ranks that gave these `details` to `run_on_all_ranks`. All ranks call this in step."""


class Executor:
    """Launches the all-gathers and reductions of forward and backward. All engines share it.

    A rank queues requests with `request`, and sends them with `post` or `flush`. Every rank then runs `_execute` on
    the union of the requests, in one order.

    A *scope* is a stretch of work, such as a forward pass. When the outermost scope ends, the rank goes on executing
    rounds until no other rank needs it, and only then returns to the script.
    """

    def __init__(self, world: World) -> None:
        self.coordinator, self._watchdog = world.coordinator, world.watchdog
        self.home_stream = world.home_stream
        self.guard = ThreadGuard(world.watchdog)
        self.flat_numbers = itertools.count()
        self._flats: weakref.WeakValueDictionary[int, FlatParam] = weakref.WeakValueDictionary()
        self.services: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()
        self._transfers: list[Transfer] = []
        self.pending_reductions = PendingReductions()
        self._waits = Rendezvous(world.coordinator, world.watchdog, self._run)
        self.launch_queue = LaunchQueue(self._waits)
        # What this rank has asked to read, until it is delivered.
        self._reads: dict[tuple[FlatParam, Read], Tensor | None] = {}
        # Whether the gradient that it has read includes other ranks' later micro-batches.
        self._read_too_late = False
        self._scopes: list[_Scope] = []
        # Whether other ranks may need this one in the current scope. If not, it ends without a round.
        self._is_needed = False
        # The wait that an interrupt has skipped.
        self._owed_wait: Phase | None = None
        # True after a request has raised on all ranks. The next wait then releases them together.
        self._refused = False

    def add_flat(self, flat: FlatParam) -> None:
        self._flats[flat.number] = flat
        self.coordinator.forecast.forget()

    # Requests and rounds.

    def request(self, kind: RequestKind, flat: FlatParam, detail: Any = None) -> None:
        self.coordinator.request(kind, flat.number, detail)
        self._is_needed = True

    def has_queued(self, kind: RequestKind) -> bool:
        return self.coordinator.has_queued(kind)

    def post(self) -> None:
        """Send the queued requests. They are executed at this rank's next call."""
        self._run(self.coordinator.post())

    def receive(self) -> Round:
        """Execute the round that this rank has posted, if there is one."""
        return self._run(self.coordinator.receive())

    def flush(self) -> None:
        """Send the queued requests, and execute them now."""
        self.post()
        self.receive()

    def add_service(self, service: Service) -> int:
        """All ranks call this in step. Returns the number for `run_on_all_ranks`. The caller keeps `service` alive."""
        self.services[number := next(self.flat_numbers)] = service
        return number

    def run_on_all_ranks(self, service: int, detail: Hashable) -> None:
        """Inside a scope: have every rank serve `detail` now, wherever it waits."""
        self.coordinator.request(RequestKind.SERVE, service, detail)
        self.mark_needed()
        self.flush()

    def _execute(self, request: Request) -> None:
        if request.kind is RequestKind.SERVE:
            if request.target not in self.services:
                raise _deleted()
            self.services[request.target].serve(request.details)
            return
        flat = self._flat(request.target)
        match request.kind:
            case RequestKind.ALL_GATHER | RequestKind.ALL_GATHER_QUANTIZED:
                self.coordinator.withdraw(request.kind, flat.number)  # Another rank may have asked first.
                precision = Precision.EXACT if request.kind is RequestKind.ALL_GATHER else Precision.QUANTIZED
                if unwanted := flat.start_all_gather(precision):
                    self._transfers.append(unwanted)
            case RequestKind.REDUCE:
                self._reduce(flat, request.details)
            case RequestKind.JOIN_REDUCE:
                self._reduce(flat, [asked._replace(mask=0) for asked in request.details])
            case RequestKind.MARK_PRESENT:
                flat.grad.mark_present(request.details)
            case RequestKind.COMMIT_WRITES:
                flat.writes.commit()
            case RequestKind.READ:
                self._deliver(flat, request.details)

    def finish_later(self, transfer: Transfer) -> None:
        """Take over a transfer that all ranks have launched in step. It ends no later than the current scope."""
        self._transfers.append(transfer)

    def _reduce(self, flat: FlatParam, requests: list[Any]) -> None:
        if not flat.takes_grads:
            raise _deleted()
        with traced("reduce", [flat]):
            nbytes = flat.grad.bytes_in_flight
            self.pending_reductions.make_room(nbytes)
            if nbytes <= self.pending_reductions.room and flat.grad.can_finish_alone:
                flat.grad.start_reduce_for_later(requests)
                self.pending_reductions.add(flat.grad, nbytes)
            else:
                self._transfers.append(flat.grad.start_reduce(requests))

    def _deliver(self, flat: FlatParam, reads: list[Read]) -> None:
        if any(read.what == "grad" for read in reads):
            self._reduce_for_reading(flat)
        self._finish_transfers()
        for read in sorted(set(reads)):
            whole = read_whole(flat.infos[read.position], read)
            if (flat, read) in self._reads:
                self._reads[flat, read] = whole

    def _reduce_for_reading(self, flat: FlatParam) -> None:
        if not flat.takes_grads:
            raise _deleted()
        step_state, is_reader = flat.grad.step_state, any(read.what == "grad" for _, read in self._reads)
        reports = self.coordinator.all_gather_in_step((flat.grad.request(), step_state.last_gradient_at, is_reader))
        if requests := [request for request, _, _ in reports if request.mask]:
            self._reduce(flat, requests)
        if is_reader:
            self._read_too_late = any(step_state.is_overtaken_by(at, peer_is_here=here) for _, at, here in reports)

    def _run(self, rounds: Iterable[Round]) -> Round:
        """Execute the rounds, and return the last one."""
        agreed = Round([], Phase.WORKING, [])
        for agreed in rounds:
            with self.home_stream.entered():
                self._run_round(agreed)
        return agreed

    def _run_round(self, agreed: Round) -> None:
        # All-gathers are launched before the wait for earlier reductions, so that the link never runs dry.
        earlier = self._transfers[:]
        refusals = [self._attempt(request) for request in agreed.requests if request.kind < RequestKind.REDUCE]
        self._advance(earlier)
        del earlier  # Finished transfers may hold buffers.
        refusals += [self._attempt(request) for request in agreed.requests if request.kind >= RequestKind.REDUCE]
        if agreed.earliest_phase != Phase.WORKING:
            self._finish_transfers()
        if agreed.earliest_phase == Phase.BLOCKED:
            self.pending_reductions.finish()
        if agreed.has_announcements:
            self.launch_queue.launch_announced()
        if refusal := next(filter(None, refusals), None):
            self._refused = self._is_needed = True
            self._waits.abandon_waits()
            raise refusal

    def _attempt(self, request: Request) -> TruezeroError | None:
        """Returns an error that all ranks have raised alike, so that the round's other requests still count."""
        try:
            with self._watchdog.fatal_on_error(), unobserved():
                self._execute(request)
        except RankError:
            raise
        except TruezeroError as error:
            return error
        return None

    def _advance(self, transfers: list[Transfer]) -> None:
        """One step in each round, so that all ranks launch a transfer's later collectives at the same point."""
        for transfer in transfers:
            with self._watchdog.fatal_on_error():
                transfer.advance()
        self._transfers = [transfer for transfer in self._transfers if not transfer.done]

    def _finish_transfers(self) -> None:
        while self._transfers:
            self._advance(self._transfers)

    def _flat(self, number: int) -> FlatParam:
        flat = self._flats.get(number)
        if flat is None or flat.state is FlatState.FREED:
            raise _deleted()
        return flat

    # Scopes.

    @property
    def in_scope(self) -> bool:
        return bool(self._scopes) and self.guard.is_mine

    def enter_scope(self, ends_in: Phase, activity: str) -> None:
        self.guard.acquire(activity)
        try:
            if not self._scopes:
                self.catch_up()
                self._is_needed, self._watchdog.activity = False, activity
        except BaseException:
            self.guard.release()
            raise
        self._scopes.append(_Scope(ends_in, activity))

    def mark_needed(self) -> None:
        """Other ranks may need this one in the current scope, even if it requests nothing itself."""
        self._is_needed = True

    def leave_scope(self, error: BaseException | None = None) -> None:
        """A rank that raised still waits for the others, so that the script can catch the error and go on."""
        scope = self._scopes.pop()
        try:
            if self._scopes or not self._is_needed:
                return
            if isinstance(error, RankError) or (error is not None and not isinstance(error, Exception)):
                self._owed_wait = scope.phase
            else:
                self._wait(scope.phase)
        finally:
            self.guard.release()

    @contextlib.contextmanager
    def scope(self, ends_in: Phase, activity: str) -> Iterator[None]:
        self.enter_scope(ends_in, activity)
        try:
            yield
        except BaseException as error:
            self.leave_scope(error)
            raise
        self.leave_scope()

    def catch_up(self) -> None:
        """Make the wait that an interrupt skipped, so that nothing from before it is still in flight."""
        if self._owed_wait and not self._scopes:
            with self.guard.held("finishing an interrupted pass"):
                phase, self._owed_wait = self._owed_wait, None
                self._wait(phase)

    def wait_for_peers(self, activity: str) -> None:
        """Let ranks that have more passes to run finish them first."""
        with self.scope(Phase.WAITING_FOR_PEERS, activity):
            self.mark_needed()

    def _wait(self, phase: Phase) -> None:
        refusal: TruezeroError | None = None
        while True:
            try:
                self._waits.wait(Phase.AFTER_USE if self._refused else phase)
                break
            except RankError:
                raise
            except TruezeroError as error:
                refusal = refusal or error
        self._refused = False
        if refusal:
            raise refusal

    # Waiting for other ranks.

    def rendezvous(
        self,
        activity: str,
        value: Any = None,
        *,
        members: Collection[int] | None = None,
        key: Hashable = None,
        order: tuple[int, ...] | None = None,
    ) -> dict[int, Any]:
        """Serve the others until `members`, by default all ranks, are here. Returns their small values, by rank.

        `activity` completes "rank 3 is ...". With `key`, such as a layer, it names the place: a member at another gets
        an error. The members may then launch a collective. If they are all ranks, they are in step.

        With an `order`, inside a scope, no rank has to come. The call returns those that have, once no other can.
        Of several such places, the lowest order goes on first.
        """
        subgroup = tuple(sorted(members)) if members and len(members) < self._waits.size else None
        arrival = Arrival(activity, key, value, subgroup, order=order or ())
        with self.waiting(activity) as waits:
            if order is None:
                return waits.meet(arrival)
            assert self._scopes and not subgroup
            self.mark_needed()
            return waits.meet_whoever_comes(Phase.IN_BACKWARD if in_backward() else Phase.IN_FORWARD, arrival)

    def all_gather_object(self, activity: str, value: Any = None) -> list[Any]:
        """A `rendezvous` of all ranks, as a list."""
        return list(self.rendezvous(activity, value).values())

    @contextlib.contextmanager
    def waiting(self, activity: str) -> Iterator[Rendezvous]:
        """Around any wait that is not the end of a scope."""
        with self.guard.held(activity):
            self.catch_up()
            self._watchdog.activity = activity
            try:
                yield self._waits
            finally:
                if self._scopes:
                    self._watchdog.activity = self._scopes[0].activity
                elif self._refused:
                    self._wait(Phase.AFTER_USE)

    def synchronize(self, flats: Iterable[FlatParam], activity: str, value: Any = None) -> list[Any]:
        """`all_gather_object`, and then commit all writes to `flats`. Afterwards the masters are the weights."""
        with self.guard.held(activity):
            pending = {flat.number for flat in flats if flat.writes.find()}
            reports = self.all_gather_object(activity, (sorted(pending), value))
            refusal = None
            for flat in map(self._flat, sorted({number for numbers, _ in reports for number in numbers})):
                try:
                    with unobserved():
                        flat.writes.commit()
                except UsageError as error:
                    refusal = refusal or error
        if refusal:
            raise refusal
        return [value for _, value in reports]

    def read(self, flat: FlatParam, read: Read) -> Tensor | None:
        """The whole tensor that one process would have. Call this inside a scope."""
        self._reads[flat, read], self._read_too_late = None, False
        try:
            self.request(RequestKind.READ, flat, read)
            self.flush()
            if self._read_too_late:
                raise UsageError(
                    f"This rank reads the gradient of {flat.infos[read.position].name}, but others have gone on to a "
                    "later micro-batch, and the value would include theirs. Between micro-batches, read the same "
                    "gradients on all ranks. One rank alone may read them after an update's last backward pass."
                )
            return self._reads[flat, read]
        finally:
            del self._reads[flat, read]


def traced(action: str, flats: Iterable[FlatParam]) -> contextlib.AbstractContextManager[object]:
    """A span in a profiler trace, named after the units that it is for."""
    if not profiling():
        return contextlib.nullcontext()
    return torch.profiler.record_function(f"truezero {action}: {', '.join(dict.fromkeys(f.name for f in flats))}")


def _deleted() -> RankError:
    return RankError(
        "Another rank uses a model or an engine that this rank has deleted or never built. "
        "Build, initialize and delete them on all ranks alike."
    )
