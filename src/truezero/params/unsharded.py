"""The result of an all-gather."""

import enum
from collections.abc import Sequence

import torch
from torch import Tensor

from truezero import torch_private
from truezero.distributed import quantize
from truezero.distributed.transfer import Transfer
from truezero.plan.layout import Layout


class Precision(enum.IntEnum):
    """Whether gathered weights have been through qwZ's int8."""

    QUANTIZED = 0
    EXACT = 1


class UnshardedBuffer:
    """All of a flat's weights in the dtype of computation, and one view for each parameter."""

    def __init__(self, data: Tensor, layout: Layout, shapes: Sequence[torch.Size], precision: Precision) -> None:
        self.data, self.precision = data, precision
        # The master's version that the values come from.
        self.version = 0
        self.views: list[Tensor] = []
        self._layout, self._shapes = layout, shapes
        self._transfer: Transfer | None = None

    def fill_from(self, transfer: Transfer, version: int) -> None:
        self._transfer, self.version = transfer, version

    def wait(self) -> None:
        if self._transfer:
            self._transfer.finish()
            self._transfer = None

    def make_views(self) -> list[Tensor]:
        """Made on demand, since a rank that gathers only for the others' sake never needs them."""
        if not self.views:
            with torch_private.unobserved():
                self.views = [self._view(index) for index in range(len(self._shapes))]
        return self.views

    def _view(self, index: int) -> Tensor:
        """It has a storage object of its own, so that saving or copying a parameter does not take the flat along."""
        span, size = self._layout.span(index), self.data.itemsize
        own_storage = self.data.untyped_storage()[span.start * size : span.stop * size]
        return self.data.new_empty(0).set_(own_storage, 0, self._shapes[index])  # type: ignore[call-overload]

    def replace_moved_views(self) -> dict[int, Tensor]:
        """Replace the views whose storage has left the buffer, keeping their values, and return the old ones.

        `share_memory_` moves a storage, and sending a tensor to another process calls it.
        """
        moved = {}
        for index, view in enumerate(self.views if self.data.is_cpu else ()):
            expected = self.data.data_ptr() + self._layout.offsets[index] * self.data.itemsize
            if view.data_ptr() != expected and view.numel():
                with torch_private.unobserved():
                    moved[index], self.views[index] = view, self._view(index).copy_(view)
        return moved

    def as_quantized(self, index: int) -> Tensor:
        """What a quantised all-gather gives for a parameter, worked out from these exact values."""
        span = self._layout.span(index)
        blocks = self.data[span.start : span.stop + -span.stop % quantize.BLOCK]
        values = quantize.from_int8(quantize.to_int8(blocks)).to(self.data.dtype)
        return values[: span.stop - span.start].view(self._shapes[index])
