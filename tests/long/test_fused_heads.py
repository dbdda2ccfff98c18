"""A sequence group divides the tokens of a head that one autograd function computes."""

import importlib
import os
from unittest import mock

import pytest
from trl.kernels import ChunkedLogProbFunction
from trl.trainer.utils import add_fused_lm_head

from support.language import equals_one_process, language_model, settings
from support.pool import pooled

SPLIT = settings(sequence_parallel=2)


@pooled
def test_trls_head_scores_half_of_the_tokens_on_each_rank():
    def build():
        add_fused_lm_head(model := language_model()(), outputs=("log_probs", "entropy", "is_top1"))
        return model

    def loss(model, given):
        output = model(**given, fused_lm_head=True)
        return output.loss + output.log_probs.sum(1).diff().sigmoid().sum() + (output.entropy * ~output.is_top1).mean()

    def counting(ctx, hidden, weight, bias, *rest, forward=ChunkedLogProbFunction.forward):
        tokens.append(len(hidden))
        return forward(ctx, hidden, weight, bias, *rest)

    tokens, counting.__wrapped__ = [], ChunkedLogProbFunction.forward
    with mock.patch.object(ChunkedLogProbFunction, "forward", staticmethod(counting)):
        equals_one_process(build, SPLIT, loss=loss, steps=1)
    assert tokens[0] in (34, 35) and tokens[-1] == 69


@pytest.mark.slow
@pytest.mark.parametrize("items", [None, 50])
@pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="needs liger-kernel, triton and TRITON_INTERPRET=1")
@pooled
def test_ligers_loss_and_accuracy(items):
    llama = importlib.import_module("liger_kernel.transformers.model.llama")

    def build():
        model = language_model()()
        model.forward = llama.lce_forward.__get__(model)
        return model

    def loss(model, given):
        given["labels"][:2] = -100  # The first rank's tokens have no label.
        output = model(**given, num_items_in_batch=items, return_token_accuracy=True, skip_logits=True)
        return output.loss * (1 + output.token_accuracy)

    equals_one_process(build, SPLIT, loss=loss, steps=1)
