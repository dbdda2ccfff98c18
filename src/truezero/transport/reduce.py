"""Ways to sum a flat gradient over a group so that each rank ends with its own shard.

A reducer is a generator for a `Transfer`. It hands the terms of this rank's shard to `add`, which sums them in fp32.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from truezero.transport import quantize
from truezero.transport.agreement import Agreement
from truezero.transport.group import Group, Wait
from truezero.transport.shared import Segment, whole_pages


@dataclass
class Contribution:
    """One rank's gradient for a flat buffer: the tensors that autograd made, at their offsets, and zeros between."""

    parts: list[tuple[int, Tensor]]
    numel: int
    dtype: torch.dtype
    device: torch.device
    # Differs for each reduction, and is the same again after a resume.
    seed: int = 0

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int, Tensor | None]]:
        """Cover the range with (start, stop, values), counted from its start. None stands for zeros."""
        at = start
        for offset, part in self.parts:
            first, last = max(offset, start), min(offset + part.numel(), stop)
            if first < last:
                if at < first:
                    yield at - start, first - start, None
                yield first - start, last - start, part[first - offset : last - offset]
                at = last
        if at < stop:
            yield at - start, stop - start, None

    def fill(self, buffer: Tensor, start: int = 0) -> Tensor:
        for first, last, values in self.spans(start, start + buffer.numel()):
            if values is None:
                buffer[first:last].zero_()
            else:
                buffer[first:last].copy_(values)
        return buffer

    def empty(self, numel: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(numel, dtype=dtype or self.dtype, device=self.device)


# (position in the shard, terms of equal length). Each position is covered once in a reduction.
Add = Callable[[int, Sequence[Tensor]], None]


class Reducer(Protocol):
    def __call__(self, mine: Contribution, add: Add) -> Iterator[None]: ...


def _add_with_own(mine: Contribution, own_start: int, at: int, numel: int, others: list[Tensor], add: Add) -> None:
    """This rank's own term goes straight from autograd's tensors into the sum."""
    for first, last, values in mine.spans(own_start + at, own_start + at + numel):
        terms = [other[first:last] for other in others]
        if values is not None:
            terms.insert(0, values)
        add(at + first, terms or [mine.empty(last - first).zero_()])


@dataclass
class AllToAll:
    """Sends the gradients as narrow as they are, and still sums in fp32. gloo's reduce-scatter is an all-reduce."""

    group: Group

    def __call__(self, mine: Contribution, add: Add) -> Iterator[None]:
        size, index = self.group.size, self.group.index
        shard = mine.numel // size
        lengths = [0 if peer == index else shard for peer in range(size)]
        incoming = [mine.empty(length) for length in lengths]
        wait = self.group.swap([mine.fill(mine.empty(n), peer * shard) for peer, n in enumerate(lengths)], incoming)
        if size > 1:
            yield
        wait()
        _add_with_own(mine, index * shard, 0, shard, incoming[:index] + incoming[index + 1 :], add)


@dataclass
class ReduceScatter:
    """The back end's own collective, which sums in the dtype that travels."""

    group: Group
    dtype: torch.dtype | None

    def __call__(self, mine: Contribution, add: Add) -> Iterator[None]:
        whole = mine.fill(mine.empty(mine.numel, self.dtype or torch.promote_types(mine.dtype, torch.float32)))
        mine.parts.clear()
        own = whole.view(self.group.size, -1)[self.group.index]
        wait = self.group.reduce_scatter(own, whole)
        yield
        wait()
        add(0, [own])


@dataclass
class Quantized:
    """qgZ: int4 by all-to-all, first within the node and then across nodes, summed in fp32 after each hop."""

    within_node: Group
    across_nodes: Group

    def __call__(self, mine: Contribution, add: Add) -> Iterator[None]:
        generator = torch.Generator(mine.device).manual_seed(mine.seed)
        whole = mine.fill(mine.empty(mine.numel))
        mine.parts.clear()
        total = whole.view(self.across_nodes.size, self.within_node.size, -1).transpose(0, 1)
        for group in (self.within_node, self.across_nodes):
            if group.size > 1:
                rows = total.reshape(group.size, -1)
                outgoing = [quantize.to_int4(row, generator) for row in rows]
                incoming = [torch.empty_like(payload) for payload in outgoing]
                wait = group.swap(outgoing, incoming)
                total = rows[group.index].to(torch.float32, copy=True)
                del rows, outgoing
                yield
                wait()
                for payload in incoming[: group.index] + incoming[group.index + 1 :]:
                    total += quantize.from_int4(payload)
        add(0, [total.reshape(-1)])


# Sums a tensor in place over the ranks that own the same shard. The number is a seed, as in `Contribution`.
ReplicaSum = Callable[[Tensor, int], Iterator[None]]


@dataclass
class AllReduce:
    group: Group

    def __call__(self, values: Tensor, seed: int) -> Iterator[None]:
        wait = self.group.all_reduce(values)
        yield
        wait()


@dataclass
class QuantizedAllReduce:
    """qgZ among replicas: each sums a part, and sends that to the others in int4 too."""

    group: Group
    reducer: Quantized

    def __call__(self, values: Tensor, seed: int) -> Iterator[None]:
        size, numel = self.group.size, values.numel()
        whole_blocks = numel + -numel % (quantize.BLOCK * size)
        mine = Contribution([(0, values)], whole_blocks, values.dtype, values.device, seed + 1)
        sums: list[Tensor] = []
        yield from self.reducer(mine, lambda start, terms: sums.extend(terms))
        payloads = mine.empty(quantize.payload_bytes(mine.numel, 4), torch.uint8).view(size, -1)
        payloads[self.group.index] = quantize.to_int4(sums.pop(), torch.Generator(mine.device).manual_seed(seed + 2))
        wait = self.group.all_gather(payloads)
        yield
        wait()
        # This rank's own part too, so that the replicas stay equal.
        values.copy_(torch.cat([quantize.from_int4(payload) for payload in payloads])[:numel])


class ThroughSharedMemory:
    """Each rank leaves its peers' parts in one of two trays, from which they sum directly.

    A rank fills a tray only after it has summed from the other one, so its next message says both "you may read this"
    and "you may overwrite that". Usually that is the next round of the agreement, which costs nothing more.
    """

    _MOST_TRAY_BYTES = 4 << 20

    def __init__(self, group: Group, agreement: Agreement, segment: Segment, largest_shard: int) -> None:
        self._group, self._agreement = group, agreement
        self._lane_bytes = self._lane_size(group.size, largest_shard)
        trays = segment.take(self.bytes_needed(group.size, largest_shard), torch.uint8).shared
        # [tray, sender, receiver counted on from the sender, byte]
        self._trays = trays.view(2, group.size, group.size - 1, self._lane_bytes)
        self._turn = 0
        self._unfinished: Wait | None = None

    @classmethod
    def _lane_size(cls, ranks: int, largest_shard: int) -> int:
        return whole_pages(min(4 * largest_shard, cls._MOST_TRAY_BYTES // (ranks - 1)))

    @classmethod
    def bytes_needed(cls, ranks: int, largest_shard: int) -> int:
        return 2 * ranks * (ranks - 1) * cls._lane_size(ranks, largest_shard)

    def __call__(self, mine: Contribution, add: Add) -> Iterator[None]:
        shard, lane = mine.numel // self._group.size, self._lane_bytes // mine.dtype.itemsize
        for at in range(0, shard, lane):
            self._finish()
            last = self._unfinished = self._send(mine, at, min(lane, shard - at), add)
        yield
        if self._unfinished is last:
            self._finish()

    def _finish(self) -> None:
        finish, self._unfinished = self._unfinished, None
        if finish:
            finish()

    def _send(self, mine: Contribution, at: int, numel: int, add: Add) -> Wait:
        size, index = self._group.size, self._group.index
        shard, peers = mine.numel // size, [peer for peer in range(size) if peer != index]
        self._turn ^= 1
        lanes = self._trays[self._turn].view(mine.dtype)[..., :numel]
        for peer in peers:
            mine.fill(lanes[index, (peer - index) % size - 1], peer * shard + at)
        filled_in_round = self._agreement.rounds

        def finish() -> None:
            if self._agreement.rounds == filled_in_round:
                self._group.all_gather(mine.empty(size, torch.uint8).zero_())()
            others = [lanes[peer, (index - peer) % size - 1] for peer in peers]
            _add_with_own(mine, index * shard, at, numel, others, add)

        return finish
