"""Moves one parameter, or a tensor that is cut like it, between its whole form and the ranks' pieces.

All ranks call these together.
"""

import torch
from torch import Tensor

from truezero.params.flat_param import ParamInfo


def assemble(info: ParamInfo, piece: Tensor, on: int | None = None) -> Tensor | None:
    """The whole tensor, on all ranks or only `on` one index of the shard group."""
    flat, group = info.flat, info.flat.shard_group
    piece = piece.to(flat.device)
    if on is None and group.is_large:
        # More bytes than an all-to-all, but no connection between every two ranks.
        buffer = piece.new_empty(flat.layout.numel)
        buffer[flat.layout.shard(group.index)][info.piece.in_shard] = piece
        group.all_gather(buffer)()
        return buffer[flat.layout.span(info.index)].view(info.shape).clone()
    nothing = piece[:0]
    outgoing = [piece if on in (None, peer) else nothing for peer in range(group.size)]
    if on not in (None, group.index):
        group.all_to_all(outgoing, [nothing] * group.size)()
        return None
    whole = piece.new_empty(info.shape)
    incoming = _cut(info, whole)
    incoming[group.index].copy_(piece)
    group.all_to_all(outgoing, incoming)()
    return whole


def scatter(info: ParamInfo, whole: Tensor | None, source: int, piece: Tensor) -> None:
    """The reverse of `assemble`: fill each rank's `piece` from the whole tensor at one index of the shard group."""
    group = info.flat.shard_group
    received = torch.empty_like(piece, device=info.flat.device)
    nothing = [received[:0]] * group.size
    if whole is None:
        group.all_to_all(nothing, [received if peer == source else received[:0] for peer in range(group.size)])()
    else:
        outgoing = _cut(info, whole.contiguous())
        group.all_to_all(outgoing, nothing)()
        received = outgoing[source]
    piece.copy_(received)


def whole_master(info: ParamInfo) -> Tensor:
    whole = assemble(info, info.master_piece())
    assert whole is not None
    return whole


def _cut(info: ParamInfo, whole: Tensor) -> list[Tensor]:
    layout, values = info.flat.layout, whole.view(-1)
    return [values[layout.piece(info.index, peer).in_tensor] for peer in range(info.flat.shard_group.size)]
