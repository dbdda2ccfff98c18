"""Compact tokens keep the device's rules, and wait for it once in a forward pass."""

import contextlib
from unittest import mock

import pytest
import torch

import simulator
from device.cases import case, device, variants
from support.language import language_model, settings
from support.padded import COMPACT, compact_parity, distinct_tokens, padded
from support.training import close, masters, seeded, start
from truezero.errors import UsageError


def fused(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)


@variants("rows", {"groups": "groups"}, {"gaps": "gaps"})
@case
def test_the_numbers_are_those_of_the_padded_batch(rows):
    build = language_model("mistral", reentrant=False, sliding_window=4)
    assert compact_parity(build, rows) == {distinct_tokens(rows)}


@pytest.mark.usefixtures("only_simulated")
@case
def test_a_step_waits_for_the_device_once():
    engine, inputs = start(seeded(language_model()), settings(**COMPACT), fused), padded("groups", device=device())
    for _ in range(3):
        before = simulator.counts()["host waits"]
        engine.backward(engine(**inputs).loss)
        engine.step()
    assert simulator.counts()["host waits"] == before + 1


@case
def test_a_gradient_at_a_dropped_position_changes_no_weight_before_the_host_learns_of_it():
    engine, inputs = start(seeded(language_model()), settings(**COMPACT), fused), padded("groups", device=device())
    before = masters(engine.module)
    with pytest.raises(UsageError, match="Under remove_padding"):
        for _ in range(2):
            engine.backward(engine(inputs["input_ids"], inputs["attention_mask"]).logits.logsumexp(2).mean())
            engine.step()
    close(masters(engine.module), before, 0)


@case
def test_a_gradient_at_a_dropped_position_in_the_last_step_is_reported():
    engine, inputs = start(seeded(language_model()), settings(**COMPACT), fused), padded("groups", device=device())
    with mock.patch("truezero.log.warn_once") as warn, contextlib.suppress(UsageError):
        engine.backward(engine(inputs["input_ids"], inputs["attention_mask"]).logits.logsumexp(2).mean())
        engine.step()
        engine.save_checkpoint(".")
    assert any("Under remove_padding" in call.args[0] for call in warn.call_args_list)
