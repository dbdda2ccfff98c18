"""Reductions that go on while the device computes later units, and the next micro-batch."""

from collections import deque

from truezero.params.grad_shard import GradShard


class Backlog:
    """A queue of launched reductions whose wait is put off. Only the memory budget gives it `room`."""

    def __init__(self) -> None:
        # Bytes for the buffers of reductions in flight.
        self.room = 0
        self._waiting: deque[tuple[GradShard, int]] = deque()

    def add(self, grad: GradShard, nbytes: int) -> None:
        self._waiting.append((grad, nbytes))

    def make_room(self, nbytes: int) -> None:
        while self._waiting and sum(size for _, size in self._waiting) + nbytes > self.room:
            self._waiting.popleft()[0].finish_reduce()

    def finish(self) -> None:
        while self._waiting:
            self._waiting.popleft()[0].finish_reduce()
