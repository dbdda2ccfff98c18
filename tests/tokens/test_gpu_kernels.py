"""What the variable-length kernels of GPUs are given, tried on stand-ins that do what their documents say."""

import inspect
import itertools
from unittest import mock

import pytest
import torch
from torch.nn.attention import varlen
from transformers.integrations import flash_attention

from support.language import language_model
from support.padded import compact_parity, distinct_tokens
from support.pool import pooled
from truezero.transforms.tokens import kernels


def windowed(query, key, value, scale, left):
    """`[tokens, heads, head size]`. The last query sees the last key, and `left` keys before it, or all if -1."""
    distance = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    mask = (distance >= 0) & ((distance <= left) | (left < 0))
    by_head = (each.transpose(0, 1)[None] for each in (query, key, value))
    result = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True)
    return result[0].transpose(0, 1)


def by_segment(query, key, value, query_bounds, key_bounds, most_queries, most_keys, scale, left):
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and type(most_queries) is type(most_keys) is int
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    assert 0 < query_bounds.diff().min() <= query_bounds.diff().max() <= most_queries
    assert key_bounds.diff().max() <= most_keys and all(each.stride(-1) == 1 for each in (query, key, value))
    spans = zip(
        *(itertools.starmap(slice, itertools.pairwise(each)) for each in (query_bounds, key_bounds)), strict=True
    )
    return torch.cat([windowed(query[own], key[path], value[path], scale, left) for own, path in spans])


@pytest.mark.parametrize("window", [None, 4])
@pooled(ranks=1)
def test_torchs_varlen_attn(window):
    signature = inspect.signature(varlen.varlen_attn)

    def stand_in(*args, **kwargs):
        signature.bind(*args, **kwargs)
        assert kwargs["window_size"][1] == 0 and kwargs.get("enable_gqa", "enable_gqa" not in signature.parameters)
        return by_segment(*args, kwargs["scale"], kwargs["window_size"][0])

    with (
        mock.patch.object(kernels, "has_varlen_kernel", return_value=True),
        mock.patch.object(varlen, "varlen_attn", side_effect=stand_in) as kernel,
    ):
        assert compact_parity(language_model("mistral", sliding_window=window), "groups") == {distinct_tokens("groups")}
    assert len(kernel.call_args.args[0]) == distinct_tokens("groups")


@pytest.mark.parametrize("window", [None, 4])
@pooled(ranks=1)
def test_flash_attention(window):
    def stand_in(query, key, value, mask, *, softmax_scale, sliding_window, is_causal, **given):
        assert is_causal
        options = softmax_scale, (sliding_window or 0) - 1
        if "cu_seq_lens_q" in given:
            assert mask is None and len(query) == 1
            lengths.append(query.shape[1])
            names = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
            return by_segment(query[0], key[0], value[0], *map(given.get, names), *options)[None]
        result = torch.zeros_like(query)
        for row, real in enumerate(mask):
            result[row, real] = windowed(query[row, real], key[row, real], value[row, real], *options)
        return result

    def build():
        (model := language_model("mistral", sliding_window=window)()).config._attn_implementation = "flash_attention_2"
        return model

    lengths = []
    with mock.patch.object(flash_attention, "_flash_attention_forward", stand_in):
        assert compact_parity(build, "groups") == {distinct_tokens("groups")}
    assert lengths[-1] == distinct_tokens("groups")
