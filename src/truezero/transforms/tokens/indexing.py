"""Copies a token to the rows that share it. A prompt may serve many rows, so its gradients are added in fp32."""

from typing import Any

import torch
from torch import Tensor


class Gather(torch.autograd.Function):
    """`values[index]`"""

    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.count = values.shape[0]
        return values.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return summed_by_index(gradient, ctx.saved_tensors[0], ctx.count), None


def summed_by_index(values: Tensor, index: Tensor, count: int) -> Tensor:
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return wide.new_zeros(count, *wide.shape[1:]).index_add_(0, index, wide).to(values.dtype)
