"""Attention over groups of heads gives the numbers of one call."""

from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support.language import equals_one_process, language_model, settings
from support.pool import pooled
from truezero.transforms import tiled_attention


@pytest.mark.parametrize(("heads", "key_heads"), [(8, 8), (12, 6), (6, 1), (4, 2), (1, 1)])
@pytest.mark.parametrize("bias_shape", [None, (5, 5), (2, 1, 5, 5), "for each head"])
def test_groups_give_the_result_and_gradients_of_one_call(heads, key_heads, bias_shape):
    torch.manual_seed(0)
    shapes = [(2, count, 5, 4) for count in (heads, key_heads, key_heads)]
    shapes += [(heads, 5, 5) if bias_shape == "for each head" else bias_shape] * bool(bias_shape)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def run(attention):
        result = attention(*inputs, is_causal=not bias_shape, scale=0.3, enable_gqa=True)
        return result, torch.autograd.grad(result.square().sum(), inputs)

    torch.testing.assert_close(run(tiled_attention.attend_in_groups), run(scaled_dot_product_attention))


@pooled
def test_a_checkpointed_model_on_many_tiles_equals_one_process():
    with mock.patch.object(tiled_attention, "attend_in_groups", wraps=tiled_attention.attend_in_groups) as in_groups:
        equals_one_process(language_model(reentrant=False), settings(tiled_mlp=2), steps=1)
    assert in_groups.called
