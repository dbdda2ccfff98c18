"""`deepspeed.sequence.layer`: Ulysses attention for a model of the script's own, which slices its data itself."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.runtime import runtime
from truezero.transforms.sequence.attention import HeadShares, to_heads, to_tokens
from truezero.transforms.sequence.exchange import Cut
from truezero.transforms.sequence.groups import groups

__all__ = ["DistributedAttention"]


class DistributedAttention(nn.Module):
    """Calls `local_attention` with all tokens of this rank's heads. Heads and tokens may both divide unevenly.

    `scatter_idx` is the dimension of the heads. `batch_dim_idx` gives the tokens', so `gather_idx` has no effect.
    Nor have `sp_stream`, `num_kv_heads` and `validate_shards`.
    """

    def __init__(
        self,
        local_attention: Callable[..., Tensor],
        sequence_process_group: Any,
        scatter_idx: int = 2,
        gather_idx: int = 0,
        sp_stream: Any = None,
        num_kv_heads: int | None = None,
        validate_shards: bool = False,
    ) -> None:
        super().__init__()
        self.local_attn, self.scatter_idx, self.gather_idx = local_attention, scatter_idx, gather_idx
        runtime.connect()
        self._ranks = groups.adopt(sequence_process_group or dist.group.WORLD)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch_dim_idx: int,
        rotary_pos_emb: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Tensors are `[batch, tokens, heads, size]` or `[tokens, batch, heads, size]`, as `batch_dim_idx` says."""
        ranks, heads = self._ranks, self.scatter_idx
        place, tokens = ranks.index(runtime.world.rank), self._tokens(query, 1 - batch_dim_idx)
        shares = HeadShares.of(heads, query.shape[heads], key.shape[heads], len(ranks))
        query, key, value = to_heads([query, key, value], shares, tokens, ranks, place)
        if rotary_pos_emb is not None:
            cos, sin = (each.transpose(0, 1) for each in rotary_pos_emb)
            query, key = _rotated(query, cos, sin), _rotated(key, cos, sin)
        result = self.local_attn(query, key, value, *args, **kwargs)
        by_head = result if result.ndim == query.ndim else result.unflatten(heads, (query.shape[heads], -1))
        joined = to_tokens(by_head, shares, tokens, ranks, place)
        return joined if result.ndim == query.ndim else joined.flatten(heads)

    @torch_private.never_compiled
    def _tokens(self, query: Tensor, dim: int) -> Cut:
        lengths = groups.meet(self._ranks, "calling DistributedAttention", query.shape[dim])
        return Cut.at(dim, (0, *itertools.accumulate(lengths)))


def _rotated(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of the first `cos.shape[-1]` features, with halves as pairs."""
    turning, rest = values.tensor_split([cos.shape[-1]], -1)
    first, second = turning.chunk(2, -1)
    return torch.cat([turning * cos + torch.cat([-second, first], -1) * sin, rest], -1)
