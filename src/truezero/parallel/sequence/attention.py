"""Ulysses: around attention, each rank trades its tokens of all heads for all tokens of its heads.

The model's own attention function then runs on whole sequences, with the model's own mask.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truezero.errors import UsageError
from truezero.intercept.patching import patched
from truezero.parallel.sequence.exchange import Cut, even_bounds, exchange
from truezero.parallel.sequence.slices import KEYWORD, Slicing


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


def intercepting_attention() -> contextlib.AbstractContextManager[None]:
    """transformers looks its attention function up at every call. Calls without our keyword go through unchanged."""
    interface = sys.modules["transformers.modeling_utils"].AttentionInterface
    look_up = interface.get_interface

    def get_interface(table: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return functools.partial(_attend, look_up(table, *args, **kwargs))

    return patched(interface, "get_interface", get_interface)


def _attend(attention: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    slicing = kwargs.pop(KEYWORD, None)
    if slicing is None:
        return attention(*args, **kwargs)
    if not isinstance(slicing, Slicing):
        return slicing(*args, **kwargs)  # The survey's stand-in.
    return _attend_to_own_heads(attention, slicing, *args, **kwargs)


def _attend_to_own_heads(
    attention: Callable[..., Any],
    slicing: Slicing,
    module: nn.Module,
    query: Tensor,  # [batch, heads, own tokens, head size], as are the key and the value
    key: Tensor,
    value: Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if not query.shape[2] == key.shape[2] == slicing.own_length:
        raise UsageError(
            f"{type(module).__name__} attends from {query.shape[2]} queries to {key.shape[2]} keys on a slice of "
            f"{slicing.own_length} tokens, which sequence_parallel cannot split. Turn it off for this model."
        )
    heads, place, tokens = query.shape[1], slicing.place, Cut.at(1, slicing.bounds)
    shares = HeadShares.of(2, heads, key.shape[1], len(slicing.ranks))
    moved = to_heads([each.transpose(1, 2) for each in (query, key, value)], shares, tokens, slicing.ranks, place)
    query, key, value = (each.transpose(1, 2) for each in moved)

    def own_heads(given: Any) -> Any:
        """Of a sink, a mask or a bias."""
        if not isinstance(given, Tensor) or given.ndim not in (1, 4) or given.shape[min(given.ndim - 1, 1)] != heads:
            return given
        return given.narrow(min(given.ndim - 1, 1), shares.queries.starts[place], query.shape[1])

    kwargs = {name: slicing.unsliced.get(name, given) for name, given in kwargs.items()}
    kwargs = {name: given if name.startswith("cu_seq") else own_heads(given) for name, given in kwargs.items()}
    stand_in = _OwnHeads(module, query.shape[1] // key.shape[1], own_heads(getattr(module, "sinks", None)))
    result = attention(stand_in, query, key, value, *[own_heads(each) for each in args], **kwargs)[0]
    return to_tokens(result, shares, tokens, slicing.ranks, place), None


class _OwnHeads:
    """The attention module, as it would be with only this rank's heads."""

    def __init__(self, module: nn.Module, per_key: int, sinks: Any) -> None:
        self._module, self.num_key_value_groups = module, per_key
        if sinks is not None:
            self.sinks = sinks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
