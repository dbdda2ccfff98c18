"""Keeps a rank serving the others while its script waits for them: in a collective of its own, or at its end.

For a collective over all ranks, that is one `all_gather_object` before the launch. A subgroup must not wait for the
ranks outside it, which every round needs. So its members tell each other directly that they have arrived. Meanwhile
each posts an empty round, so that another rank can still get an all-gather served.
"""

import concurrent.futures
import contextlib
import zlib
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch

from truezero import torch_private
from truezero.distributed.background import in_background
from truezero.distributed.world import World
from truezero.errors import RankError
from truezero.execution.executor import Executor
from truezero.execution.thread_guard import current_thread
from truezero.params.registry import Registry

_DOING = "calling a collective of the script's own"
# Members usually arrive within this time, and then need no round.
_GRACE_SECONDS = 0.02


class ScriptWaits:
    """`intercept.collectives` calls this. It must be active on all ranks or on none, so they switch it off together."""

    def __init__(self, world: World, executor: Executor, registry: Registry) -> None:
        self._world, self._executor, self._registry = world, executor, registry
        # The patches that lead here, while it is active.
        self.patches: contextlib.ExitStack | None = None
        # For each subgroup: its calls so far, and the keys that the last one has left in the store.
        self._calls: Counter[tuple[int, ...]] = Counter()
        self._keys: dict[tuple[int, ...], list[str]] = {}

    @property
    def _applies(self) -> bool:
        """Another thread's collectives have no fixed order with the rounds, so they are left alone."""
        guard = self._executor.guard
        is_ours = not guard.in_forked_child and (guard.is_mine or current_thread() == guard.training_thread)
        return self.patches is not None and is_ours and not self._world.watchdog.has_failed

    def before_collective(self, ranks: Sequence[int], timeout: timedelta | None = None) -> None:
        """Return when all of `ranks` are about to launch it. `timeout` replaces the engine's."""
        if len(ranks) == 1 or not self._applies:
            return
        with self._world.watchdog.waiting_up_to(timeout):
            if all(self.meet(ranks, _DOING, self._registry.is_empty)) and len(ranks) == self._world.size:
                self.deactivate()

    def meet(self, ranks: Sequence[int], doing: str, value: int = 0) -> list[int]:
        """Return each member's 64-bit `value` when all of `ranks` are here. They may then launch one collective."""
        if len(ranks) == self._world.size:
            return self._executor.all_gather_object(doing, value)
        with self._executor.guard.held(doing):
            deeds, values = self._wait_for_members(tuple(sorted(ranks)), doing, value)
        if len(set(deeds)) > 1:
            raise RankError(
                f"This rank is {doing}, but another of the ranks {list(ranks)} is at a different collective. "
                "They must all make the same calls in the same order. Do not put them under `if rank == 0`."
            )
        return values

    def before_leaving(self) -> None:
        """Serve the others until all are exiting. A `RankError` is left to the rank that still needed this one."""
        if self._applies:
            with contextlib.suppress(RankError), self._world.watchdog.without_reports():
                self._executor.all_gather_object("ending its process or its process group")

    def deactivate(self) -> None:
        patches, self.patches = self.patches, None
        if patches:
            patches.close()

    def _wait_for_members(self, members: tuple[int, ...], doing: str, value: int) -> list[list[int]]:
        """Returns the members' checksums of `doing`, and their values."""
        executor = self._executor
        executor.catch_up()
        if executor.in_scope and not executor.coordinator.offered:
            executor.end_sequence()
        self._world.watchdog.doing, self._calls[members] = doing, self._calls[members] + 1
        old_keys = self._keys.pop(members, [])
        with torch_private.unobserved():
            own = [executor.coordinator.rounds, zlib.crc32(doing.encode()), value]
            rows = torch.tensor([own] * len(members), device="cpu")
            arrived = in_background(self._world.control.exchange(rows, members))
        concurrent.futures.wait([arrived], _GRACE_SECONDS)
        while not arrived.done():
            offered = executor.coordinator.offer(in_background, (members, self._calls[members]))
            either: list[concurrent.futures.Future[Any]] = [arrived, offered]
            concurrent.futures.wait(either, return_when=concurrent.futures.FIRST_COMPLETED)
            if arrived.done() or not self._round_goes_first(members, proposal=True):
                break
            executor.receive()
        arrived.result()
        with torch_private.unobserved():
            rounds, *notes = rows.T.tolist()
        if executor.coordinator.rounds < max(rounds):
            executor.receive()
        if executor.coordinator.has_posted and self._round_goes_first(members, proposal=False):
            executor.receive()
        for key in old_keys:
            self._world.watchdog.ask_store(lambda store, key=key: store.delete_key(key))  # type: ignore[misc]
        return notes

    def _round_goes_first(self, members: tuple[int, ...], proposal: bool) -> bool:
        """Whether the open round is executed before the collective. The first member to ask decides for all.

        A round may finish just as the last member arrives, and NCCL needs one order of launches on all of them.
        """
        key = f"truezero/order/{hash(members)}/{self._calls[members]}/{self._executor.coordinator.rounds}"
        self._keys.setdefault(members, []).append(key)
        return self._world.watchdog.ask_store(lambda store: store.compare_set(key, "", str(proposal))) == b"True"
