"""`fast` leaves out what would stop a script that runs without it."""

import pytest
import torch

from support.language import language_model, lengths_seen, settings
from support.padded import distinct_tokens, last_mlp, padded
from support.pool import pooled
from support.training import seeded, start
from truezero.errors import ConfigError


@pytest.mark.parametrize("has_graph", [False, True])
@pooled
def test_a_decoding_loop_of_the_scripts_gets_its_cache(has_graph):
    @torch.set_grad_enabled(has_graph)
    def second_logits(model):
        prompts = padded(["..ab", "..ab", "cdef"])
        first = model(prompts["input_ids"], prompts["attention_mask"], use_cache=has_graph or None)
        mask = torch.nn.functional.pad(prompts["attention_mask"], (0, 1), value=1)
        return model(first.logits[:, -1:].argmax(-1), mask, past_key_values=first.past_key_values).logits

    build = language_model(use_cache=True)
    engine = start(seeded(build), settings(fast=True))
    torch.testing.assert_close(second_logits(engine), second_logits(seeded(build)))


@pooled
def test_a_reference_pass_with_padding_on_the_right_stays_compact():
    engine = start(seeded(language_model(use_cache=True)), settings(fast=True, balance_tokens=False), None)
    batch, seen = padded("pairs"), lengths_seen(last_mlp(engine.module))
    with torch.no_grad():
        engine(batch["input_ids"], batch["attention_mask"])
    assert seen == [distinct_tokens("pairs")]


@pooled
def test_a_pass_that_is_repeated_with_a_graph_draws_the_same_masks():
    def logits(has_graph):
        torch.manual_seed(1)
        with torch.set_grad_enabled(has_graph):
            return engine(batch["input_ids"], batch["attention_mask"]).logits

    engine = start(seeded(language_model(use_cache=True, attention_dropout=0.3)), settings(2, fast=True))
    batch = padded(["..ab", "cdef"])
    torch.testing.assert_close(logits(False), logits(True))


@pooled
def test_balance_is_refused_by_name_where_the_script_slices_its_sequences():
    with pytest.raises(ConfigError, match=r"balance_tokens cannot be used.*slices"):
        start(seeded(language_model()), settings(balance_tokens=True) | {"sequence_parallel_size": 2})
