"""Moves one parameter, or a tensor that is cut like it, between its whole form and the ranks' pieces.

All ranks call these together.
"""

import torch
from torch import Tensor

from truezero.core.flat_param import ParamInfo


def assemble(info: ParamInfo, piece: Tensor, on: int | None = None) -> Tensor | None:
    """The whole tensor, on all ranks or only `on` one index of the shard group."""
    group = info.flat.shard_group
    if group.size == 1 or (group.has_cheap_pairs and not (on is None and group.is_large)):
        return _assemble_by_sends(info, piece, on)
    # A sum of bytes with zeros keeps every bit. It moves more than direct sends, but connects no new pairs of ranks.
    whole = piece.new_zeros(info.shape.numel(), device=info.flat.device)
    whole[info.piece.in_tensor] = piece
    if whole.numel():
        group.all_reduce(whole.view(torch.uint8))()
    return whole.view(info.shape) if on in (None, group.index) else None


def _assemble_by_sends(info: ParamInfo, piece: Tensor, on: int | None) -> Tensor | None:
    group, piece = info.flat.shard_group, piece.to(info.flat.device)
    nothing = piece[:0]
    outgoing = [piece if on in (None, peer) else nothing for peer in range(group.size)]
    if on not in (None, group.index):
        group.all_to_all(outgoing, [nothing] * group.size)()
        return None
    whole = piece.new_empty(info.shape)
    incoming = cut(info, whole)
    incoming[group.index].copy_(piece)
    group.all_to_all(outgoing, incoming)()
    return whole


def whole_master(info: ParamInfo) -> Tensor:
    whole = assemble(info, info.master_piece())
    assert whole is not None
    return whole


def cut(info: ParamInfo, whole: Tensor) -> list[Tensor]:
    """Views of each rank's piece."""
    layout, values = info.flat.layout, whole.view(-1)
    return [values[layout.piece(info.index, peer).in_tensor] for peer in range(info.flat.shard_group.size)]


def cut_expert_shard(info: ParamInfo, expert_shard: Tensor) -> dict[int, Tensor]:
    """Views of the pieces that make up this rank's expert shard, by their owners' indexes in the shard group."""
    group, expert_shards = info.flat.shard_group, info.flat.placement.expert_shards
    peers = range(group.index % expert_shards, group.size, expert_shards)
    sizes = [info.flat.layout.piece(info.index, peer).numel for peer in peers]
    return dict(zip(peers, expert_shard.reshape(-1).split_with_sizes(sizes), strict=True))
