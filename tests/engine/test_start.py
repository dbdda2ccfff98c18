"""What `initialize` takes, refuses and says."""

import argparse
import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import truezero
from support.pool import pooled
from support.ranks import run_ranks
from support.training import Stack, batch, close, config, seeded, sgd, start, weights
from truezero.errors import ConfigError, UsageError


@pytest.mark.parametrize("stage", [0, 3])
@pooled
def test_ranks_start_from_the_weights_and_buffers_of_rank_0(stage):
    def build():
        model = Stack()
        model.register_buffer("noise", torch.randn(3, 4).t())
        return model

    model, first = seeded(build, dist.get_rank()), seeded(build, 0)
    start(model, config(stage))
    close(weights(model), dict(first.named_parameters()), 0)
    close(model.noise, first.noise, 0)


@pooled
def test_ranks_with_other_shapes_are_refused_with_the_difference():
    with pytest.raises(UsageError, match=r"blocks\.0\.0\.weight.*\[17, 11\].*rank 1.*\[18, 12\]"):
        start(Stack(width=11 + dist.get_rank()), config(3))


@pooled
def test_ranks_with_other_settings_are_refused_with_the_difference():
    with pytest.raises(UsageError, match=r"stage = 1 where rank 1 has zero_optimization\.stage = 2"):
        start(Stack(), config(1 + dist.get_rank()))


@pooled
def test_a_budget_from_the_environment_of_one_rank_is_refused():
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UsageError, match=r'rank 1 has .*memory_budget = "50%"'):
        patch.setenv("TRUEZERO_MEMORY_BUDGET", "50%" if dist.get_rank() else "")
        start(Stack(), config(3))


@pooled
def test_ranks_may_differ_in_their_folders_and_in_how_they_spell_a_batch():
    settings = config(2) | {"tensorboard": {"job_name": str(dist.get_rank())}}
    total = start(Stack(), settings).train_batch_size()
    assert (
        start(Stack(), settings | ({"train_batch_size": total} if dist.get_rank() else {})).train_batch_size() == total
    )


@pooled
def test_auto_stops_an_engine_that_trains_and_no_other():
    settings = {"gradient_accumulation_steps": "auto", "bf16": {"enabled": "auto"}}
    assert truezero.initialize(model=Stack(), config=settings)[1] is None
    with pytest.raises(ConfigError, match=r'"auto" for gradient_accumulation_steps, bf16.enabled, optimizer.*lr'):
        truezero.initialize(model=Stack(), config=settings | {"optimizer": {"type": "SGD", "params": {"lr": "auto"}}})


@pooled
def test_a_bad_config_on_one_rank_is_refused_on_all():
    with pytest.raises(ConfigError, match="gradient_clipping"):
        start(Stack(), config(3) | {"gradient_cliping": 1.0} if dist.get_rank() else config(3))


BAD_ARGUMENTS = {
    "needs a config": (ConfigError, lambda: {"model": Stack()}),
    "not NoneType": (UsageError, lambda: {"config": config(0)}),
    "mpu": (ConfigError, lambda: {"model": Stack(), "config": config(0), "mpu": object()}),
    "not in the model": (UsageError, lambda: {"model": Stack(), "optimizer": sgd(Stack()), "config": config(0)}),
}


@pytest.mark.parametrize("words", BAD_ARGUMENTS)
@pooled(ranks=1)
def test_bad_arguments_are_named(words):
    error, arguments = BAD_ARGUMENTS[words]
    with pytest.raises(error, match=words):
        truezero.initialize(**arguments())


@pooled(ranks=1)
def test_a_model_on_the_meta_device_is_refused():
    with torch.device("meta"), pytest.raises(UsageError, match=r"blocks\.0\.0\.weight is on the meta"):
        truezero.initialize(model=Stack(), config=config(0))


@pooled
def test_the_users_optimizer_keeps_its_groups_and_cannot_be_stepped_alone():
    model = Stack()
    mine = sgd(model)
    group, params = mine.param_groups[0], list(mine.param_groups[0]["params"])
    engine, optimizer, _, _ = truezero.initialize(model=model, optimizer=mine, config=config(2))
    engine.backward(engine(batch(0, 0)).sum())
    with pytest.raises(UsageError, match=r"engine\.step"):
        mine.step()
    optimizer.step()
    assert optimizer.param_groups[0] is group
    assert all(a is b for a, b in zip(group["params"], params, strict=True))
    engine.destroy()
    model(batch(0, 0)).sum().backward()
    mine.step()
    assert type(model.head.weight.grad) is torch.Tensor


@pytest.mark.parametrize("stage", [0, 3])
@pooled
def test_an_engine_without_an_optimizer_evaluates(stage):
    engine, plain = start(seeded(Stack), config(stage), optimizer=None), seeded(Stack)
    assert (engine.optimizer is None) == (stage == 0)
    close(engine(batch(0, 0)), plain(batch(0, 0)))
    with pytest.raises(UsageError, match="no optimizer"):
        engine.step()


def test_config_from_args_with_optimizer_schedule_and_data(tmp_path, capfd):
    settings = {
        "train_batch_size": 4,
        "optimizer": {"type": "Lion", "params": {"lr": 0.1}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1, "warmup_num_steps": 5}},
        "zero_optimization": {"stage": 2},
    }
    (tmp_path / "ds.json").write_text(json.dumps(settings))

    def run():
        args = argparse.Namespace(deepspeed_config=str(tmp_path / "ds.json"))
        engine, _, loader, schedule = truezero.initialize(args=args, model=Stack(), training_data=list(range(8)))
        assert engine.lr_scheduler is schedule is not None
        assert engine.config == settings
        return [item for items in loader for item in items.tolist()]

    first, second = run_ranks(run)
    assert sorted(first + second) == list(range(8))
    said = capfd.readouterr().err
    assert said.count("2 ranks on cpu over") == 1
    assert all(words in said for words in ("ZeRO stage 2", "float32", "4 units", "clipped to norm 1", "Per rank:"))


def test_one_process_needs_no_launcher():
    script = """
import torch, truezero as deepspeed
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.ones_(model.weight)
config = {"optimizer": {"type": "SGD", "params": {"lr": 0.5}}, "zero_optimization": {"stage": 3}}
engine, *_ = deepspeed.initialize(model=model, config=config)
engine.backward(engine(torch.full((1,), 0.5)).sum())
engine.step()
print(model.weight.item())
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "0.75\n"
