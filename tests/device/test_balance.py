"""Rows that travel keep the device's rules, and add no wait to the one that reads the batch."""

import pytest
import torch
import torch.distributed as dist

import simulator
from device.cases import case, variants
from support.balance import BALANCED, HOME_TOKENS, lopsided, tokens_computed, usual_loss
from support.language import language_model, settings
from support.training import parity, seeded, start, train

LLAMA = language_model(reentrant=False, tie_word_embeddings=True)


@variants("stage", {"3": 3}, {"1": 1})
@case(ranks=3)
def test_a_step_together_and_one_that_a_rank_skips(stage):
    def loss_of(model, rank, step):
        loss = usual_loss(model, rank, step)
        return loss.detach().requires_grad_() if rank == step == 1 else loss

    parity(LLAMA, settings(stage, **BALANCED), loss_of, steps=2)


@pytest.mark.slow
@pytest.mark.usefixtures("only_simulated")
@case
def test_a_step_waits_for_the_device_once():
    engine = start(seeded(LLAMA), settings(**BALANCED), lambda model: torch.optim.AdamW(model.parameters(), fused=True))
    train(engine, range(2), usual_loss)
    inputs, counts = lopsided(engine, dist.get_rank(), 0), tokens_computed(engine)
    del inputs["labels"]
    before = simulator.counts()["host waits"]
    engine.backward((engine(**inputs).logits.mean(2) * inputs["attention_mask"]).mean())
    engine.step()
    assert simulator.counts()["host waits"] == before + 1 and counts != [HOME_TOKENS[dist.get_rank()]]
