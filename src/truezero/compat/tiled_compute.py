"""The tiling functions of DeepSpeed's `ulysses_sp`, which frameworks patch into their models.

Each tile is one of torch's checkpoints. So dropout masks repeat, any later factor reaches every gradient, and
`compute_params` is not needed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truezero.errors import ArgumentError
from truezero.parallel.tiles import checkpointed_tiles

__all__ = ["TiledFusedLogitsLoss", "TiledMLP", "sequence_tiled_compute"]


class TiledMLP:
    @staticmethod
    def apply(fn: Callable[..., Tensor], self: Any, x: Tensor, shards: int, compute_params: Any = None) -> Tensor:
        """`fn(self, x)`, for `x` of `[batch, tokens, width]` or `[tokens, width]`."""
        return torch.cat(checkpointed_tiles(lambda tile: fn(self, tile.contiguous()), [x.chunk(shards, -2)]), -2)


class TiledFusedLogitsLoss:
    @staticmethod
    def apply(
        fn: Callable[..., Tensor],
        self: Any,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        shards: int,
        compute_params: Any = None,
        output_reduction: str = "sum",
    ) -> Tensor:
        """`fn(self, x, y)`, or `fn(self, x, y, mask)`, on tiles of the flattened tokens."""
        inputs = [each.flatten(0, 1) for each in (x, y, mask) if each is not None]
        losses = checkpointed_tiles(lambda *tile: fn(self, *tile), [each.chunk(shards) for each in inputs])
        counted = (inputs[1] != -100) & (True if mask is None else inputs[2].bool())
        return _reduced(losses, counted.chunk(shards), output_reduction)


def sequence_tiled_compute(
    fn: Callable[..., Tensor],
    seqlen: int,
    shards: int,
    kwargs_to_shard: dict[str, Tensor],
    kwargs_to_pass: dict[str, Any],
    grad_requiring_tensor_key: str,
    compute_params: Any = None,
    output_unshard_dimension: int = 1,
    output_reduction: str | None = "mean",
) -> Tensor:
    """`fn(**kwargs_to_shard, **kwargs_to_pass)`, with the former cut along dimension 1. Results are joined along
    `output_unshard_dimension`, where 0 is for a loss."""

    def of_tile(*tiles: Tensor) -> Tensor:
        return fn(**dict(zip(kwargs_to_shard, map(Tensor.contiguous, tiles), strict=True)), **kwargs_to_pass)

    results = checkpointed_tiles(of_tile, [each.chunk(shards, 1) for each in kwargs_to_shard.values()])
    if results[0].ndim or output_reduction is None:
        joined = torch.cat(list(map(torch.atleast_1d, results)), output_unshard_dimension if results[0].ndim else 0)
        return joined if output_reduction is None else getattr(joined, _checked(output_reduction))()
    tokens = kwargs_to_shard[grad_requiring_tensor_key]
    labels = next((each for name, each in kwargs_to_shard.items() if name.endswith("labels")), None)
    counted = tokens.new_ones(tokens.shape[:2]) if labels is None else labels != -100
    return _reduced(results, counted.chunk(shards, 1), output_reduction)


def _reduced(losses: list[Tensor], counted: Sequence[Tensor], reduction: str) -> Tensor:
    """A mean weighs each tile by its labelled tokens. One with none has a mean of NaN, and adds nothing."""
    stacked = torch.stack(losses).flatten()
    if _checked(reduction) == "sum":
        return stacked.sum()
    counts = torch.stack([each.sum(dtype=torch.float32) for each in counted])
    return (torch.where(counts > 0, stacked, 0.0) * counts).sum() / counts.sum().clamp(min=1)


def _checked(reduction: str) -> str:
    if reduction not in ("sum", "mean"):
        raise ArgumentError(f'output_reduction is {reduction!r}. Use "sum" or "mean".')
    return reduction
