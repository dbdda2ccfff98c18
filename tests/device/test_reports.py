"""Reports on a device: no host wait in other steps, and an out-of-memory error whose advice makes the job fit."""

import gc
import json
import re

import pytest
import torch
import transformers

import simulator
from device.cases import case, device, variants
from device.test_budget import capped
from device.test_no_waits import fused
from support.training import Stack, batch, config, seeded, start


@pytest.mark.usefixtures("only_simulated")
@case
def test_only_a_reported_step_waits_for_the_device():
    engine, inputs, waits = (
        start(seeded(Stack), config(3) | {"steps_per_print": 4}, fused),
        batch(0, 0).to(device()),
        [],
    )
    for _ in range(8):
        before = simulator.counts().get("host waits", 0)
        engine.backward(engine(inputs).square().mean())
        engine.step()
        waits.append(simulator.counts().get("host waits", 0) - before)
    assert [bool(count) for count in waits[3:]] == [True, False, False, False, True]


def train_llama(settings, sizes, checkpointing=False):
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 8, "num_attention_heads": 2} | sizes
    length = shape.pop("length")
    model = seeded(lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, use_cache=False)))
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    engine = start(model, settings, fused)
    tokens = torch.zeros(engine.train_micro_batch_size_per_gpu(), length, dtype=torch.long, device=device())
    try:
        for _ in range(2 * engine.gradient_accumulation_steps()):
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            engine.step()
    finally:
        engine.destroy()


def following(advice, settings):
    """The config as a user would edit it, and whether to checkpoint."""
    for name, block in re.findall(r'"(zero_optimization|truezero)": (.*)', advice):
        settings = settings | {name: json.loads(block)}
    if found := re.search(r"micro-batch of (\d+), with gradient_accumulation_steps (\d+)", advice):
        settings |= {"train_micro_batch_size_per_gpu": int(found[1]), "gradient_accumulation_steps": int(found[2])}
    return settings, "gradient_checkpointing=True" in advice


JOBS = {
    "logits": ({"vocab_size": 16000, "length": 1024, "num_hidden_layers": 2}, 1, 150e6, "chunked_loss"),
    "blocks": ({"vocab_size": 50, "length": 512}, 1, 20e6, "gradient_checkpointing"),
    "rows": ({"vocab_size": 50, "length": 64}, 4, 17e6, "micro-batch of"),
    "state": (
        {"vocab_size": 50, "length": 8, "hidden_size": 384, "intermediate_size": 384, "num_hidden_layers": 16},
        1,
        190e6,
        "zero_optimization",
    ),
}


@pytest.mark.usefixtures("only_simulated")
@variants("job", {"blocks": "blocks", "state": "state"}, {"logits": "logits", "rows": "rows"})
@case
def test_following_the_advice_of_an_out_of_memory_error(job):
    sizes, rows, card, expected = JOBS[job]
    settings = config(0 if job == "state" else 2) | {"train_micro_batch_size_per_gpu": rows}
    gc.collect()
    with capped(int(card) + torch.accelerator.memory_allocated()):
        with pytest.raises(RuntimeError) as caught:
            train_llama(settings, sizes)
        table, advice = caught.value.__notes__
        assert caught.type is torch.OutOfMemoryError and len(caught.value.args) == 1  # As accelerate wants it.
        assert re.search(r"B  weights\n.*B  gradients\n.*B  optimizer state\n.*caches.*\n.*B  activations", table)
        assert expected in advice, table + advice
        del caught
        gc.collect()
        settings, checkpointing = following(advice, settings)
        train_llama(settings, sizes, checkpointing)
