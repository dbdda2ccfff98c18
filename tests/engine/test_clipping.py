"""A script's own clipping, with and without the config's `gradient_clipping`."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import truezero
from support.pool import pooled
from support.training import Stack, close, config, same_weights, seeded, sgd, squared, start, train, train_plain
from truezero import torch_private
from truezero.errors import ConfigError
from truezero.runtime.utils import clip_grad_norm_ as deepspeeds


def steep(model, rank, step):
    return 10 * squared(model, rank, step)


def by_hand(params):
    norm = sum(param.grad.square().sum() for param in params) ** 0.5
    for param in params:
        param.grad.data.div_(max(1.0, float(norm) / 5))


def by_assignment(params):
    for param in params:
        param.grad = param.grad.clamp(-2, 2)


def by_copy(params):
    for param in params:
        param.grad.copy_(param.grad.tanh())


def by_safe_set(params):
    for param in params:
        truezero.utils.safe_set_full_grad(param, truezero.utils.safe_get_full_grad(param).clamp(-2, 2))


CLIPS = {
    "norm": lambda params: clip_grad_norm_(params, 5.0),
    "no limit": lambda params: clip_grad_norm_(params, math.inf),
    "value": lambda params: clip_grad_value_(params, 2.0),
    "by hand": by_hand,
    "by assignment": by_assignment,
    "by copy": by_copy,
}


def assert_clips_as_one_process(settings, clip, plain_clip=None):
    model, plain = seeded(Stack), seeded(Stack)
    engine, optimizer = start(model, settings), sgd(plain)
    for step in range(2):
        engine.backward(steep(engine, dist.get_rank(), step))
        got = clip(list(model.parameters()))
        engine.step()
        (sum(steep(plain, rank, step) for rank in range(dist.get_world_size())) / dist.get_world_size()).backward()
        assert nn.utils.get_total_norm([param.grad for param in plain.parameters()]) > 5
        close(got, (plain_clip or clip)(list(plain.parameters())))
        optimizer.step()
        optimizer.zero_grad()
    same_weights(model, plain)


def without_key(stage, **options):
    return {key: value for key, value in config(stage, **options).items() if key != "gradient_clipping"}


@pytest.mark.parametrize("name", CLIPS)
@pooled
def test_the_scripts_clipping_replaces_the_default(name):
    assert_clips_as_one_process(without_key(3), CLIPS[name])


@pytest.mark.parametrize(("stage", "norm_type", "count"), [(0, 2, None), (3, 2, None), (2, 2, 3), (1, "inf", None)])
@pooled
def test_deepspeeds_function_clips_as_torchs(stage, norm_type, count):
    assert_clips_as_one_process(
        without_key(stage),
        lambda params: deepspeeds(params[:count], 1.5, norm_type),
        lambda params: clip_grad_norm_(params[:count], 1.5, norm_type),
    )


@pooled
def test_deepspeeds_function_passes_the_audit(tmp_path):
    settings = without_key(2) | {"audit": {"output": str(tmp_path / "audit.json")}}
    assert_clips_as_one_process(settings, lambda params: deepspeeds(params, 3.0))


@pooled
def test_clipping_through_safe_set_replaces_the_default():
    assert_clips_as_one_process(without_key(3), by_safe_set, by_assignment)


HOOKS = {
    "returns": (lambda gradient: gradient.clamp(-2, 2), None),
    "in place": (lambda gradient: gradient.mul_(0.5), None),
    "only reads": (lambda gradient: gradient if gradient.norm() else None, 1.0),
}


@pytest.mark.parametrize(("name", "is_early"), [("returns", True), ("in place", False), ("only reads", False)])
@pooled
def test_a_gradient_hook_that_clips_on_any_rank_replaces_the_default(name, is_early):
    (hook, limit), model, plain = HOOKS[name], seeded(Stack), seeded(Stack)

    def hooks_on(module, rank):
        return [param.register_hook(hook) for param in module.parameters() if rank == 0]

    hooks_on(model, dist.get_rank() if is_early else None)
    engine, optimizer = start(model, without_key(3)), sgd(plain)
    hooks_on(model, None if is_early else dist.get_rank())
    engine.backward(steep(engine, dist.get_rank(), 0))
    engine.step()
    for rank in range(dist.get_world_size()):
        handles = hooks_on(plain, rank)
        steep(plain, rank, 0).backward()
        for handle in handles:
            handle.remove()
    for param in plain.parameters():
        param.grad /= dist.get_world_size()
    assert clip_grad_norm_(plain.parameters(), limit or math.inf) > 2
    optimizer.step()
    same_weights(model, plain)


class ClippingSGD(torch.optim.SGD):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            clip_grad_norm_(param, 2.0)
        super().step()


@pooled
def test_an_optimizer_that_clips_in_its_step_replaces_the_default(tmp_path):
    model, plain = seeded(Stack), seeded(Stack)
    settings = without_key(2) | {"audit": {"output": str(tmp_path / "audit.json")}}
    engine = truezero.initialize(model=model, optimizer=ClippingSGD(model.parameters(), lr=0.05), config=settings)[0]
    train(engine, range(2), steep)
    train_plain(plain, ClippingSGD(plain.parameters(), lr=0.05), range(2), steep)
    same_weights(model, plain)


@pooled
def test_the_default_stays_for_a_script_that_only_reads_and_masks():
    model, plain = seeded(Stack), seeded(Stack)
    engine = start(model, without_key(2))
    engine.backward(steep(engine, dist.get_rank(), 0))
    assert model.head.weight.grad.mul_(torch.ones(3, 11)).norm() > 1
    engine.step()
    train_plain(plain, sgd(plain), range(1), steep, clip=1.0)
    same_weights(model, plain)


@pooled
def test_a_lower_limit_than_the_configs_holds():
    assert_clips_as_one_process(config(2, clip=9.0), CLIPS["norm"])


@pooled
def test_a_config_that_would_undercut_the_scripts_limit_stops_the_run():
    engine = start(seeded(Stack), config(2, clip=1.0))
    engine.backward(steep(engine, dist.get_rank(), 0))
    with pytest.raises(ConfigError, match=r"norm 5, but the config's gradient_clipping"):
        clip_grad_norm_(engine.parameters(), 5.0)


@pooled
def test_reading_the_norm_leaves_the_configs_limit_in_force():
    engine = start(seeded(Stack), config(2, clip=0.5))
    engine.backward(steep(engine, dist.get_rank(), 0))
    clip_grad_norm_(engine.parameters(), math.inf)
    engine.step()
    assert engine.gradient_clipping() == 0.5


@pytest.mark.parametrize("by_value", [False, True])
@pooled
def test_clipping_hides_no_overflow(by_value):
    model = seeded(Stack)
    engine = start(model, without_key(2, precision="fp16"))
    train(engine, range(1))
    engine.backward(squared(engine, 0, 1) + 1e6 * model.head.bias.float().sum())
    (clip_grad_value_ if by_value else truezero.runtime.utils.clip_grad_norm_)(model.parameters(), 1.0)
    engine.step()
    assert engine.skipped_steps == 1


def test_torchs_clipping_goes_through_the_function_that_is_watched(monkeypatch):
    limits = []
    monkeypatch.setattr(*torch_private.CLIP_WITH_NORM, lambda params, limit, *more: limits.append(limit))
    clip_grad_norm_([nn.Parameter(torch.ones(1))], 3.0)
    assert limits == [3.0]
