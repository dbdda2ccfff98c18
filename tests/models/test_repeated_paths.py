"""Ranks that repeat a path agree on whole passes. Any of them may still leave that path at any point."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models.kit import fit

from support.pool import everywhere_on_three, pooled
from support.training import Stack, adamw, config, parity, seeded, start, train
from truezero.core.runtime import runtime

DEEP = functools.partial(Stack, depth=6)
USUAL = list(range(6))
# Weight decay and momentum would move a block that got a zero gradient in place of none.
SURPRISES = {
    "all skip a block": lambda rank: [0, 1, 2, 4, 5],
    "all skip the first blocks": lambda rank: USUAL[2:],
    "all stop early": lambda rank: USUAL[:4],
    "one skips a block": lambda rank: [0, 1, 2, 4, 5] if rank == 1 else USUAL,
    "each skips more": lambda rank: USUAL[rank + 1 :],
    "one repeats a block": lambda rank: [0, 1, 2, 3, 3, 4, 5] if rank == 0 else USUAL,
}


@pytest.mark.parametrize("surprise", SURPRISES)
@everywhere_on_three
def test_a_new_path_after_repeated_ones(stage, surprise):
    def loss_of(model, rank, step):
        return fit(model, rank, step, path=SURPRISES[surprise](rank) if step == 3 else USUAL)

    parity(DEEP, config(stage, reduce_bucket_size=1, stage3_prefetch_bucket_size=1), loss_of, adamw, steps=5)


@pytest.mark.parametrize("members", [[0, 1], [0, 1, 2]], ids=["subgroup", "all"])
@pooled(ranks=3)
def test_a_collective_of_the_script_in_the_middle_of_a_repeated_pass(members):
    group = dist.new_group(members)

    def loss_of(model, rank, step):
        def communicate(*_):
            dist.all_reduce(total := torch.ones(1), group=group)
            assert total == len(members)

        if step != 3 or not hasattr(model, "module") or rank not in members:
            return fit(model, rank, step)
        with model.blocks[2].register_forward_hook(communicate):
            return fit(model, rank, step)

    parity(DEEP, config(3, reduce_bucket_size=1, stage3_prefetch_bucket_size=1), loss_of, adamw, steps=5)


@pooled
def test_the_messages_of_a_repeated_step_do_not_grow_with_depth():
    def messages(depth):
        settings = config(3, reduce_bucket_size=1, stage3_prefetch_bucket_size=1)
        engine, channel = (
            start(seeded(functools.partial(Stack, depth=depth)), settings),
            runtime.world.coordinator.channel,
        )
        train(engine, range(3))
        with mock.patch.object(channel, "start", wraps=channel.start) as sent:
            train(engine, [0])
        return sent.call_count

    assert messages(4) == messages(12) <= 10
