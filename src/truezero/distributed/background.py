"""Runs a blocking call on a thread of its own, for waits that torch can neither poll nor bound."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> Future[T]:
    """The thread is a daemon. Those of `ThreadPoolExecutor` are joined at exit, and this call may never return."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="truezero-wait", daemon=True).start()
    return future
