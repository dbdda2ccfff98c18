"""With a fused Adam on the device, the device clips and skips by itself, and the host learns of it later."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import simulator
import truezero
from device.cases import case, device, plain_on_device, variants
from support.training import Stack, batch, close, config, masters, parity, seeded, squared, start, train, train_plain
from truezero.errors import NonFiniteError


def fused(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, eps=1e-2, fused=True)


def spoiled_in(*steps):
    def loss_of(model, rank, step):
        return squared(model, rank, step) * (torch.inf if step in steps and rank == 0 else 1)

    return loss_of


@variants("stage", {"0": 0, "3": 3}, {"1": 1, "2": 2})
@case(ranks=3)
def test_clipped_steps_equal_plain_training(stage):
    parity(Stack, config(stage, clip=0.3), optimizer=fused, steps=4)


@pytest.mark.usefixtures("only_simulated")
@variants("stage", {"3": 3}, {"0": 0, "1": 1, "2": 2})
@case
def test_the_host_waits_only_when_the_script_asks(stage):
    engine = start(seeded(Stack), config(stage, clip=0.3), fused)
    train(engine, range(3))
    inputs = batch(dist.get_rank(), 2).to(device())
    before = simulator.counts()["host waits"]
    for _ in range(3):
        engine.backward(engine(inputs).square().mean())
        engine.step()
    assert simulator.counts()["host waits"] == before
    assert engine.get_global_grad_norm() > 0 and simulator.counts()["host waits"] > before


@case
def test_the_norm_is_that_of_one_process():
    engine, plain = start(seeded(Stack), config(0), fused), plain_on_device()
    train(engine, range(3))
    train_plain(plain, fused(plain), range(2))
    train_plain(plain, None, [2], accumulation=2)
    close(engine.get_global_grad_norm(), 2 * torch.nn.utils.get_total_norm([p.grad for p in plain.parameters()]).item())


@variants("scheduled", {"plain": False, "scheduled": True})
@case
def test_a_skipped_step_leaves_no_trace(scheduled):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) if scheduled else None

    def run(steps):
        model = seeded(Stack)
        engine = truezero.initialize(
            model=model, optimizer=(own := fused(model)), lr_scheduler=schedule(own), config=config(3, clip=0.3)
        )[0]
        train(engine, steps, spoiled_in(2))
        return engine.skipped_steps, masters(model)

    with mock.patch("truezero.log.warn") as warn:
        (skipped, got), (_, want) = run([0, 1, 2, 3, 4]), run([0, 1, 3, 4])
    assert skipped == 1 and "Step 3 is skipped" in warn.call_args.args[0]
    close(got, want, 0)


@variants("asks", {"nobody": False, "one rank": True})
@case
def test_all_ranks_stop_at_the_limit_of_skipped_steps(asks):
    engine = start(seeded(Stack), config(3) | {"truezero": {"max_skipped_steps": 4}}, fused)
    inputs = batch(0, 0).to(device())
    with pytest.raises(NonFiniteError, match=r"4 steps in a row, last that of head\.weight"):
        for step in range(20):
            engine.backward(engine(inputs).mean() * (torch.nan if step >= 2 else 1))
            engine.step()
            if asks and dist.get_rank() == 0:
                engine.get_global_grad_norm()
    assert engine.global_steps == 6


@case
def test_a_checkpoint_counts_a_step_that_was_just_skipped():
    engine = start(seeded(Stack), config(3), fused)
    train(engine, range(3), spoiled_in(2))
    engine.save_checkpoint(".")
    resumed = start(seeded(Stack), config(3), fused)
    resumed.load_checkpoint(".")
    assert resumed.skipped_steps == 1


@pytest.mark.usefixtures("only_simulated")
@case
def test_the_device_takes_back_the_statistics_of_a_skipped_step():
    class Centred(Stack):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(11))

        def forward(self, x):
            self.mean.lerp_(x.mean(0), 0.5)
            return super().forward(x - self.mean)

    engine, inputs = start(seeded(Centred), config(3), fused), batch(0, 0).to(device())
    train(engine, range(2))
    mean, waits = engine.mean.clone(), simulator.counts()["host waits"]
    engine.backward(engine(inputs * torch.nan).mean())
    engine.step()
    assert simulator.counts()["host waits"] == waits
    close(engine.mean, mean, 0)
