"""A linear layer cut into tiles, so that stage 3 need not gather all of a huge one at once."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truezero.errors import ArgumentError
from truezero.transforms.sequence.exchange import even_bounds
from truezero.zero import GatheredParameters


def partition_uniform(num_items: int, num_parts: int) -> list[int]:
    """The bounds of parts that are as equal as can be, the larger ones first."""
    return list(even_bounds(num_items, num_parts))


class TiledLinear(nn.Module):
    """Computes what `linear_cls` would. Its tiles are `linears[row][column]`, as in DeepSpeed's checkpoints."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        in_splits: int = 1,
        out_splits: int = 1,
        input_is_already_split: bool = False,
        combine_out_splits: bool = True,
        linear_cls: Callable[..., nn.Module] = nn.Linear,
        init_linear: nn.Linear | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        for name, splits, features in (("in", in_splits, in_features), ("out", out_splits, out_features)):
            if not 1 <= splits <= features:
                raise ArgumentError(f"{name}_splits is {splits}. Choose from 1 to {name}_features, {features}.")
        self.in_features, self.out_features, self.use_bias = in_features, out_features, bias
        self.in_splits, self.out_splits = in_splits, out_splits
        self.input_is_already_split, self.combine_out_splits = input_is_already_split, combine_out_splits
        self.in_parts = partition_uniform(in_features, in_splits)
        self.out_parts = partition_uniform(out_features, out_splits)
        self.linears: Any = nn.ModuleList(
            nn.ModuleList(
                linear_cls(right - left, bottom - top, bias=bias and right == in_features, **kwargs)
                for left, right in itertools.pairwise(self.in_parts)
            )
            for top, bottom in itertools.pairwise(self.out_parts)
        )
        if init_linear is not None:
            self.copy_params_from(init_linear)

    def forward(self, input_: Any) -> Any:
        inputs = input_ if self.in_splits > 1 else [input_]
        if self.in_splits > 1 and not self.input_is_already_split:
            sizes = [right - left for left, right in itertools.pairwise(self.in_parts)]
            inputs = self._split_global_input(input_, sizes)
        rows: list[Any] = [None] * self.out_splits
        for out_id, row in enumerate(self.linears):
            for in_id, (tile, part) in enumerate(zip(row, inputs, strict=True)):
                rows[out_id] = self._reduce_local_output(in_id, out_id, rows[out_id], tile(part))
        return self._combine_output_splits(rows) if self.combine_out_splits else rows

    # Subclasses override these three, under DeepSpeed's names.

    def _split_global_input(self, input: Any, split_sizes: list[int]) -> Any:
        return input.split(split_sizes, dim=-1)

    def _reduce_local_output(self, in_id: int, out_id: int, current_out: Any, new_out: Any) -> Any:
        return new_out if current_out is None else current_out + new_out

    def _combine_output_splits(self, outputs: Sequence[Any]) -> Any:
        return torch.cat(list(outputs), dim=-1)

    @torch.no_grad()
    def copy_params_from(self, other: nn.Linear) -> None:
        """Copy the weights of an untiled layer of the same shape. All ranks get rank 0's values."""
        if other.weight.shape != (self.out_features, self.in_features) or (other.bias is not None) != self.use_bias:
            raise ArgumentError(f"Cannot copy {other} into tiles of another shape or bias. Build both alike.")
        for row, (top, bottom) in zip(self.linears, itertools.pairwise(self.out_parts), strict=True):
            for tile, (left, right) in zip(row, itertools.pairwise(self.in_parts), strict=True):
                with GatheredParameters([*tile.parameters(), *other.parameters()], modifier_rank=0):
                    tile.weight.copy_(other.weight[top:bottom, left:right])
                    if tile.bias is not None:
                        tile.bias.copy_(other.bias[top:bottom])


class TiledLinearReturnBias(TiledLinear):
    """For layers that return their output and their bias apart, as Megatron-LM's do."""

    def _reduce_local_output(self, in_id: int, out_id: int, current_out: Any, new_out: Any) -> tuple[Tensor, Any]:
        (total, earlier_bias), (values, bias) = current_out or (None, None), new_out
        return super()._reduce_local_output(in_id, out_id, total, values), earlier_bias if bias is None else bias

    def _combine_output_splits(self, outputs: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        join, biases = super()._combine_output_splits, [bias for _, bias in outputs if bias is not None]
        return join([values for values, _ in outputs]), join(biases) if biases else None
