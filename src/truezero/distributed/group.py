"""Collectives over a group of ranks. There is one class for each transport, and all have the same methods.

Each method launches its collective and returns a function that waits for it. That function keeps the buffers alive, so
they can go back to the allocator afterwards with no `record_stream`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truezero import torch_private
from truezero.distributed.transfer import Wait
from truezero.distributed.watchdog import Watchdog

# Beyond this many ranks, one collective call beats a Python call for each peer.
DIRECT_RANKS = 8
# torch 2.13 renamed these two and deprecated the old names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _no_wait() -> None:
    """What a group of one rank returns."""


class Group:
    """An accelerator's own collectives, such as NCCL's.

    They run on the communicator's stream, after the work that is queued on the current one. Waiting makes the current
    stream wait, not the host.
    """

    has_reduce_scatter = True
    # NCCL keeps buffers for each pair of ranks that has talked directly: gigabytes on a GPU, outside torch's allocator.
    # Its other collectives talk only to neighbours.
    has_cheap_pairs = False
    # Given a timeout, NCCL would block the host. Its own watchdog bounds its waits.
    waits_on_host = False

    def __init__(
        self, handle: Any, ranks: Sequence[int], rank: int, watchdog: Watchdog, purpose: str = "sequence"
    ) -> None:
        """`handle` is torch's process group, or None for a single rank. `ranks` and `rank` are global."""
        self.handle = handle
        self.ranks = ranks
        self.size = len(ranks)
        self.index = ranks.index(rank)
        self.is_large = self.size > DIRECT_RANKS
        self._watchdog, self._purpose = watchdog, purpose
        self._section = "waiting" if purpose == "control" else "communication"
        self._pairs_are_connected = False

    def warm_up(self, device: torch.device) -> None:
        """NCCL allocates at the first use of each algorithm, which would be in backward, when memory is fullest.

        It picks the algorithm by the collective and by its size.
        """
        with torch_private.unobserved():
            for width in (4, (1 << 24) // self.size) if device.type == "cuda" else (4,):
                whole = torch.zeros(self.size, width, device=device)
                self.all_gather(whole)()
                self.reduce_scatter(whole[self.index], whole.view(-1))()
                self.all_reduce(whole)()

    def connect_pairs(self, device: torch.device) -> None:
        """Have NCCL allocate for all-to-alls now, in a job whose settings need them."""
        if not self._pairs_are_connected and not self.has_cheap_pairs:
            self._pairs_are_connected = True
            with torch_private.unobserved():
                outgoing, incoming = (torch.zeros(self.size, 4, device=device).unbind() for _ in range(2))
                self.all_to_all(outgoing, incoming)()

    def all_gather(self, whole: Tensor) -> Wait:
        """In place: `whole` has one equal part for each rank, and this rank has filled its own."""
        own = whole.view(self.size, -1)[self.index]
        return self._launch(own.nbytes * (self.size - 1), all_gather_single, whole.view(-1), own)

    def all_to_all(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> Wait:
        """Send `outgoing[i]` to the group's rank i, and receive `incoming[i]` from it. Own entries are ignored."""
        if self.handle is None:
            return _no_wait
        nothing = outgoing[self.index].new_empty(0)
        outgoing = [nothing if peer == self.index else part for peer, part in enumerate(outgoing)]
        incoming = [nothing if peer == self.index else part for peer, part in enumerate(incoming)]
        self._count(sum(part.nbytes for part in outgoing))
        return self._send_and_receive(outgoing, incoming)

    def all_to_all_with_own(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> Wait:
        """`all_to_all` that copies the own entry too. Not on gloo."""
        sent = sum(part.nbytes for part in outgoing) - outgoing[self.index].nbytes
        return self._launch(sent, dist.all_to_all, list(incoming), list(outgoing))

    def reduce_scatter(self, own: Tensor, whole: Tensor) -> Wait:
        if own.is_complex():  # torch converts these for its other collectives only.
            own, whole = torch.view_as_real(own), torch.view_as_real(whole)
        return self._launch(whole.nbytes - own.nbytes, reduce_scatter_single, own, whole)

    def all_reduce(self, tensor: Tensor) -> Wait:
        return self._launch(2 * tensor.nbytes * (self.size - 1) // self.size, dist.all_reduce, tensor)

    def broadcast(self, tensor: Tensor, source: int) -> Wait:
        """Copy a contiguous `tensor` of any dtype from the global rank `source`."""
        if not tensor.numel():
            return _no_wait
        sent = tensor.nbytes * (self.size - 1) if self.ranks[self.index] == source else 0
        return self._launch(sent, dist.broadcast, tensor.view(-1).view(torch.uint8), source)

    def shift(self, outgoing: Tensor, incoming: Tensor, distance: int) -> Wait:
        """Send to the rank `distance` before this one, and receive from the one as far after it. Host tensors only."""
        self._count(outgoing.nbytes)
        with self._watchdog.communicating(section=None):
            works = [self._host.recv([incoming], (self.index + distance) % self.size, 0)]
            works += [self._host.send([outgoing], (self.index - distance) % self.size, 0)]
        return self._wait_for(works, (outgoing, incoming))

    def exchange(self, rows: Tensor, members: Sequence[int], tag: int) -> Wait:
        """An all-gather in place among some ranks, ordered only with those of its positive `tag`. Host tensors only."""
        own = rows[members.index(self.index)]
        others = {peer: row for peer, row in zip(members, rows, strict=True) if peer != self.index}
        with self._watchdog.communicating(section=None):
            works = [self._host.recv([row], peer, tag) for peer, row in others.items()]
            works += [self._host.send([own], peer, tag) for peer in others]
        return self._wait_for(works, rows)

    @functools.cached_property
    def _host(self) -> Any:
        return torch_private.host_backend(self.handle)

    def _send_and_receive(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> Wait:
        return self._launch(None, dist.all_to_all, incoming, outgoing)

    def _launch(self, sent_bytes: int | None, collective: Callable[..., Any], *args: Any) -> Wait:
        if self.handle is None:
            return _no_wait
        if sent_bytes is not None:
            self._count(sent_bytes)
        with self._watchdog.communicating(section=None):
            return self._wait_for([collective(*args, group=self.handle, async_op=True)], args)

    def _count(self, sent_bytes: int) -> None:
        self._watchdog.collectives[self._purpose] += 1
        self._watchdog.traffic[self._purpose] += sent_bytes

    def _wait_for(self, works: list[Any], buffers: object) -> Wait:
        def wait() -> None:
            nonlocal buffers
            timeout = [self._watchdog.timeout_here] if self.waits_on_host else []
            with self._watchdog.communicating(section=self._section):
                while works:
                    works.pop(0).wait(*timeout)
            buffers = None

        return wait


class GlooGroup(Group):
    """gloo's all-gather goes through a temporary and its reduce-scatter is an all-reduce, so both use plain sends."""

    has_reduce_scatter = False
    has_cheap_pairs = True
    waits_on_host = True

    def warm_up(self, device: torch.device) -> None:
        """gloo keeps nothing on the device."""

    def all_gather(self, whole: Tensor) -> Wait:
        if self.is_large and whole.is_cpu:
            return super().all_gather(whole)
        parts = whole.view(self.size, -1).unbind()
        return self.all_to_all([parts[self.index]] * self.size, parts)

    def _send_and_receive(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> Wait:
        if not outgoing[self.index].is_cpu:
            return self._through_host(outgoing, incoming)
        with self._watchdog.communicating(section=None):
            works = [self._host.recv([part], peer, 0) for peer, part in enumerate(incoming) if part.numel()]
            works += [self._host.send([part], peer, 0) for peer, part in enumerate(outgoing) if part.numel()]
        return self._wait_for(works, (outgoing, incoming))

    def _through_host(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> Wait:
        """For ranks that share a card, which NCCL refuses."""
        received = [torch.empty_like(part, device="cpu") for part in incoming]
        wait_on_host = self._send_and_receive([part.cpu() for part in outgoing], received)

        def wait() -> None:
            wait_on_host()
            for part, values in zip(incoming, received, strict=True):
                part.copy_(values)

        return wait
