"""Reductions that go on while the device computes later units, and the next micro-batch."""

from collections import deque

from truezero.params.grad_shard import GradShard


class Backlog:
    """A queue of launched reductions whose wait is put off. It stays empty until an extension gives it `room`."""

    def __init__(self) -> None:
        # Bytes for the buffers of reductions in flight.
        self.room = 0
        self._waiting: deque[tuple[GradShard, int]] = deque()
        self._nbytes = 0

    def add(self, grad: GradShard, nbytes: int) -> None:
        self._waiting.append((grad, nbytes))
        self._nbytes += nbytes

    def make_room(self, nbytes: int) -> None:
        while self._waiting and self._nbytes + nbytes > self.room:
            self._finish_oldest()

    def finish(self) -> None:
        while self._waiting:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        grad, nbytes = self._waiting.popleft()
        self._nbytes -= nbytes
        grad.finish_reduce()
