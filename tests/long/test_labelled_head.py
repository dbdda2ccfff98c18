"""Under `remove_padding`, the head computes only the tokens that have a label."""

from unittest import mock

import pytest
import torch
import transformers
from trl.kernels import ChunkedLogProbFunction
from trl.trainer import utils as trl_utils

import truezero
from support.language import equals_one_process, language_model, settings, text
from support.pool import pooled
from support.training import seeded, start

slow = pytest.mark.slow


def rows_of_the_head(action):
    """The rows of each forward product with the head's weight, apart from the one token that shows its dtype."""
    rows, linear = [], torch.nn.functional.linear

    def counting(inputs, weight, bias=None):
        result = linear(inputs, weight, bias)
        if result.shape[-1] == 61 and result.numel() > 61:
            rows.append(result.numel() // 61)
        return result

    with mock.patch.object(torch.nn.functional, "linear", counting):
        action()
    return rows


@pytest.mark.parametrize(
    ("family", "layout", "more"),
    [
        ("llama", "right padded", {}),
        pytest.param("gemma2", "left padded", {"chunked_loss": 7}, marks=slow),
        pytest.param("llama", "right padded", {"sequence_parallel": 2}, marks=slow),
    ],
)
@pooled
def test_the_head_skips_tokens_with_no_label(family, layout, more):
    engine = equals_one_process(language_model(family), settings(remove_padding=True, **more), layout)
    given = text(0, 0, layout)
    assert 0 < sum(rows_of_the_head(lambda: engine(**given))) <= (given["labels"] != -100).sum()


@pooled
def test_logits_are_right_and_a_script_that_always_reads_them_gets_them_at_once():
    def loss(model, given):
        output = model(**given)
        return output.loss + output.logits.square().mean()

    engine = equals_one_process(language_model(), settings(remove_padding=True), loss=loss, steps=3)
    assert rows_of_the_head(lambda: loss(engine, text(0, 0))) == [3 * 24]


@slow
@pooled
def test_a_rank_with_no_label():
    def loss(model, given):
        given["labels"][:] = given["labels"] if given["labels"][0, 13] != -100 else -100
        return model(**given, num_items_in_batch=10).loss

    equals_one_process(language_model(), settings(remove_padding=True), loss=loss)


@slow
@pooled
def test_a_loss_of_the_scripts_gets_the_tokens_with_no_label_too():
    @truezero.tokenwise
    def with_z_loss(logits, labels, **options):
        own = transformers.loss.loss_utils.ForCausalLMLoss(logits, labels, **options)
        return own + logits.logsumexp(-1).square().sum() / options["num_items_in_batch"]

    def build():
        (model := language_model()()).loss_function = with_z_loss
        return model

    config = settings(remove_padding=True, chunked_loss=9)
    equals_one_process(build, config, loss=lambda model, given: model(**given, num_items_in_batch=300).loss)


@pooled
def test_trls_fused_head_scores_only_labelled_tokens_until_the_engine_is_gone():
    trl_utils.add_fused_lm_head(model := seeded(language_model()))
    given = text(0, 0, "right padded") | {"fused_lm_head": True}
    with mock.patch.object(ChunkedLogProbFunction, "apply", wraps=ChunkedLogProbFunction.apply) as apply:
        engine = start(model, settings(2, remove_padding=True))
        got = engine(**given).log_probs
        engine.destroy()
        torch.testing.assert_close(got, model(**given).log_probs)
    assert [len(call.args[0]) for call in apply.call_args_list] == [(given["labels"] != -100).sum(), 3 * 23]
