"""Collectives over one of our own process groups. Each starts at once and returns a function that waits for it.

NCCL runs them on the group's own stream, after the work already queued on the current one, and waiting makes the
current stream wait, not the host. The returned function keeps the buffers alive until then, so they can go back to the
allocator with no `record_stream`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truezero.errors import RankError
from truezero.torch_private import unobserved
from truezero.transport.watch import Watch

Wait = Callable[[], None]
# Beyond this many ranks, one collective call beats a Python call for each peer.
_DIRECT_RANKS = 8
# torch 2.13 renamed these two and deprecated the old names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _nothing() -> None:
    """The wait of a group of one."""


class Transfer:
    """Communication in phases, written as a generator that yields whenever it would otherwise wait."""

    def __init__(self, phases: Iterator[None]) -> None:
        self._phases = phases
        self._failure: BaseException | None = None
        self.done = False
        self.advance()

    def advance(self) -> None:
        if self._failure:  # A generator that has raised would look finished.
            raise RankError("These weights or gradients never arrived, because of an earlier error.") from self._failure
        if not self.done:
            try:
                with unobserved():
                    self.done = next(self._phases, self) is self
            except BaseException as error:
                self._failure = error
                raise

    def finish(self) -> None:
        while not self.done:
            self.advance()


class Group:
    def __init__(self, handle: Any, ranks: Sequence[int], rank: int, watch: Watch) -> None:
        self.handle = handle
        self.ranks = ranks
        self.size = len(ranks)
        self.index = ranks.index(rank)
        self.is_large = self.size > _DIRECT_RANKS
        self.is_gloo = handle is None or dist.get_backend(handle) == "gloo"
        self._watch = watch

    def all_gather(self, whole: Tensor) -> Wait:
        """Fill `whole`, which has one equal part for each rank, of which this rank has filled its own."""
        if self.size == 1:
            return _nothing
        parts = whole.view(self.size, -1)
        own = parts[self.index]
        if self.is_gloo and not (self.is_large and whole.is_cpu):
            # gloo's own all-gather goes through a temporary.
            return self.swap([own] * self.size, parts.unbind())
        return self._start(own.nbytes * (self.size - 1), all_gather_single, whole.view(-1), own)

    def swap(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> Wait:
        """Send `outgoing[i]` to rank i and receive `incoming[i]` from it. This rank's own entries are ignored."""
        if self.size == 1:
            return _nothing
        nothing = outgoing[self.index].new_empty(0)
        outgoing = [nothing if peer == self.index else part for peer, part in enumerate(outgoing)]
        incoming = [nothing if peer == self.index else part for peer, part in enumerate(incoming)]
        if not self.is_gloo:
            return self._start(sum(part.nbytes for part in outgoing), dist.all_to_all, incoming, outgoing)
        if not nothing.is_cpu:
            return self._swap_through_host(outgoing, incoming)
        self._watch.sent_bytes += sum(part.nbytes for part in outgoing)
        with self._watch.communicating():
            works = [self.handle.recv([part], peer, 0) for peer, part in enumerate(incoming) if part.numel()]
            works += [self.handle.send([part], peer, 0) for peer, part in enumerate(outgoing) if part.numel()]
        return self._waiting(works, (outgoing, incoming))

    def shift(self, outgoing: Tensor, incoming: Tensor, distance: int) -> Wait:
        """Send to the rank `distance` before this one, and receive from the one as far after it. On the host only."""
        self._watch.sent_bytes += outgoing.nbytes
        with self._watch.communicating():
            works = [self.handle.recv([incoming], (self.index + distance) % self.size, 0)]
            works += [self.handle.send([outgoing], (self.index - distance) % self.size, 0)]
        return self._waiting(works, (outgoing, incoming))

    def reduce_scatter(self, own: Tensor, whole: Tensor) -> Wait:
        if own.is_complex():  # torch converts these for its other collectives only.
            own, whole = torch.view_as_real(own), torch.view_as_real(whole)
        return self._start(whole.nbytes - own.nbytes, reduce_scatter_single, own, whole)

    def all_reduce(self, tensor: Tensor) -> Wait:
        return self._start(2 * tensor.nbytes * (self.size - 1) // self.size, dist.all_reduce, tensor)

    def broadcast(self, tensor: Tensor, source: int) -> Wait:
        """Copy a contiguous `tensor` of any dtype from the global rank `source`."""
        if not tensor.numel():
            return _nothing
        sent = tensor.nbytes * (self.size - 1) if self.ranks[self.index] == source else 0
        return self._start(sent, dist.broadcast, tensor.view(-1).view(torch.uint8), source)

    def _swap_through_host(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> Wait:
        received = [torch.empty_like(part, device="cpu") for part in incoming]
        wait_on_host = self.swap([part.cpu() for part in outgoing], received)

        def wait() -> None:
            wait_on_host()
            for part, values in zip(incoming, received, strict=True):
                part.copy_(values)

        return wait

    def _start(self, sent_bytes: int, collective: Callable[..., Any], *args: Any) -> Wait:
        if self.size == 1:
            return _nothing
        self._watch.sent_bytes += sent_bytes
        with self._watch.communicating():
            return self._waiting([collective(*args, group=self.handle, async_op=True)], args)

    def _waiting(self, works: list[Any], buffers: object) -> Wait:
        def wait() -> None:
            nonlocal buffers
            with self._watch.communicating():
                while works:
                    # With a timeout NCCL would block the host; its watchdog bounds that wait instead.
                    works.pop(0).wait(*([self._watch.timeout] if self.is_gloo else []))
            buffers = None

        return wait
