"""Strategies that reduce-scatter a flat gradient, and that all-reduce the resulting shard among its replicas.

Each is a generator for a `Transfer`. A reducer passes the terms of this rank's shard to `add`, which sums them in fp32.
`choose_reducer` and `choose_replica_sum` pick the strategies.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from truezero.device_memory import new_buffer
from truezero.distributed import quantize
from truezero.distributed.group import Group
from truezero.distributed.mesh import Axes, Mesh

_MOST_NEIGHBOURS = 16


@dataclass
class LocalGrad:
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

    def contiguous(self, start: int, numel: int) -> Tensor:
        """`numel` elements of the buffer from `start` on. No copy is made if one autograd tensor holds them."""
        first, last, values = next(self.spans(start, start + numel))
        is_inside = values is not None and last - first == numel and values.dtype == self.dtype
        return cast(Tensor, values).contiguous() if is_inside else self.fill(self.empty(numel), start)

    def empty(self, numel: int, dtype: torch.dtype | None = None) -> Tensor:
        return new_buffer(numel, dtype or self.dtype, self.device)


# Takes a position in the shard, and equally long terms to add there. A reduction covers each position once.
Add = Callable[[int, Sequence[Tensor]], None]


class Reducer(Protocol):
    # Whether it is a single collective, which goes on with no help from the host.
    is_one_launch: bool

    def __call__(self, local: LocalGrad, add: Add) -> Iterator[None]: ...

    def itemsize(self, dtype: torch.dtype) -> float:
        """The bytes on the wire for one element of a gradient in `dtype`."""


@dataclass
class AllToAll:
    """Sends the gradients in their own dtype, and sums them in fp32 at the owner. For gloo."""

    group: Group
    is_one_launch = False

    def __call__(self, local: LocalGrad, add: Add) -> Iterator[None]:
        size, index = self.group.size, self.group.index
        shard = local.numel // size
        lengths = [0 if peer == index else shard for peer in range(size)]
        incoming = [local.empty(length) for length in lengths]
        wait = self.group.all_to_all(
            [local.fill(local.empty(n), peer * shard) for peer, n in enumerate(lengths)], incoming
        )
        if size > 1:
            yield
        wait()
        del incoming[index]
        # This rank's own term goes straight from autograd's tensors into the sum.
        for first, last, own in local.spans(index * shard, (index + 1) * shard):
            terms = ([] if own is None else [own]) + [other[first:last] for other in incoming]
            add(first, terms or [local.empty(last - first).zero_()])

    def itemsize(self, dtype: torch.dtype) -> float:
        return dtype.itemsize


@dataclass
class ReduceScatter:
    """NCCL's reduce-scatter. It sums in the dtype that it sends, which is fp32 unless `dtype` says otherwise."""

    group: Group
    dtype: torch.dtype | None
    is_one_launch = True

    def __call__(self, local: LocalGrad, add: Add) -> Iterator[None]:
        whole = local.fill(local.empty(local.numel, self._reduce_dtype(local.dtype)))
        local.parts.clear()
        own = whole.view(self.group.size, -1)[self.group.index]
        wait = self.group.reduce_scatter(own, whole)
        yield
        wait()
        add(0, [own])

    def itemsize(self, dtype: torch.dtype) -> float:
        return self._reduce_dtype(dtype).itemsize

    def _reduce_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self.dtype or torch.promote_types(dtype, torch.float32)


@dataclass
class NarrowAllToAll:
    """On NCCL: 16-bit gradients cross the node as they are, and are summed in fp32. Those sums then cross the nodes."""

    within_node: Group
    across_nodes: Group
    # For gradients that were summed locally, and so have more than 16 bits.
    wide: ReduceScatter

    def __post_init__(self) -> None:
        self.is_one_launch = self.across_nodes.size == 1

    def __call__(self, local: LocalGrad, add: Add) -> Iterator[None]:
        if local.dtype.itemsize > 2:
            yield from self.wide(local, add)
            return
        nodes, neighbours = self.across_nodes.size, self.within_node.size
        shard = local.numel // nodes // neighbours
        if nodes == 1:
            outgoing = [local.contiguous(rank * shard, shard) for rank in range(neighbours)]
        else:  # Each neighbour gets the shards of the ranks that have its position on their nodes.
            by_node = local.fill(local.empty(local.numel)).view(nodes, neighbours, shard)
            outgoing = list(by_node.transpose(0, 1).reshape(neighbours, -1))
            del by_node
        local.parts.clear()
        incoming = local.empty(local.numel).view(neighbours, nodes, shard)
        wait = self.within_node.all_to_all_with_own(outgoing, incoming.flatten(1).unbind())
        del outgoing
        yield
        wait()
        sums = incoming.sum(0, dtype=torch.float32)
        del incoming
        own = sums[self.across_nodes.index]
        if nodes > 1:
            wait = self.across_nodes.reduce_scatter(own, sums.view(-1))
            yield
            wait()
        add(0, [own])

    def itemsize(self, dtype: torch.dtype) -> float:
        return dtype.itemsize


@dataclass
class Quantized:
    """qgZ: int4 by all-to-all, first within the node and then across nodes, summed in fp32 after each hop."""

    within_node: Group
    across_nodes: Group
    is_one_launch = False

    def __call__(self, local: LocalGrad, add: Add) -> Iterator[None]:
        generator = torch.Generator(local.device).manual_seed(local.seed)
        total = local.fill(local.empty(local.numel)).view(self.across_nodes.size, self.within_node.size, -1)
        local.parts.clear()
        # Each hop sums one dimension away: the position on the node, and then the node.
        for group in (self.within_node, self.across_nodes):
            own = total.select(-2, group.index)
            if group.size > 1:
                outgoing = quantize.to_int4(total, generator).movedim(-2, 0).contiguous()
                own = own.clone(memory_format=torch.contiguous_format)  # A view would keep all of `total` alive.
                incoming = torch.empty_like(outgoing)
                wait = group.all_to_all(outgoing.flatten(1).unbind(), incoming.flatten(1).unbind())
                del total, outgoing
                yield
                wait()
                own = quantize.add_int4(own, incoming, skip=group.index)
                del incoming
            total = own
        add(0, [total.reshape(-1)])

    def itemsize(self, dtype: torch.dtype) -> float:
        return quantize.payload_bytes(quantize.BLOCK, 4) / quantize.BLOCK


# Sums a tensor in place over the ranks that own the same shard. The number is a seed, as in `LocalGrad`.
ReplicaSum = Callable[[Tensor, int], Iterator[None]]


@dataclass
class AllReduce:
    """Sends and sums in `dtype`, if there is one."""

    group: Group
    dtype: torch.dtype | None

    def __call__(self, values: Tensor, seed: int) -> Iterator[None]:
        sent = values.to(self.dtype or values.dtype)
        wait = self.group.all_reduce(sent)
        yield
        wait()
        if sent is not values:
            values.copy_(sent)


@dataclass
class QuantizedAllReduce:
    """qgZ among replicas: each sums a part, and sends that to the others in int4 too."""

    group: Group
    reducer: Quantized

    def __call__(self, values: Tensor, seed: int) -> Iterator[None]:
        size, numel = self.group.size, values.numel()
        whole_blocks = numel + -numel % (quantize.BLOCK * size)
        local = LocalGrad([(0, values)], whole_blocks, values.dtype, values.device, seed + 1)
        sums: list[Tensor] = []
        yield from self.reducer(local, lambda start, terms: sums.extend(terms))
        payloads = local.empty(quantize.payload_bytes(local.numel, 4), torch.uint8).view(size, -1)
        payloads[self.group.index] = quantize.to_int4(sums.pop(), torch.Generator(local.device).manual_seed(seed + 2))
        wait = self.group.all_gather(payloads)
        yield
        wait()
        # This rank's own part too, so that the replicas stay equal.
        values.copy_(quantize.from_int4(payloads).view(-1)[:numel])


def choose_reducer(mesh: Mesh, shard_axes: Axes, *, quantized: bool, dtype: torch.dtype | None) -> Reducer:
    group = mesh.group(shard_axes, "reduce")
    return _in_two_hops(mesh, shard_axes) if quantized and group.handle is not None else exact_reducer(group, dtype)


def exact_reducer(group: Group, dtype: torch.dtype | None) -> Reducer:
    return ReduceScatter(group, dtype) if group.handle is not None and group.has_reduce_scatter else AllToAll(group)


def choose_narrow_reducer(mesh: Mesh, shard_axes: Axes) -> Reducer | None:
    """None if the shards' owners on a node are too few to gain anything, or too many to connect in pairs."""
    on_node = mesh.ranks_per_node(shard_axes)
    if not 1 < on_node <= _MOST_NEIGHBOURS:
        return None
    within_node = mesh.inner_group(shard_axes, on_node, "reduce")
    across_nodes = mesh.outer_group(shard_axes, on_node, "reduce")
    within_node.connect_pairs(mesh.world.device)
    return NarrowAllToAll(within_node, across_nodes, ReduceScatter(mesh.group(shard_axes, "reduce"), None))


def choose_replica_sum(
    mesh: Mesh, replica_axes: Axes, *, quantized: bool, dtype: torch.dtype | None
) -> ReplicaSum | None:
    """None if no other rank owns the same shard."""
    group = mesh.group(replica_axes, "reduce")
    if group.handle is None:
        return None
    if quantized and group.size > 1:
        return QuantizedAllReduce(group, _in_two_hops(mesh, replica_axes))
    return AllReduce(group, dtype)


def _in_two_hops(mesh: Mesh, axes: Axes) -> Quantized:
    on_node = mesh.ranks_per_node(axes)
    hops = mesh.inner_group(axes, on_node, "reduce"), mesh.outer_group(axes, on_node, "reduce")
    for group in hops:
        group.connect_pairs(mesh.world.device)
    return Quantized(*hops)
