"""Faults in the recomputation, planted for real. The audit must stop all ranks in the same step, and say where."""

import functools

import pytest
import torch
import torch.distributed as dist

from support import auditing
from support.auditing import Block, Net, dropout, engine_for, failure, flip_bit, second_is, where
from support.pool import pooled
from support.training import config, on_ranks, squared


class OwnGenerator:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, values):
        return values * (torch.rand(values.shape, generator=self.generator) > 0.3)


def other_draws(graph, inputs):
    """Like inductor, this back end draws other numbers from the same state than eager code does."""
    return lambda *args: (torch.rand(1), graph(*args))[1]


@pytest.mark.parametrize("backend", [other_draws, pytest.param("inductor", marks=pytest.mark.slow)])
def test_hand_written_checkpoint_around_compiled_dropout(tmp_path, warm_compiler, backend):
    def run():
        engine = engine_for(tmp_path, config(1), second_is(lambda: Block(auditing.hand_written, dropout)))
        engine.module.blocks[1].compile(backend=backend)  # This reaches the function's forward, but not its backward.
        found = failure(engine, tmp_path)
        assert where(found) == ("recomputation", 1, 0, "blocks.1")
        assert "another dropout mask" in found["cause"]

    on_ranks(run)


def cause_of_a_failed_recomputation(folder, place, checkpoint, noise):
    if place == "inside":
        build = second_is(functools.partial(Block, checkpoint, noise))
    else:
        build = second_is(functools.partial(Block, None, noise), around=checkpoint)
    found = failure(engine_for(folder, config(3), build), folder)
    assert (found["check"], found["module"]) == ("recomputation", "blocks.1")
    return found["cause"]


@pytest.mark.parametrize("place", ["inside", "around"])
@pytest.mark.parametrize("kind", ["reentrant", "non_reentrant"])
@pooled
def test_a_checkpoint_that_does_not_restore_the_generator(tmp_path, kind, place):
    forgetful = functools.partial(getattr(auditing, kind), preserve_rng_state=False)
    assert "other random numbers" in cause_of_a_failed_recomputation(tmp_path, place, forgetful, dropout)


@pytest.mark.parametrize("place", ["inside", "around"])
@pytest.mark.parametrize("kind", ["reentrant", "non_reentrant", "hand_written"])
@pooled
def test_a_block_that_draws_from_a_generator_of_its_own(tmp_path, kind, place):
    cause = cause_of_a_failed_recomputation(tmp_path, place, getattr(auditing, kind), OwnGenerator())
    assert "generator of its own" in cause


@pytest.mark.parametrize("checkpoint", [auditing.reentrant, auditing.hand_written_with_hooks])
@pooled
def test_state_changes_between_forward_and_backward(tmp_path, checkpoint):
    temperature = torch.ones(())
    engine = engine_for(tmp_path, config(2), second_is(lambda: Block(checkpoint, lambda x: (x / temperature).tanh())))

    def loss_of(*args):
        loss = squared(*args)
        temperature.data.mul_(1.01 if dist.get_rank() == 1 else 1)
        return loss

    assert where(failure(engine, tmp_path, loss_of)) == ("recomputation", 1, 1, "blocks.1")


@pooled
def test_lowest_bit_of_a_recomputed_activation(tmp_path):
    engine, calls = engine_for(tmp_path, config(3), lambda: Net(around=auditing.non_reentrant)), []

    def damage_the_second_time(module, args):
        calls.append(module)
        if len(calls) == 2 and dist.get_rank() == 1:
            flip_bit(args[0])

    engine.module.blocks[1].down.register_forward_pre_hook(damage_the_second_time)
    assert where(failure(engine, tmp_path)) == ("recomputation", 1, 1, "blocks.1")


@pooled(ranks=1)
def test_a_lambda_that_recomputes_the_last_block_of_a_loop(tmp_path):
    class LateBinding(Net):
        def forward(self, x):
            for block in self.blocks:
                x = auditing.non_reentrant(lambda x: block(x), x).tanh()  # noqa: B023
            return x

    engine = engine_for(tmp_path, config(2), lambda: LateBinding(lambda: torch.nn.Linear(11, 11)))
    assert failure(engine, tmp_path)["check"] == "recomputation"


@pooled(ranks=1)
def test_a_mask_of_the_shape_of_a_norms_statistics(tmp_path):
    class Masked(torch.nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) * noise(torch.ones(11))

    noise = OwnGenerator()

    engine = engine_for(tmp_path, config(2), lambda: Net(lambda: Masked(11), auditing.non_reentrant))
    assert failure(engine, tmp_path)["check"] == "recomputation"
