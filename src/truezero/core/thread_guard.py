"""Lets one thread at a time use the ranks' connections, and keeps signal handlers and forked children away."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from truezero import torch_private
from truezero.distributed.watchdog import Watchdog
from truezero.errors import UsageError

# In torch's thread-local storage during a backward pass: the thread that started it.
STARTING_THREAD = "truezero starting thread"
# Schedulers announce preemption with these, and their handlers save.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
ALL_SIGNALS = tuple(signal.valid_signals())


def current_thread() -> int:
    """Autograd's own threads count as the one that called `backward`."""
    return torch_private.thread_local(STARTING_THREAD) or threading.get_ident()


class ThreadGuard:
    """A reentrant lock. The training thread waits for it, and any other raises if it is taken.

    While it is held, the handlers of stop signals wait, since one that saved would enter the engine in mid-operation.
    """

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog, self._process = watchdog, os.getpid()
        self._lock = threading.Lock()
        self._owner: int | None = None
        self._depth = 0
        self._deferred = contextlib.ExitStack()
        # The thread that last initialized, ran a backward pass, stepped, saved or loaded.
        self.training_thread = current_thread()

    @property
    def in_forked_child(self) -> bool:
        return os.getpid() != self._process

    @property
    def is_mine(self) -> bool:
        return self._owner == current_thread()

    def acquire(self, activity: str) -> None:
        thread = current_thread()
        if self.in_forked_child:
            raise UsageError(
                f"A forked child process, such as a DataLoader's worker, is {activity}, which needs the other ranks. "
                "Give it a copy that was made before the fork, as by p.detach().clone()."
            )
        if self._owner != thread:
            patience = self._watchdog.timeout.total_seconds() if thread == self.training_thread else 0
            with contextlib.ExitStack() as deferred:  # First, so that no handler can raise with the lock half taken.
                deferred.enter_context(deferring_signals(_STOP_SIGNALS, yields_to_second_interrupt=True))
                if not self._lock.acquire(timeout=min(patience, threading.TIMEOUT_MAX)):
                    raise UsageError(
                        f"This thread is {activity} while another is {self._watchdog.activity}. Use the model from one "
                        "thread at a time, or give this one a copy, as by p.detach().clone()."
                    )
                self._owner, self._deferred = thread, deferred.pop_all()
        self._depth += 1

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            deferred, self._owner = self._deferred.pop_all(), None
            self._lock.release()
            deferred.close()

    @contextlib.contextmanager
    def held(self, activity: str) -> Iterator[None]:
        self.acquire(activity)
        try:
            yield
        finally:
            self.release()


@contextlib.contextmanager
def deferring_signals(numbers: Iterable[int], *, yields_to_second_interrupt: bool = False) -> Iterator[None]:
    """Run the handlers of these signals after the block. A long block may let a second Ctrl-C through at once."""
    if threading.current_thread() is not threading.main_thread():  # Only that one may set handlers.
        yield
        return
    handlers: dict[int, Any] = {number: found for number in numbers if callable(found := signal.getsignal(number))}
    arrived: dict[int, Any] = {}

    def note(number: int, frame: Any) -> None:
        if yields_to_second_interrupt and number == signal.SIGINT and number in arrived:
            handlers[number](number, arrived.pop(number))
        else:
            arrived[number] = frame

    try:
        for number in handlers:
            signal.signal(number, note)
        yield
    finally:
        with contextlib.ExitStack() as deliveries:  # One handler that raises must not swallow the others.
            for number, handler in handlers.items():
                if signal.getsignal(number) is note:
                    signal.signal(number, handler)
            for number, frame in reversed(arrived.items()):
                deliveries.callback(handlers[number], number, frame)
