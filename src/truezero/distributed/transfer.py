"""Communication that runs in the background and is finished later."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from truezero.errors import RankError
from truezero.torch_private import unobserved

# What starting a collective returns. Calling it waits for the collective.
Wait = Callable[[], None]
T = TypeVar("T")


class Transfer:
    """One all-gather or reduction, written as a generator that yields wherever it would otherwise wait.

    The constructor runs it up to the first `yield`, which launches the first collective.
    """

    def __init__(self, steps: Iterator[None]) -> None:
        self._steps = steps
        self._failure: BaseException | None = None
        self.done = False
        self.advance()

    def advance(self) -> None:
        """Run up to the next `yield`."""
        if self._failure:  # A generator that has raised would look finished.
            raise RankError("These weights or gradients never arrived, because of an earlier error.") from self._failure
        if not self.done:
            try:
                with unobserved():
                    self.done = next(self._steps, self) is self
            except BaseException as error:
                self._failure = error
                raise

    def finish(self) -> None:
        while not self.done:
            self.advance()


def in_background(call: Callable[[], T]) -> Future[T]:
    """Run a blocking call on a thread of its own, for waits that torch can neither poll nor bound.

    The thread is a daemon. Those of `ThreadPoolExecutor` are joined at exit, and this call may never return.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="truezero-wait", daemon=True).start()
    return future
