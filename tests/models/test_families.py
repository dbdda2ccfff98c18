"""Tiny models of many transformers families train and generate at stage 3 like one process."""

import pytest
import torch
import torch.distributed as dist

from support.families import FAMILIES
from support.pool import pooled
from support.training import close, config, parity, seeded, start


@pytest.fixture(scope="module", autouse=True)
def _loaded():
    """The ranks are forked afterwards, and inherit the imports."""
    for family in FAMILIES.values():
        family.load()


def gentle(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.01)


@pytest.mark.parametrize("name", FAMILIES)
@pooled
def test_training(name):
    family = FAMILIES[name]
    parity(family.build, config(3, clip=5.0, reduce_bucket_size=500), family.loss, gentle, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("albert", "resnet")])
@pooled
def test_training_with_checkpointing(name, reentrant):
    family = FAMILIES[name]

    def build():
        model = family.build()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    parity(build, config(3, clip=5.0, stage3_max_reuse_distance=3000), family.loss, gentle, steps=2)


@pytest.mark.parametrize("name", ["llama", "t5", "mamba"])
@pooled
def test_generation_that_ends_at_different_lengths(name):
    family, rank = FAMILIES[name], dist.get_rank()
    engine, plain = start(seeded(family.build).eval(), config(3), None), seeded(family.build).eval()
    options = {"min_new_tokens": 2 + 3 * rank, "max_new_tokens": 2 + 3 * rank, "num_beams": 1 + rank, "use_cache": True}
    prompt = family.batch(rank, 0)["input_ids"]
    close(engine.generate(prompt, synced_gpus=False, **options), plain.generate(prompt, **options))


@pooled
def test_a_vision_tower_used_on_one_rank_only():
    family = FAMILIES["llava"]

    def loss_of(model, rank, step):
        inputs = family.batch(rank, step)
        return model(**inputs | ({} if rank == step else {"pixel_values": None})).loss

    parity(family.build, config(3), loss_of, gentle)
