"""The tiling functions of DeepSpeed's `ulysses_sp`, which frameworks patch into their models.

Each tile is one of torch's checkpoints. So dropout masks repeat, scaling the loss afterwards scales every gradient, and
`compute_params` is not needed.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truezero.errors import ArgumentError
from truezero.transforms.tiles import checkpointed_tiles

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
        counted = (inputs[1] != -100) & (True if mask is None else inputs[2].bool())
        pieces = [each.chunk(shards) for each in inputs]
        return _reduced(lambda *tile: fn(self, *tile), pieces, counted.chunk(shards), output_reduction, x)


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

    pieces = [each.chunk(shards, 1) for each in kwargs_to_shard.values()]
    if output_unshard_dimension or output_reduction is None:
        results = checkpointed_tiles(of_tile, pieces)
        joined = torch.cat(list(map(torch.atleast_1d, results)), output_unshard_dimension if results[0].ndim else 0)
        return joined if output_reduction is None else getattr(joined, _checked(output_reduction))()
    tokens = kwargs_to_shard[grad_requiring_tensor_key]
    labels = next((each for name, each in kwargs_to_shard.items() if name.endswith("labels")), None)
    counted = tokens.new_ones(tokens.shape[:2]) if labels is None else labels != -100
    return _reduced(of_tile, pieces, counted.chunk(shards, 1), output_reduction, tokens)


def _reduced(
    loss_of: Callable[..., Tensor], pieces: list[Any], counted: Sequence[Tensor], reduction: str, source: Tensor
) -> Tensor:
    """A mean weighs each tile by its labelled tokens. A tile with none is not run, since it would divide by zero."""
    if _checked(reduction) == "sum":
        return torch.stack([loss.sum() for loss in checkpointed_tiles(loss_of, pieces)]).sum()
    counts = torch.stack([each.count_nonzero() for each in counted]).tolist()
    losses = checkpointed_tiles(loss_of, [list(itertools.compress(tiles, counts)) for tiles in pieces])
    shares = [loss.mean() * (count / sum(counts)) for loss, count in zip(losses, filter(None, counts), strict=True)]
    return torch.stack(shares).sum() if shares else source[:0].sum()


def _checked(reduction: str) -> str:
    if reduction not in ("sum", "mean"):
        raise ArgumentError(f'output_reduction is {reduction!r}. Use "sum" or "mean".')
    return reduction
