"""Knows when a backward pass runs and how its loss was scaled, whether or not an engine started it."""

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from truezero import torch_private
from truezero.core.executor import Executor
from truezero.core.thread_guard import STARTING_THREAD, current_thread
from truezero.distributed.coordinator import Phase

# In torch's thread-local storage during a backward pass: its `LossScaling`, which also identifies it.
_TOKEN = "truezero backward pass"
# Autograd would run the hooks of an accelerator's nodes and of the host's on two threads at once.
_on_one_thread = functools.partial(torch.autograd.set_multithreading_enabled, False)


@dataclass
class LossScaling:
    # What the loss has been multiplied by: through `engine.backward`, and through `engine.scale`.
    by_backward: float | None = None
    by_scale: float | None = None
    # False if the script has itself divided the loss by the accumulation count.
    wants_average: bool = True
    # The pass runs while the loss is still being computed, and takes `wants_average` from the pass that follows.
    is_inside_loss: bool = False

    @property
    def applied(self) -> float:
        return (self.by_backward or 1.0) * (self.by_scale or 1.0)


class BackwardTracker:
    """Opens an executor scope for each backward pass that reaches an engine, and runs callbacks when the pass ends.

    All engines share it, since one graph may run through several. A pass that reaches none is left alone.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.scaling = LossScaling()
        # Backward passes that have reached an engine on this rank.
        self.passes = 0
        # Identifies the pass that has the scope.
        self._owner: object | None = None
        self._at_end: dict[Callable[[], None], None] = {}
        # By the thread that recorded it: objects that live as long as a graph whose backward will gather.
        self._gathering_graphs: defaultdict[int, weakref.WeakSet[object]] = defaultdict(weakref.WeakSet)

    @property
    def is_open(self) -> bool:
        """Whether a backward pass has reached an engine and not yet ended."""
        return self._owner is not None

    @property
    def is_running(self) -> bool:
        """Whether the caller is inside a backward pass that has reached an engine."""
        return self._owner is not None and torch_private.in_backward()

    def note_gathering_graph(self, kept_by_graph: object) -> None:
        self._gathering_graphs[threading.get_ident()].add(kept_by_graph)

    def join(self, at_end: Callable[[], None] | None = None) -> bool:
        """Whether the caller is inside a backward pass. If so, `at_end` is called once when it ends."""
        if not torch_private.in_backward():
            return False
        if self._owner is None or not self._executor.guard.is_mine:
            token = torch_private.thread_local(_TOKEN)
            self._begin(token or object(), token or LossScaling())
            if token is None:  # Started from C++.
                torch_private.call_after_backward(lambda: self._end(None))
        if at_end:
            self._at_end[at_end] = None
        return True

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        """Around any backward pass. It ends the scope that `join` may begin, also if the pass fails."""
        if torch_private.thread_local(_TOKEN) is not None:  # A pass inside another, as in a reentrant checkpoint.
            yield
            return
        thread, token = threading.get_ident(), LossScaling()
        if self._owner is None or not self._executor.guard.is_mine:  # Otherwise `run` has said how the loss is scaled.
            token.is_inside_loss = torch_private.inside_custom_forward() or torch_private.inside_module_call()
        with (
            self._ending(token),
            torch_private.thread_local_set(_TOKEN, token),
            torch_private.thread_local_set(STARTING_THREAD, thread),
            _on_one_thread() if self._gathering_graphs.get(thread) else contextlib.nullcontext(),
        ):
            yield

    @contextlib.contextmanager
    def run(self, scaling: LossScaling, at_end: Callable[[], None]) -> Iterator[None]:
        """Around a backward pass that an engine starts."""
        if self.join(at_end):  # Called from a hook of another pass, which ends the scope.
            outer, self.scaling = self.scaling, scaling
            try:
                yield
            finally:
                self.scaling = outer
            return
        self._begin(token := object(), scaling)
        self._at_end[at_end] = None
        with self._ending(token), _on_one_thread():
            yield

    def _begin(self, token: object, scaling: LossScaling) -> None:
        self._executor.enter_scope(Phase.AFTER_BACKWARD, "running a backward pass")
        self._owner, self.scaling = token, scaling
        self._executor.guard.training_thread = current_thread()
        self.passes += 1

    @contextlib.contextmanager
    def _ending(self, token: object) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._owner is token:
                self._end(error)
            raise
        if self._owner is token:
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        actions, self._at_end, self._owner = self._at_end, {}, None
        try:
            for action in actions:
                action()
        except BaseException as late_error:
            error = late_error
            raise
        finally:
            self._executor.leave_scope(error)
