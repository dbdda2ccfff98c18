"""When skipped steps end a run, and what they leave behind."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.pool import pooled
from support.training import Stack, batch, close, config, seeded, squared, start, train
from truezero.config import load_settings
from truezero.core.step_state import StepState
from truezero.errors import NonFiniteError
from truezero.optim.scaler import LossScaler


def count(pattern, **fp16):
    """Feeds a scaler with steps, of which "x" is skipped."""
    scaler = LossScaler(load_settings({"fp16": {"enabled": bool(fp16), **fp16}}), StepState(1))
    for step, outcome in enumerate(pattern):
        if outcome == "x":
            scaler.after_skipped_step(step, "a weight")
        else:
            scaler.after_good_step()
    return scaler


def test_a_run_that_skips_most_steps_stops_though_good_ones_lie_between():
    with pytest.raises(NonFiniteError, match="20 of the last 32 steps"):
        count("xxx.." * 8)


def test_rare_skips_never_add_up():
    assert count("x..." * 200).state_dict()["bad_steps"] == 10


def test_a_search_for_the_loss_scale_may_skip_many_steps():
    assert count("x" * 32 + "." * 9, initial_scale_power=32).cur_scale == 2


def test_a_search_that_never_lowers_the_scale_stops():
    with pytest.raises(NonFiniteError, match="64 of the last"):
        count("xx." * 40, hysteresis=3, consecutive_hysteresis=True)


def test_a_resumed_run_remembers_its_skips():
    scaler = count("")
    scaler.load_state_dict(count("xx." * 9 + "x").state_dict())
    with pytest.raises(NonFiniteError):
        scaler.after_skipped_step(29, "a weight")


@pooled
def test_the_norm_of_a_skipped_step_is_infinite():
    engine = start(seeded(Stack), config(2))
    train(engine, range(1), lambda *args: squared(*args) * torch.nan)
    assert engine.get_global_grad_norm() == math.inf


def normalised():
    model = nn.Sequential(nn.Linear(11, 9), nn.BatchNorm1d(9), nn.Linear(9, 3))
    model.register_buffer("mask", torch.tensor([0.0, -math.inf]))
    return model


def nan_in(*steps):
    return lambda model, rank, step: model(batch(rank, step) * (torch.nan if step in steps else 1)).square().mean()


@pytest.mark.parametrize("through_engine", [True, False])
@pooled
def test_a_skipped_step_leaves_the_running_statistics_as_they_were(through_engine):
    model = seeded(normalised)
    engine = start(model, config(3, accumulation=2))

    def loss_of(_, rank, step):
        return nan_in(2)(engine if through_engine else model, rank, step)

    train(engine, range(2), loss_of)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    train(engine, range(2, 4), loss_of)
    assert engine.skipped_steps == 1
    close(dict(model.named_buffers()), before, 0)


@pooled
def test_a_skipped_step_returns_to_statistics_that_the_script_has_just_set():
    model = seeded(normalised)
    engine = start(model, config(2))
    train(engine, range(1))
    model[1].running_mean.fill_(dist.get_rank() + 3.0)
    train(engine, [1], nan_in(1))
    close(model[1].running_mean, torch.full((9,), dist.get_rank() + 3.0), 0)
