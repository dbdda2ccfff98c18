"""Carries a 16-bit write into an fp32 master, and gives the master its low bits back when the write is undone.

Scripts swap an average in for an evaluation, add noise, or merge an adapter, and then put things back. If the master
simply took the 16-bit values each time, it would lose every update that is smaller than their rounding.
"""

import torch
from torch import Tensor

from truezero.core.flat_param import ParamInfo

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class LowBits:
    """The history of this rank's piece of one parameter since the last update. The `WriteTracker` owns it."""

    def __init__(self, info: ParamInfo) -> None:
        self._info = info
        # The master before the writes, while it differs from that.
        self._original: Tensor | None = None
        # The weights when a pass last used a write that was not yet committed.
        self._interim: Tensor | None = None

    def note_use(self, now: Tensor) -> None:
        """Remember an uncommitted write that a pass uses, so that the commit can recognise `(w + e) - e`."""
        before = self._before().to(now.device, now.dtype)
        last = before if self._interim is None else self._interim
        # A later pass may see the write undone already, so the furthest value is the one to keep.
        self._interim = torch.where((now - before).abs() > (last - before).abs(), now, last)

    def is_undone(self, values: Tensor) -> bool | None:
        """Whether `values` are what `(w + e) - e` leaves in 16 bits. None if this rank has seen no `w + e`."""
        if (self._original is None and self._interim is None) or not values.is_floating_point() or not values.numel():
            return None
        before = self._before().to(values.device, values.dtype).float()
        middle = self._info.master_piece() if self._interim is None else self._interim
        middle, now, limits = middle.to(values.device, values.dtype).float(), values.float(), torch.finfo(values.dtype)
        gap, change = (now - before).abs(), (middle - before).norm()
        if not change and not gap.any():
            return None
        within_rounding = (gap <= limits.eps * (middle.abs() + now.abs() + 2 * limits.tiny) / 2).all()
        return bool(within_rounding & (gap.norm() <= torch.minimum(change / 2, limits.eps * before.norm())))

    def write(self, master: Tensor, values: Tensor, *, is_undone: bool) -> None:
        """`master` is this rank's piece. An element with its former 16-bit value keeps, or regains, its low bits."""
        values, self._interim = values.to(master.device), None
        if master.dtype == values.dtype or values.element_size() not in _BITS:
            master.copy_(values)
            return
        original = master.clone() if self._original is None else self._original.to(master.device)
        if is_undone:
            master.copy_(original)
        else:
            bits, new = _BITS[values.element_size()], values
            for earlier in (original, master):
                new = torch.where(earlier.to(values.dtype).view(bits) == values.view(bits), earlier, new)
            master.copy_(new)
        self._original = None if torch.equal(master, original) else original

    def write_wide(self, master: Tensor, values: Tensor) -> None:
        """As `write`, for `values` in the master's dtype."""
        narrow, values, self._interim = self._info.flat.dtype, values.to(master.device), None
        if master.dtype == narrow:
            master.copy_(values)
            return
        original = self._before().to(master.device, copy=True)
        restored = torch.where(original.to(narrow) == values, original, values)
        master.copy_(torch.where(master.to(narrow) == values, master, restored))
        self._original = None if torch.equal(master, original) else original

    def _before(self) -> Tensor:
        return self._info.master_piece() if self._original is None else self._original
