"""Keeps a rank serving the others while its script waits for them: in a collective, for a message, or at its end.

the call                                is launched                        and a rank waits for
on a device, or blocking on all ranks   by `LaunchQueue`, when all         the launch
                                        members have made it
any other, on gloo                      at once                            its end, on another thread
"""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

from truezero.core.executor import Executor
from truezero.core.launch_queue import ScriptCall, Series
from truezero.core.registry import Registry
from truezero.core.thread_guard import current_thread
from truezero.distributed.rendezvous import Arrival
from truezero.distributed.transfer import in_background
from truezero.distributed.world import World
from truezero.errors import RankError

T = TypeVar("T")


class ScriptWaits:
    """`semantics.collectives` calls this. It must be active on all ranks or on none, so they switch it off together."""

    def __init__(self, world: World, executor: Executor, registry: Registry) -> None:
        self._world, self._executor, self._registry = world, executor, registry
        self._watchdog, self._queue = world.watchdog, executor.launch_queue
        # The patches that lead here, while it is active.
        self.patches: contextlib.ExitStack | None = None
        # torch's futures that the script has taken, each with its call.
        self.futures: list[tuple[Any, ScriptCall]] = []
        # After a recv from any rank, the counts of calls no longer say which messages have been answered.
        self.has_received_from_any = False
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
        call = self._queue.add(series, launch)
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
        self.serve_until([ended], call)
        ended.result()
        return call.launched.result()

    def start(self, series: Series, launch: Callable[[], Any]) -> ScriptCall:
        """Make a call and return at once. On a device it stays queued until all members have made it."""
        call = self._queue.add(series, launch)
        if series.on_host:
            self._queue.launch(call)
        return call

    def launch_now(self, series: Series, launch: Callable[[], Any]) -> Any:
        """Launch a call that cannot be queued. It is still announced to its other members."""
        self._queue.launch(call := self._queue.add(series, launch))
        return call.launched.result()

    def is_queued(self, series: Series) -> bool:
        """Whether members wait for each other before a launch. On gloo they do so to report a rank that never comes."""
        return not series.on_host or (series.members is None and not series.is_message)

    def until_launched(self, call: ScriptCall, timeout: timedelta | None = None, may_deactivate: bool = False) -> None:
        if call.launched.done():
            return
        with self._watchdog.waiting_up_to(timeout or call.series.timeout):
            if not self.applies:
                self._watchdog.wait_for_any([call.launched])
                return
            is_last_use = may_deactivate and self._registry.is_empty and self._queue.pending == [call]
            with self._executor.waiting(call.arrival.activity):
                is_last_use = self._queue.wait_for_launch(call, vote=is_last_use)
        if is_last_use:
            self.deactivate()

    def launch_pending(self, group: Any = None) -> None:
        """Serve until the queued calls are launched, before the script synchronizes the device or closes `group`."""
        for call in [call for call in self._queue.pending if self.applies and group in (None, call.series.group)]:
            self.until_launched(call)

    def serve_until(self, endings: list[Future[Any]], call: ScriptCall, may_end_early: bool = False) -> None:
        """Serve the others until one of `endings` is done. They wait for a call that gloo has launched."""
        series = call.series
        if self._may_be_needed(series):
            is_counted = not (series.is_message and self.has_received_from_any)
            arrival = _arrival(call, is_counted)._replace(needs_all=series.needs_all and not may_end_early)
            with self._executor.waiting(arrival.activity) as waits, self._watchdog.waiting_up_to(series.timeout):
                waits.serve_until(endings, arrival, is_patient=series.is_message)

    def poll(self, call: ScriptCall) -> None:
        """Serve a round if one is ready. A script that trains between its polls serves anyway, and is left alone."""
        coordinator, series = self._executor.coordinator, call.series
        if self._may_be_needed(series) and self._polled_at == coordinator.rounds:
            with self._executor.waiting(call.arrival.activity) as waits:
                # gloo never says that a message is complete, so the script may poll long after its answer.
                waits.poll(_arrival(call, is_counted=not (series.is_message and series.on_host)))
        self._polled_at = coordinator.rounds

    def _may_be_needed(self, series: Series) -> bool:
        return self.applies and (self.is_queued(series) or not self._registry.is_empty)

    # Other waits.

    def before_new_group(self, timeout: timedelta | None) -> None:
        if self._world.size > 1 and self.applies:
            with self._watchdog.waiting_up_to(timeout):
                is_last_use = self._registry.is_empty and not self._queue.pending
                if all(self._executor.all_gather_object("opening a process group of the script's own", is_last_use)):
                    self.deactivate()

    def before_leaving(self) -> None:
        """Serve the others until all are exiting. A `RankError` is left to the rank that still needed this one."""
        if self.applies:
            with contextlib.suppress(RankError), self._watchdog.without_reports():
                self._executor.all_gather_object("ending its process or its process group")

    def deactivate(self) -> None:
        patches, self.patches = self.patches, None
        self._executor.coordinator.forget_calls()
        self.has_received_from_any = False
        if patches:
            patches.close()


def _arrival(call: ScriptCall, is_counted: bool) -> Arrival:
    """The others never take an uncounted wait to be over."""
    return call.arrival if is_counted else call.arrival._replace(call=None)
