"""Keeps a rank serving the others while its script waits for them: in a collective, for a message, or at its end.

    the call                        is launched                         and a rank that waits for it
    blocking, or on a device,       by the round that announces its     posts rounds until then
      over all ranks                last member (see `launch_queue`)
    on a device, over some ranks    by that round, or once its members  offers rounds until then
                                    have told each other directly
    any other, on gloo              at once                             offers rounds until it has ended

A subgroup must not wait for the ranks outside it, which every round needs. So its members *offer* a round: they post an
empty one and await it on another thread, beside what they are waiting for.
"""

import concurrent.futures
import contextlib
import time
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future
from datetime import timedelta
from typing import Any, TypeVar

import torch

from truezero import torch_private
from truezero.distributed.background import in_background
from truezero.distributed.coordinator import Phase, Round
from truezero.distributed.world import World
from truezero.errors import RankError
from truezero.execution.executor import Executor
from truezero.execution.launch_queue import ScriptCall, Series, Turn
from truezero.execution.thread_guard import current_thread
from truezero.params.registry import Registry

_DOING = "calling a collective of the script's own"
_DOING_MESSAGE = "waiting in a send or a recv of the script's own"
# Members usually arrive within this time, and then need no round.
_GRACE_SECONDS = 0.02
# Each series of calls has a higher tag for its members' notes.
_MEETING_TAG = 1

T = TypeVar("T")
# One for each member: the rounds that it had received when it arrived, and then its values.
Notes = Future[list[list[int]]]


class ScriptWaits:
    """`intercept.collectives` calls this. It must be active on all ranks or on none, so they switch it off together."""

    def __init__(self, world: World, executor: Executor, registry: Registry) -> None:
        self._world, self._executor, self._registry = world, executor, registry
        self._watchdog, self._queue = world.watchdog, executor.launch_queue
        # The patches that lead here, while it is active.
        self.patches: contextlib.ExitStack | None = None
        # torch's futures that the script has taken, each with its call.
        self.futures: list[tuple[Any, ScriptCall]] = []
        # For each subgroup or series that rounds do not count: its calls so far.
        self._calls: Counter[int] = Counter()
        # By members and tag: the keys that the last wait has left in the store.
        self._keys: dict[Hashable, list[str]] = {}
        # The exchange of notes for each call that this rank is waiting for.
        self._notes: dict[ScriptCall, Notes] = {}
        # How many rounds this rank had received at the script's last poll.
        self._polled_at = -1

    @property
    def applies(self) -> bool:
        """Another thread's collectives have no fixed order with the rounds, so they are left alone."""
        guard = self._executor.guard
        is_ours = not guard.in_forked_child and (guard.is_mine or current_thread() == guard.training_thread)
        return self.patches is not None and is_ours and not self._watchdog.has_failed

    # Collectives and messages.

    def run(self, series: Series, launch: Callable[[], Any]) -> Any:
        """Make a call that returns only when all members have made it. Returns what `launch` does."""
        call = self.start(series, launch, is_blocking=True)
        try:
            self.until_launched(call, may_deactivate=True)
        finally:
            if not call.launched.done():
                self._queue.withdraw(call)
        return call.launched.result()

    def run_on_host(self, series: Series, launch: Callable[[], T], wait: Callable[[T], Any]) -> T:
        """`run` for a gloo subgroup, which needs no agreement. `wait` runs on another thread."""
        call = self.start(series, launch)
        ended = in_background(lambda: wait(call.launched.result()))
        self.serve_until(ended, call)
        ended.result()
        return call.launched.result()

    def start(self, series: Series, launch: Callable[[], Any], *, is_blocking: bool = False) -> ScriptCall:
        """Make a call and return at once. On a device it stays queued until all members have made it."""

        def tell_and_launch() -> Any:
            if len(series.members) < self._world.size and call not in self._notes:
                self._send_notes(series.members, _turn(call).tag)
            return launch()

        if self.is_announced(series):
            call = self._queue.add(series, tell_and_launch)
            if series.on_host and not is_blocking:
                self._queue.launch(call)
        else:
            (call := ScriptCall(series, self._count(series.key), launch)).launch()
        return call

    def _count(self, key: int) -> int:
        """Number a call that the launch queue does not hold. The other ranks learn of it all the same."""
        self._calls[key] += 1
        self._executor.coordinator.announce(key, self._calls[key])
        return self._calls[key]

    def launch_now(self, series: Series, launch: Callable[[], Any]) -> Any:
        """Launch a call that cannot be queued. It is still announced to its other members."""
        self._queue.launch(call := self.start(series, launch))
        return call.launched.result()

    def is_announced(self, series: Series) -> bool:
        """Whether members wait for each other before a launch. On gloo they do so to report a rank that never comes."""
        return not series.on_host or (len(series.members) == self._world.size and not series.is_message)

    def until_launched(self, call: ScriptCall, timeout: timedelta | None = None, may_deactivate: bool = False) -> None:
        if call.launched.done():
            return
        series = call.series
        with self._watchdog.waiting_up_to(timeout or series.timeout):
            if not self.applies:
                self._watchdog.wait_for_any([call.launched])
            elif len(series.members) < self._world.size:
                for each in self._queue.up_to(call):
                    self._launch_with_members(each)
            elif self._executor.wait_for_launch(
                _doing(series), call, vote=may_deactivate and self._registry.is_empty and self._queue.pending == [call]
            ):
                self.deactivate()

    def launch_pending(self, group: Any = None) -> None:
        """Serve until the queued calls are launched, before the script synchronizes the device or closes `group`."""
        for call in [call for call in self._queue.pending if self.applies and group in (None, call.series.group)]:
            self.until_launched(call)

    def serve_until(self, ended: Future[Any], call: ScriptCall) -> None:
        """Serve the others until `ended`, a wait for a call that gloo has launched, is done."""
        series, watchdog = call.series, self._watchdog
        if concurrent.futures.wait([ended], _GRACE_SECONDS).done or not self._may_be_needed(series):
            return
        with self._executor.guard.held(_doing(series)), watchdog.waiting_up_to(series.timeout):
            self._begin_offering(_doing(series))
            idle_since = time.perf_counter()
            while not ended.done():
                either = [ended, self._offer(_turn(call))]
                if series.is_message and not concurrent.futures.wait(either, 1, FIRST_COMPLETED).done:
                    idle_since = time.perf_counter()  # No rank needs this one, so only the group's timeout applies.
                    continue
                watchdog.wait_for_any(either, idle_since)
                if not ended.done() and self._receive().earliest_phase < Phase.IN_SUBGROUP:
                    idle_since = time.perf_counter()

    def poll(self, call: ScriptCall) -> None:
        """Serve a round if one is ready. A script that trains between its polls serves anyway, and is left alone."""
        coordinator = self._executor.coordinator
        if self._may_be_needed(call.series) and self._polled_at == coordinator.rounds:
            with self._executor.guard.held(_doing(call.series)):
                self._begin_offering(_doing(call.series))
                if self._offer(_turn(call)._replace(blocks=False)).done():
                    self._executor.receive()
        self._polled_at = coordinator.rounds

    def _may_be_needed(self, series: Series) -> bool:
        return self.applies and (self.is_announced(series) or not self._registry.is_empty)

    # Other waits.

    def before_new_group(self, timeout: timedelta | None) -> None:
        if self._world.size > 1 and self.applies:
            with self._watchdog.waiting_up_to(timeout):
                if all(self._executor.all_gather_object(_DOING, self._registry.is_empty and not self._queue.pending)):
                    self.deactivate()

    def meet(self, ranks: Sequence[int], doing: str, value: int = 0) -> list[int]:
        """Return each member's 64-bit `value` when all of `ranks` are here. They may then launch one collective."""
        if len(ranks) == self._world.size:
            return self._executor.all_gather_object(doing, value)
        members = tuple(sorted(ranks))
        with self._executor.guard.held(doing):
            self._begin_offering(doing)
            turn = Turn(members, _MEETING_TAG, self._count(key := hash(members)), key)
            notes = self._send_notes(members, _MEETING_TAG, zlib.crc32(doing.encode()), value)
            deeds, values = self._wait_for_members(notes, turn)
        if len(set(deeds)) > 1:
            raise _different_calls(doing, ranks)
        return values

    def before_leaving(self) -> None:
        """Serve the others until all are exiting. A `RankError` is left to the rank that still needed this one."""
        if self.applies:
            with contextlib.suppress(RankError), self._watchdog.without_reports():
                self._executor.all_gather_object("ending its process or its process group")

    def deactivate(self) -> None:
        patches, self.patches = self.patches, None
        self._queue.reset()
        if patches:
            patches.close()

    # Waiting without the ranks outside a subgroup.

    def _begin_offering(self, doing: str) -> None:
        executor = self._executor
        executor.catch_up()
        if executor.in_scope and not executor.coordinator.offered:
            executor.end_sequence()
        self._watchdog.doing = doing

    def _offer(self, turn: Turn) -> Future[Any]:
        return self._executor.coordinator.offer(self._watchdog.listen, turn, self._watchdog.result_of)

    def _receive(self) -> Round:
        """Execute an offered round, and raise if it shows that this rank's wait cannot end."""
        agreed = self._executor.receive()
        if self._queue.is_deadlocked(agreed, self._world.rank):
            raise _different_calls(self._watchdog.doing, agreed.values[self._world.rank].members)
        return agreed

    def _launch_with_members(self, call: ScriptCall) -> None:
        """Each member sends one note for each call: when it begins to wait, or else when a round launches the call."""
        with self._executor.guard.held(_doing(call.series)):
            self._begin_offering(_doing(call.series))
            if call.launched.done():
                return
            self._notes[call] = self._send_notes(call.series.members, _turn(call).tag)
            try:
                self._wait_for_members(self._notes[call], _turn(call))
                self._queue.launch(call)
            finally:
                del self._notes[call]

    def _send_notes(self, members: Sequence[int], tag: int, *values: int) -> Notes:
        with torch_private.unobserved():
            rows = torch.tensor([[self._executor.coordinator.rounds, *values]] * len(members), device="cpu")
            wait = self._world.control.exchange(rows, members, tag)
        return self._watchdog.listen(lambda: (wait(), rows.T.tolist())[1])

    def _wait_for_members(self, notes: Notes, turn: Turn) -> list[list[int]]:
        """Returns the members' values, once all have executed the same rounds."""
        executor, since = self._executor, time.perf_counter()
        old_keys = self._keys.pop(turn[:2], [])
        concurrent.futures.wait([notes], _GRACE_SECONDS)
        while not notes.done():
            self._watchdog.wait_for_any([notes, self._offer(turn)], since)
            if notes.done() or not self._round_goes_first(turn, proposal=True):
                break
            self._receive()
        rounds, *values = self._watchdog.result_of(notes)
        if executor.coordinator.rounds < max(rounds):
            executor.receive()
        if executor.coordinator.has_posted and self._round_goes_first(turn, proposal=False):
            executor.receive()
        for key in old_keys:
            self._watchdog.ask_store(lambda store, key=key: store.delete_key(key))  # type: ignore[misc]
        return values

    def _round_goes_first(self, turn: Turn, proposal: bool) -> bool:
        """Whether the open round is executed before the collective. The first member to ask decides for all.

        A round may finish just as the last member arrives, and NCCL needs one order of launches on all of them.
        """
        key = f"truezero/order/{hash(turn)}/{self._executor.coordinator.rounds}"
        self._keys.setdefault(turn[:2], []).append(key)
        return self._watchdog.ask_store(lambda store: store.compare_set(key, "", str(proposal))) == b"True"


def _different_calls(doing: str, ranks: Sequence[int]) -> RankError:
    return RankError(
        f"This rank is {doing}, but another of the ranks {list(ranks)} is at a different collective. "
        "They must all make the same calls in the same order. Do not put them under `if rank == 0`."
    )


def _doing(series: Series) -> str:
    return _DOING_MESSAGE if series.is_message else _DOING


def _turn(call: ScriptCall) -> Turn:
    key = call.series.key
    return Turn(
        tuple(call.series.members),
        _MEETING_TAG + 1 + key % (1 << 30),
        call.number,
        key,
        blocks=not call.series.is_message,
    )
