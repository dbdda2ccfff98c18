"""Strategies that fill an unsharded buffer from the ranks' master shards.

To add one, subclass `AllGather` and pick it in `choose_all_gathers`. docs/architecture.md lists the other steps.
"""

import abc
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from truezero.core.master import MasterShard
from truezero.core.storage import Storage, StorageTier, StoredTensor, fetch
from truezero.core.unsharded import Precision
from truezero.distributed import quantize
from truezero.distributed.group import Group
from truezero.distributed.mesh import Mesh
from truezero.distributed.transfer import Transfer
from truezero.plan.layout import ExpertLayout, Layout
from truezero.plan.placement import Placement


class AllGather(abc.ABC):
    """Each flat has its own instances. All ranks start a transfer together, and each finishes it when it likes.

    So every collective must be launched before `steps` first yields.
    """

    @abc.abstractmethod
    def steps(self, master: MasterShard, out: Tensor) -> Iterator[None]:
        """The all-gather into `out`, as a generator for a `Transfer`."""

    def drop_cache(self) -> None:  # noqa: B027
        """Free whatever the strategy keeps between all-gathers. All ranks call this together."""


@dataclass
class PlainAllGather(AllGather):
    group: Group
    storage: Storage

    def steps(self, master: MasterShard, out: Tensor) -> Iterator[None]:
        shard = master.for_all_gather(out.dtype)
        with self.storage.side_stream("upload") if shard.device != out.device else contextlib.nullcontext() as upload:
            if not master.is_view:
                out.view(self.group.size, -1)[self.group.index].copy_(shard, non_blocking=True)
            wait = self.group.all_gather(out)
        del shard
        yield
        if upload:
            upload.wait_on_device()
        wait()


@dataclass
class QuantizedAllGather(AllGather):
    """qwZ: the shards travel as int8, with a scale for each block."""

    group: Group

    def steps(self, master: MasterShard, out: Tensor) -> Iterator[None]:
        shard_bytes = quantize.payload_bytes(out.numel() // self.group.size, 8)
        payloads = out.new_empty((self.group.size, shard_bytes), dtype=torch.uint8)
        payloads[self.group.index] = quantize.to_int8(master.for_all_gather(out.dtype).to(out.device, out.dtype))
        wait = self.group.all_gather(payloads)
        yield
        wait()
        # This rank's own shard too, so that all ranks compute with the same values.
        quantize.from_int8_into(out, payloads)


@dataclass
class ExpertAllGather(AllGather):
    """Whole tensors of experts, by way of a second buffer. A pass needs it only if its tokens cannot travel."""

    of_shards: AllGather
    layout: ExpertLayout

    def steps(self, master: MasterShard, out: Tensor) -> Iterator[None]:
        shards = torch.empty_like(out)
        yield from self.of_shards.steps(master, shards)
        for index in range(len(self.layout.numels)):
            whole = out[self.layout.span(index)]
            for offset, run in self.layout.runs(index):
                whole[run] = shards[offset : offset + run.stop - run.start]


class _SecondaryShard(NamedTuple):
    stored: StoredTensor
    version: int
    filling: Transfer


@dataclass
class HierarchicalAllGather(AllGather):
    """hpZ: the first all-gather of each version crosses nodes, and leaves a secondary shard on each rank.

    Later ones gather those shards within the node.
    """

    across_nodes: AllGather
    node: Group
    tier: StorageTier
    secondary: _SecondaryShard | None = None

    def steps(self, master: MasterShard, out: Tensor) -> Iterator[None]:
        if self.secondary and self.secondary.version == master.version:
            return self._within_node(self.secondary, out)
        return self._across_nodes(master, out)

    def drop_cache(self) -> None:
        self.secondary = None

    def _across_nodes(self, master: MasterShard, out: Tensor) -> Iterator[None]:
        stored = self.tier.empty((out.numel() // self.node.size,), out.dtype)

        def fill() -> Iterator[None]:
            yield from self.across_nodes.steps(master, out)
            fetch(stored).copy_(out.view(self.node.size, -1)[self.node.index], non_blocking=True)

        filling = Transfer(fill())  # A later all-gather may have to finish it first.
        self.secondary = _SecondaryShard(stored, master.version, filling)
        yield
        filling.finish()

    def _within_node(self, secondary: _SecondaryShard, out: Tensor) -> Iterator[None]:
        secondary.filling.finish()
        out.view(self.node.size, -1)[self.node.index].copy_(fetch(secondary.stored), non_blocking=True)
        wait = self.node.all_gather(out)
        yield
        wait()


def pass_precision(placement: Placement) -> Precision:
    """What forward and backward compute with. A script that reads a weight always gets the exact one."""
    return Precision.QUANTIZED if placement.quantized else Precision.EXACT


def choose_all_gathers(
    placement: Placement, layout: Layout, mesh: Mesh, storage: Storage
) -> dict[Precision, AllGather]:
    group = mesh.group(placement.shard_axes)
    exact = PlainAllGather(group, storage)
    if isinstance(layout, ExpertLayout):
        return {Precision.EXACT: ExpertAllGather(exact, layout)}
    for_passes: AllGather = QuantizedAllGather(group) if placement.quantized else exact
    if placement.hpz_size > 1:
        node = mesh.inner_group(placement.shard_axes, placement.hpz_size)
        for_passes = HierarchicalAllGather(for_passes, node, storage.tiers[placement.cache_tier])
    # Without qwZ the two keys are one, so a script's reads use hpZ too.
    return {Precision.EXACT: exact} | {pass_precision(placement): for_passes}
