"""Ulysses: around attention, each rank trades its tokens of all heads for all tokens of its heads.

The model's own attention function then runs on whole sequences, with the model's own mask.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truezero.transforms.layout.token_layout import Attention
from truezero.transforms.sequence.exchange import Cut, even_bounds, exchange


class HeadShares(NamedTuple):
    """Which heads each rank gets. A key-value head goes to every rank that has one of its query heads."""

    queries: Cut
    keys: Cut
    # As `queries`, except with more ranks than heads. A spare rank then repeats the last head, so that all ranks run
    # the same operations, and its result is left out.
    results: Cut
    per_key: int

    @classmethod
    def of(cls, dim: int, heads: int, key_heads: int, ranks: int) -> "HeadShares":
        per_key, results = heads // key_heads, Cut.at(dim, even_bounds(heads, ranks))
        queries = Cut(dim, [min(start, heads - 1) for start in results.starts], results.stops)
        keys = Cut(dim, [at // per_key for at in queries.starts], [-(-at // per_key) for at in queries.stops])
        return cls(queries, keys, results, per_key)

    def aligned(self, keys: Tensor, place: int) -> Tensor:
        """Repeat this rank's keys or values if they serve unequal numbers of its query heads."""
        start, stop = self.queries.starts[place], self.queries.stops[place]
        if keys.shape[self.keys.dim] == 1 or (start % self.per_key == 0 and stop % self.per_key == 0):
            return keys
        wanted = [head // self.per_key - self.keys.starts[place] for head in range(start, stop)]
        return torch.cat([keys.narrow(self.keys.dim, head, 1) for head in wanted], self.keys.dim)


def to_heads(
    tensors: list[Tensor], shares: HeadShares, tokens: Cut, ranks: tuple[int, ...], place: int
) -> list[Tensor]:
    """From this rank's tokens of the query, key and value to its heads."""
    query, key, value = exchange(tensors, [shares.queries, shares.keys, shares.keys], [tokens] * 3, ranks, "heads")
    return [query, shares.aligned(key, place), shares.aligned(value, place)]


def to_tokens(result: Tensor, shares: HeadShares, tokens: Cut, ranks: tuple[int, ...], place: int) -> Tensor:
    result = result.narrow(shares.results.dim, 0, shares.results.stops[place] - shares.results.starts[place])
    return exchange([result], [tokens], [shares.results], ranks, "attention's result")[0]


def attend_to_own_heads(
    attention: Attention,
    tokens: Cut,
    ranks: tuple[int, ...],
    place: int,
    module: Any,
    query: Tensor,  # [batch, heads, own tokens, head size], as are the key and the value
    key: Tensor,
    value: Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    heads = query.shape[1]
    shares = HeadShares.of(2, heads, key.shape[1], len(ranks))
    moved = to_heads([each.transpose(1, 2) for each in (query, key, value)], shares, tokens, ranks, place)
    query, key, value = (each.transpose(1, 2) for each in moved)

    def own_heads(given: Any) -> Any:
        """Narrow an attention sink, mask or bias to this rank's heads."""
        if not isinstance(given, Tensor) or given.ndim not in (1, 4) or given.shape[min(given.ndim - 1, 1)] != heads:
            return given
        return given.narrow(min(given.ndim - 1, 1), shares.queries.starts[place], query.shape[1])

    kwargs = {name: given if name.startswith("cu_seq") else own_heads(given) for name, given in kwargs.items()}
    stand_in = _OwnHeads(module, query.shape[1] // key.shape[1], own_heads(getattr(module, "sinks", None)))
    result = attention(stand_in, query, key, value, *[own_heads(each) for each in args], **kwargs)[0]
    return to_tokens(result, shares, tokens, ranks, place)


class _OwnHeads:
    """The attention module, as it would be with only this rank's heads."""

    def __init__(self, module: nn.Module, per_key: int, sinks: Any) -> None:
        self._module, self.num_key_value_groups = module, per_key
        if sinks is not None:
            self.sinks = sinks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
