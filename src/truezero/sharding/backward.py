"""Knows when a backward pass runs and how its loss was scaled, whether or not an engine started it.

There is one tracker for the process, since one graph may run through several engines.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from truezero import torch_private
from truezero.transport.agreement import Stance
from truezero.transport.world import get_world


@dataclass
class LossScaling:
    # What the loss has been multiplied by: through `engine.backward`, and through `engine.scale`.
    by_backward: float | None = None
    by_scale: float | None = None
    # False if the script has itself divided the loss by the accumulation count.
    wants_average: bool = True

    @property
    def applied(self) -> float:
        return (self.by_backward or 1.0) * (self.by_scale or 1.0)


class _Tracker:
    def __init__(self) -> None:
        self.scaling = LossScaling()
        self._running = False
        self._at_end: dict[Callable[[], None], None] = {}
        # Autograd drops its callback uncalled when the pass ends in an exception.
        self._callback: weakref.ref[Callable[[], None]] | None = None

    def join(self, at_end: Callable[[], None] | None = None) -> bool:
        """Whether a backward pass is running. If so, `at_end` is called once when it ends."""
        inside = torch_private.in_backward()
        if self._callback and (not inside or self._callback() is None):
            self._end_after_failure()
        if inside and not self._running:
            self._begin(LossScaling())

            def callback() -> None:
                self._end(None)

            self._callback = weakref.ref(callback)
            torch_private.call_after_backward(callback)
        if inside and at_end:
            self._at_end[at_end] = None
        return inside

    @contextlib.contextmanager
    def run(self, scaling: LossScaling, at_end: Callable[[], None]) -> Iterator[None]:
        """Around a backward pass that an engine starts."""
        self.join()
        if self._running:  # Called from a hook of another pass, which ends the scope.
            outer, self.scaling = self.scaling, scaling
            self._at_end[at_end] = None
            try:
                yield
            finally:
                self.scaling = outer
            return
        self._begin(scaling)
        self._at_end[at_end] = None
        try:
            # Autograd would run the hooks of an accelerator's nodes and of the host's on two threads at once.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    def _begin(self, scaling: LossScaling) -> None:
        self._running, self.scaling = True, scaling
        get_world().agreement.enter(Stance.AFTER_BACKWARD, "running a backward pass")

    def _end(self, error: BaseException | None) -> None:
        actions, self._at_end = self._at_end, {}
        self._running, self._callback = False, None
        try:
            for action in actions:
                action()
        except BaseException as late_error:
            error = late_error
            raise
        finally:
            get_world().agreement.leave(error)

    def _end_after_failure(self) -> None:
        actions, self._at_end = self._at_end, {}
        self._running, self._callback = False, None
        try:
            for action in actions:
                action()
        finally:
            get_world().agreement.abandon()


tracker = _Tracker()
