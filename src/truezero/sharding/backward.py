"""Knows when a backward pass runs and how its loss was scaled, whether or not an engine started it.

There is one tracker for the process, since one graph may run through several engines.
"""

import contextlib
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


def _on_one_thread() -> contextlib.AbstractContextManager[None]:
    """Autograd would run the hooks of an accelerator's nodes and of the host's on two threads at once."""
    return torch.autograd.set_multithreading_enabled(False)


class _Tracker:
    def __init__(self) -> None:
        self.scaling = LossScaling()
        self._running = False
        self._at_end: dict[Callable[[], None], None] = {}
        self._watching = False
        # Backward passes that have reached an engine on this rank.
        self.passes = 0

    def join(self, at_end: Callable[[], None] | None = None) -> bool:
        """Whether a backward pass is running. If so, `at_end` is called once when it ends."""
        inside = torch_private.in_backward()
        if inside and not self._running:
            self._begin(LossScaling())
            if not self._watching:  # Started from C++.
                torch_private.call_after_backward(lambda: self._end(None))
        if inside and at_end:
            self._at_end[at_end] = None
        return inside

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        """Around any backward pass. It ends the scope that `join` may begin, also if the pass fails."""
        if self._running or self._watching:
            yield
            return
        self._watching, error = True, None
        try:
            with _on_one_thread():
                yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._watching = False
            if self._running:
                self._end(error)
            del error  # Its traceback holds this frame, and through it the graph.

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
            with _on_one_thread():
                yield
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    def _begin(self, scaling: LossScaling) -> None:
        self._running, self.scaling = True, scaling
        self.passes += 1
        get_world().agreement.enter(Stance.AFTER_BACKWARD, "running a backward pass")

    def _end(self, error: BaseException | None) -> None:
        actions, self._at_end = self._at_end, {}
        self._running = False
        try:
            for action in actions:
                action()
        except BaseException as late_error:
            error = late_error
            raise
        finally:
            get_world().agreement.leave(error)


tracker = _Tracker()
