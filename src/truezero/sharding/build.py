"""Moves parameters into a flat, from ordinary tensors or from the flats that they were in."""

from collections.abc import Sequence

import torch
from torch import nn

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
    world = placement.world
    layout = Layout([param.numel() for _, param in params], placement.shards.size)
    with torch_private.unobserved():
        values = torch.zeros(layout.numel, dtype=master_dtype, device=world.device)
        earlier = [slot_of(param) for _, param in params]
        for index, ((_, param), slot) in enumerate(zip(params, earlier, strict=True)):
            if slot or world.rank == 0:
                values[layout.span(index)].view(param.shape).copy_(whole_master(slot) if slot else param)
            # A graph that saved the parameter in its old place must not be used again.
            torch.autograd.graph.increment_version(param)
        if not all(earlier):
            world.group("gather").broadcast(values, 0)()
        region = segment.take(layout.numel, dtype) if segment else None
        return Flat(name, params, values, dtype, placement, master_place or placement.weights_place, gatherer, region)
