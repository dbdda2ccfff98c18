"""Lets the ranks' loaders compare their data, also when a prefetching thread draws the batches."""

import json
import time
from typing import Any

from truezero import torch_private
from truezero.core.runtime import runtime
from truezero.core.thread_guard import current_thread
from truezero.errors import RankError

_ACTIVITY = "comparing the loaders' data"
_LONGEST_PAUSE_SECONDS = 0.02


class Exchange:
    """An all-gather of small JSON values, for one loader.

    Another thread's calls have no fixed order with the engine's messages, so they go through torch's store.
    """

    def __init__(self) -> None:
        self._name, self._calls = "", 0

    def __call__(self, value: Any) -> list[Any]:
        guard = runtime.executor.guard
        if guard.in_forked_child or current_thread() == guard.training_thread:
            return runtime.all_gather_object(_ACTIVITY, value)
        return self._through_the_store(value) if runtime.world.size > 1 else [value]

    def _through_the_store(self, value: Any) -> list[Any]:
        store, world = torch_private.default_store(), runtime.world
        self._name = self._name or f"truezero/loader/{store.add(f'truezero/loaders/{world.rank}', 1)}"
        self._calls += 1
        keys = [f"{self._name}/{self._calls}/{rank}" for rank in range(world.size)]
        store.set(keys[world.rank], json.dumps(value))
        since = time.monotonic()
        while not store.check(keys):  # A blocking wait would hold the store's connection against other threads.
            waited = time.monotonic() - since
            if waited > world.watchdog.timeout.total_seconds():
                raise RankError(
                    f"Waiting for the other ranks timed out while {_ACTIVITY}. Draw its batches on all ranks."
                )
            time.sleep(min(waited, _LONGEST_PAUSE_SECONDS))
        store.delete_key(f"{self._name}/{self._calls - 1}/{world.rank}")  # All ranks have read it by now.
        return [json.loads(found) for found in store.multi_get(keys)]
