"""Carries a 16-bit write into an fp32 master, and gives the master its low bits back when the write is undone.

Scripts swap an average in for an evaluation, add noise, or merge an adapter, and then put things back. If the master
simply took the 16-bit values each time, it would lose every update that is smaller than their rounding.
"""

import torch
from torch import Tensor

from truezero import torch_private
from truezero.params.flat_param import FlatParam, ParamInfo

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def note_interim(flat: FlatParam) -> None:
    """Remember an uncommitted write that a pass uses, so that the step can recognise `(w + e) - e`.

    Only persistent weights need this. The others are committed when their buffer is dropped.
    """
    if not flat.placement.persistent or not flat.is_unsharded:
        return
    for info in flat.infos if flat.master.dtype != flat.dtype else ():
        writes, param = info.writes, info.param
        if param is not None and (writes.handed_out or torch_private.version_of(param) != writes.committed_version):
            with torch_private.unobserved():
                now = flat.bound_buffer.views[info.index].view(-1)[info.piece.in_tensor]
                before = _original(info).to(now.device, now.dtype)
                last = before if writes.interim is None else writes.interim
                # A later pass may see the write undone already, so the furthest value is the one to keep.
                writes.interim = torch.where((now - before).abs() > (last - before).abs(), now, last)


def undone_by_arithmetic(info: ParamInfo, values: Tensor) -> bool | None:
    """Whether this rank's piece is what `(w + e) - e` leaves in 16 bits. None if it has seen no `w + e`."""
    writes = info.writes
    if (writes.original is None and writes.interim is None) or not values.is_floating_point() or not values.numel():
        return None
    before = _original(info).to(values.device, values.dtype).float()
    middle = info.master_piece() if writes.interim is None else writes.interim
    middle, now, limits = middle.to(values.device, values.dtype).float(), values.float(), torch.finfo(values.dtype)
    gap, change = (now - before).abs(), (middle - before).norm()
    if not change and not gap.any():
        return None
    within_rounding = (gap <= limits.eps * (middle.abs() + now.abs() + 2 * limits.tiny) / 2).all()
    return bool(within_rounding & (gap.norm() <= torch.minimum(change / 2, limits.eps * before.norm())))


def write_piece(info: ParamInfo, master: Tensor, values: Tensor, *, undone: bool) -> None:
    """`master` is this rank's piece. An element that has its former 16-bit value keeps, or regains, its low bits."""
    writes, values = info.writes, values.to(master.device)
    writes.interim = None
    if master.dtype == values.dtype or values.element_size() not in _BITS:
        master.copy_(values)
        return
    original = master.clone() if writes.original is None else writes.original.to(master.device)
    if undone:
        master.copy_(original)
    else:
        bits, new = _BITS[values.element_size()], values
        for earlier in (original, master):
            new = torch.where(earlier.to(values.dtype).view(bits) == values.view(bits), earlier, new)
        master.copy_(new)
    writes.original = None if torch.equal(master, original) else original


def write_wide_piece(info: ParamInfo, master: Tensor, values: Tensor) -> Tensor | None:
    """As `write_piece`, for `values` in the master's dtype. Returns the new `original`."""
    original, values = _original(info).to(master.device, copy=True), values.to(master.device)
    restored = torch.where(original.to(info.flat.dtype) == values, original, values)
    master.copy_(torch.where(master.to(info.flat.dtype) == values, master, restored))
    return None if torch.equal(master, original) else original


def _original(info: ParamInfo) -> Tensor:
    return info.master_piece() if info.writes.original is None else info.writes.original
