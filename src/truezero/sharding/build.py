"""Moves parameters into a flat, from ordinary tensors or from the flats that they were in."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.sharding.flat import Flat
from truezero.sharding.gatherer import Gatherer
from truezero.sharding.layout import Layout
from truezero.sharding.placement import Placement
from truezero.sharding.places import Place
from truezero.sharding.registry import slot_of
from truezero.sharding.store import whole_master
from truezero.transport.shared import Segment


def build_flat(
    name: str,
    params: Sequence[tuple[str, nn.Parameter]],
    dtype: torch.dtype,
    master_dtype: torch.dtype,
    placement: Placement,
    gatherer: Gatherer | None,
    master_place: Place | None = None,
    segment: Segment | None = None,
) -> Flat:
    """All ranks call this in step. The values are rank 0's."""
    tensors = [param for _, param in params]
    layout = Layout([param.numel() for param in tensors], placement.shards.size)
    with torch_private.unobserved():
        numel, fill = (layout.shard_numel, _fill_shard) if gatherer else (layout.numel, _fill_whole)
        values = torch.zeros(numel, dtype=master_dtype, device=placement.world.device)
        fill(values, tensors, layout, placement)
        # A graph that saved a parameter in its old place must not be used again.
        torch.autograd.graph.increment_version(tensors)
        region = segment.take(layout.numel, dtype) if segment else None
        return Flat(name, params, values, dtype, placement, master_place or placement.weights_place, gatherer, region)


def _fill_whole(whole: Tensor, params: Sequence[nn.Parameter], layout: Layout, placement: Placement) -> None:
    for index, param in enumerate(params):
        if (slot := slot_of(param)) or placement.world.rank == 0:
            whole[layout.span(index)].view(param.shape).copy_(whole_master(slot) if slot else param)
    if not all(map(slot_of, params)):
        placement.world.group("gather").broadcast(whole, 0)()


def _fill_shard(shard: Tensor, params: Sequence[nn.Parameter], layout: Layout, placement: Placement) -> None:
    """Rank 0 sends each rank only its pieces, so that none needs room for a second copy of the parameters."""
    world, group = placement.world, placement.shards
    nothing = [shard[:0]] * group.size
    for index, param in enumerate(params):
        piece = layout.piece(index, group.index)
        own = shard[piece.in_shard]
        if slot := slot_of(param):
            own.copy_(whole_master(slot).view(-1)[piece.in_tensor])
        elif world.rank == 0:
            values = param.detach().to(shard.device, shard.dtype).contiguous().view(-1)
            own.copy_(values[piece.in_tensor])
            group.swap([values[layout.piece(index, peer).in_tensor] for peer in range(group.size)], nothing)()
        elif 0 in group.ranks:
            group.swap(nothing, [own, *nothing[1:]])()
    if not all(map(slot_of, params)):
        placement.replicas.broadcast(shard, placement.replicas.ranks[0])()
