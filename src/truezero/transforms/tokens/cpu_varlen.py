"""`varlen_attn` for CPUs. It is one operator that reads its bounds from tensors, so one graph serves all lengths."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from truezero import torch_private


def causal_bias(queries: int, keys: int, window: int, like: Tensor) -> Tensor:
    """The additive mask of queries that are the last of the keys."""
    hidden = like.new_full((queries, keys), -torch.inf)
    bias = hidden.triu(keys - queries + 1)
    return bias + hidden.tril_(keys - queries - window) if 0 < window < keys else bias


def _segments(
    query_bounds: Tensor, key_bounds: Tensor, window: int, like: Tensor
) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """Each segment's queries and keys, and the kernel's options for it."""
    pairs = (itertools.pairwise(each.tolist()) for each in (query_bounds, key_bounds))
    for (start, stop), (first, last) in zip(*pairs, strict=True):
        queries, keys = stop - start, last - first
        is_causal = queries == keys and not 0 < window < keys
        bias = None if is_causal else causal_bias(queries, keys, window, like)
        yield slice(start, stop), slice(first, last), {"dropout_p": 0.0, "is_causal": is_causal, "attn_mask": bias}


def _by_head(*tensors: Tensor) -> list[Tensor]:
    """`[1, heads, tokens, ...]`. The kernel assumes that the last dimension is dense."""
    return [(each if each.stride(-1) == 1 else each.contiguous()).transpose(0, 1).unsqueeze(0) for each in tensors]


def _joined(results: list[tuple[Tensor, ...]]) -> list[Tensor]:
    return [torch.cat([each[0].transpose(0, 1) for each in parts]).contiguous() for parts in zip(*results, strict=True)]


@torch.library.custom_op("truezero::cpu_varlen", mutates_args=())
def cpu_varlen(
    query: Tensor,  # [tokens, heads, head size], as are the key and the value
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    window: int,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Causal attention within each segment. Also returns the log-sum-exp of the scores."""
    query, key, value = _by_head(query, key, value)
    attend = torch_private.cpu_attention
    results = [
        attend(query[:, :, own], key[:, :, path], value[:, :, path], scale=scale, **options)
        for own, path, options in _segments(query_bounds, key_bounds, window, query)
    ]
    result, log_sums = _joined(results)
    return result, log_sums


@torch.library.custom_op("truezero::cpu_varlen_backward", mutates_args=())
def _gradients(tensors: list[Tensor], window: int, scale: float | None) -> list[Tensor]:
    gradient, query, key, value, result, log_sums = _by_head(*tensors[:6])
    differentiate, results = torch_private.cpu_attention_backward, []
    for own, path, options in _segments(tensors[6], tensors[7], window, query):
        given = (gradient[:, :, own], query[:, :, own], key[:, :, path], value[:, :, path])
        results.append(differentiate(*given, result[:, :, own], log_sums[:, :, own], scale=scale, **options))
    return _joined(results)


@cpu_varlen.register_fake
def _empty_results(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide)


@_gradients.register_fake
def _empty_gradients(tensors: list[Tensor], *others: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tensors[1:4]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, gradient: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients([gradient, *ctx.saved_tensors], *ctx.options), None, None, None, None


cpu_varlen.register_autograd(_backward, setup_context=_save)
