"""Runs torch's profiler over some steps. A process can have only one, and a second start crashes it."""

import atexit
import functools
import weakref
from typing import Any

import torch

from truezero import log, torch_private

_CLASH = "Another profiler is at work in the same steps, so truezero records nothing. Choose other steps for one."
# Every profiler that has been set up in this process, ours too, and the recording that is running.
_prepared: weakref.WeakSet[Any] = weakref.WeakSet()
_running: set["Recording"] = set()


class Recording:
    """Steps are counted from 1 in this process, so that a resumed run has them too."""

    def __init__(self, steps: range, **options: Any) -> None:
        self.steps, self._options, self.done = steps, options, 0
        self._profiler: Any = None
        self._has_tried = False
        _watch_profilers()

    def start_if_due(self) -> bool:
        """Whether the step that is beginning is one of `steps`."""
        if self.done + 1 == self.steps[0] and not self._has_tried:
            self._has_tried = True
            # One that is warming up does not count as profiling yet.
            if torch_private.profiling() or any(each.kineto_results is None for each in _prepared):
                log.warn_once(_CLASH)
            else:
                self._profiler = torch.profiler.profile(**self._options)
                self._profiler.start()
                _running.add(self)
        return self.done + 1 in self.steps

    def end_step(self) -> bool:
        """Whether that was the last of `steps`."""
        self.done += 1
        return self.done == self.steps[-1]

    def stop(self) -> Any:
        """The profiler with its events, or None if nothing was recorded."""
        profiler, self._profiler = self._profiler, None
        _running.discard(self)
        if profiler is not None:
            profiler.stop()
        return profiler


@functools.cache
def _watch_profilers() -> None:
    def give_way(profiler: Any) -> None:
        _stop_running(_CLASH)
        _prepared.add(profiler)

    torch_private.before_profilers_prepare(give_way)
    # A profiler that is still running when Python ends crashes it.
    atexit.register(_stop_running, "The run has ended before the steps to profile did. Choose earlier steps.")


def _stop_running(reason: str) -> None:
    for recording in tuple(_running):
        recording.stop()
        log.warn_once(reason)
