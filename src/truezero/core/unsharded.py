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
        # The all-gather that is filling it.
        self.transfer: Transfer | None = None

    def wait(self) -> None:
        if self.transfer:
            self.transfer.finish()
            self.transfer = None

    def make_views(self) -> list[Tensor]:
        """Made on demand, since a rank that gathers only for the others' sake never needs them."""
        if not self.views:
            with torch_private.unobserved():
                self.views = [self.new_view(index) for index in range(len(self._shapes))]
        return self.views

    def new_view(self, index: int) -> Tensor:
        """It has a storage object of its own, so that saving or copying a parameter does not take the flat along."""
        span, size = self._layout.span(index), self.data.itemsize
        own_storage = torch_private.part_of_storage(self.data.untyped_storage(), span.start * size, span.stop * size)
        return self.data.new_empty(0).set_(own_storage, 0, self._shapes[index])  # type: ignore[call-overload]

    def as_quantized(self, index: int) -> Tensor:
        """What a quantised all-gather gives for a parameter, worked out from these exact values."""
        span = self._layout.span(index)
        blocks = self.data[span.start : span.stop + -span.stop % quantize.BLOCK]
        values = quantize.from_int8(quantize.to_int8(blocks)).to(self.data.dtype)
        return values[: span.stop - span.start].view(self._shapes[index])
