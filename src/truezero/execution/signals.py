"""Holds back Python's signal handlers while the engine's state is half changed."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

# Schedulers announce preemption with these, and their handlers save.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
ALL_SIGNALS = tuple(signal.valid_signals())


@contextlib.contextmanager
def deferring(numbers: Iterable[int], *, yields_to_second_interrupt: bool = False) -> Iterator[None]:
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
