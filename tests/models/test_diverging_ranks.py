"""Ranks may take different paths. What cannot be reconciled ends in an error that says who was doing what."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from models.kit import along, fit, loop_parity, variant
from torch import nn
from torch.utils.checkpoint import checkpoint

import truezero
from support.pool import everywhere, everywhere_on_three
from support.ranks import run_ranks
from support.training import Stack, adamw, batch, close, config, parity, seeded, start, train, weights
from truezero.core.runtime import runtime
from truezero.errors import RankError, UsageError

PATHS = {
    "a block on one rank": lambda rank, step: [0, 1, 2] if rank == step else [0, 2],
    "other orders": lambda rank, step: [(rank + step + index * (-1) ** rank) % 3 for index in range(3)],
    "other counts": lambda rank, step: [0] + [1] * (rank + step) + [2],
    "no block on one rank": lambda rank, step: [] if rank == 1 else [0, 1, 2],
}


@pytest.mark.parametrize("paths", PATHS)
@everywhere_on_three
def test_paths(stage, paths):
    parity(Stack, config(stage, reduce_bucket_size=80, clip=0.5), along(PATHS[paths]), adamw)


@everywhere
def test_experts_within_a_block(stage):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(11, 9), nn.ModuleList(nn.Linear(11, 11) for _ in range(9))

        def forward(self, x):
            share, chosen = self.router(x).softmax(-1).max(-1)
            return (
                torch.stack([self.experts[index](row) for index, row in zip(chosen, x, strict=True)]) * share[:, None]
            )

    parity(lambda: nn.Sequential(Experts(), Experts()), config(stage, accumulation=2), fit, adamw)


def more_backwards_on_one_rank(model, rank, step, backward):
    for extra in range(1 + 2 * (rank == step % 2)):
        backward(fit(model, rank, step + 9 * extra))


def no_pass_on_one_rank(model, rank, step, backward):
    if rank != step % 2:
        backward(fit(model, rank, step))


def evaluation_on_one_rank_before_zero_grad(model, rank, step, backward):
    for extra in range(3 * (rank == 0)):
        with torch.no_grad():
            fit(model, rank, extra)
    if hasattr(model, "module"):
        (model.module if step % 2 else model).zero_grad()
    backward(fit(model, rank, step))


def checkpoint_on_one_rank(model, rank, step, backward):
    x = batch(rank, step).requires_grad_()
    backward((checkpoint(model, x, use_reentrant=bool(step % 2)) if rank else model(x)).square().mean())
    if hasattr(model, "module"):
        dist.barrier()


def own_collectives_between_passes(model, rank, step, backward):
    loss = fit(model, rank, step, path=PATHS["other counts"](rank, step))
    if hasattr(model, "module"):
        dist.all_reduce(loss.detach().clone())
    backward(loss)
    if hasattr(model, "module"):
        dist.barrier()


@pytest.mark.parametrize(
    "passes",
    [
        *(more_backwards_on_one_rank, no_pass_on_one_rank, evaluation_on_one_rank_before_zero_grad),
        *(checkpoint_on_one_rank, own_collectives_between_passes),
    ],
)
@everywhere
def test_loops(stage, passes):
    loop_parity(Stack, config(stage, reduce_bucket_size=80), passes)


@everywhere
def test_clipping_by_hand_waits_for_a_rank_with_more_passes(stage):
    def clip(model, step):
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)

    loop_parity(Stack, config(stage), more_backwards_on_one_rank, clip, steps=2)


@pytest.mark.parametrize("when", ["before step", "after step"])
@everywhere
def test_one_rank_never_reads_the_gradients_of_later_micro_batches(stage, when):
    engine, rank = start(seeded(Stack), config(stage, accumulation=2)), dist.get_rank()

    def read(now):
        if rank == 0 and now == when:
            with pytest.raises(UsageError, match="later micro-batch"):
                engine.head.weight.grad.norm()

    engine.backward(fit(engine, rank, 0))
    read("before step")
    engine.step()
    read("after step")
    engine.backward(fit(engine, rank, 1))
    if rank == 0:
        assert engine.head.weight.grad.norm() > 0
    engine.step()


@everywhere
def test_a_collective_inside_forward_while_ranks_agree(stage):
    def forward(model, x):
        for block in model.blocks:
            x = block(x)
            dist.all_reduce(torch.ones(1))
        return model.head(x)

    parity(variant(forward), config(stage, reduce_bucket_size=80), fit)


@everywhere
def test_generation_by_hand_that_ends_at_different_lengths(stage):
    def sample(model):
        x = batch(dist.get_rank(), 0)
        with torch.no_grad():
            for _ in range(2 + 3 * dist.get_rank()):
                x = torch.cat([x[:, 3:], model(x)], dim=1)
        return x

    engine, plain = start(seeded(Stack), config(stage)), seeded(Stack)
    close(sample(engine), sample(plain))
    close(weights(engine.module), plain.state_dict())


@pytest.mark.parametrize("when", ["on one rank", "at another point"])
@everywhere
def test_clearing_summed_gradients_out_of_step_is_refused(stage, when):
    engine, rank = start(seeded(Stack), config(stage)), dist.get_rank()
    for index in range(2):
        engine.backward(fit(engine, rank, index))
        if rank == index and (when == "at another point" or rank == 0):
            engine.zero_grad()
    with pytest.raises(UsageError, match="on some ranks only"):
        engine.step()


def stop_message(first_rank, other_rank, stage=3, may_die=False):
    """What rank 0 is told when it runs `first_rank(engine)` and the other `other_rank(engine)`."""

    def run():
        engine = start(seeded(Stack), config(stage))
        train(engine, range(1))
        runtime.set_timeout(1)  # Only now: on a busy machine, starting may take longer.
        if dist.get_rank():
            return other_rank(engine)
        with pytest.raises(RankError) as raised:
            first_rank(engine)
        return str(raised.value)

    return run_ranks(run, may_die=may_die)[0]


def one_step(engine):
    train(engine, range(1))


def test_a_rank_out_of_data():
    message = stop_message(one_step, lambda engine: None)
    assert "timed out after 1 s" in message and "rank 0: running a forward pass" in message
    assert "rank 1: not inside truezero" in message and "rank_timeout_seconds" in message


def test_a_dead_rank():
    message = stop_message(one_step, lambda engine: os.kill(os.getpid(), signal.SIGKILL), may_die=True)
    assert "rank 1: not inside truezero: dead" in message


def test_a_parameter_used_while_another_rank_blocks_elsewhere_is_named():
    message = stop_message(lambda engine: print(engine.blocks[1][0].weight), lambda engine: None)
    assert "rank 0: using the partitioned parameter blocks.1.0.weight" in message and "cannot see" in message


def test_a_rank_saving_alone(tmp_path):
    def step_in_vain(engine):
        with pytest.raises(RankError, match="rank 0: saving"):
            one_step(engine)

    message = stop_message(lambda engine: engine.save_checkpoint(tmp_path), step_in_vain)
    assert "rank 0: saving" in message and "rank 1: taking an optimizer step" in message


def test_the_timeout_comes_from_the_config():
    def run():
        engine = truezero.initialize(model=Stack(), config=config(3) | {"truezero": {"rank_timeout_seconds": 77}})[0]
        return engine._sharded.world.watchdog.timeout.total_seconds()

    assert run_ranks(run, 1) == [77]
