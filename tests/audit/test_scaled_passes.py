"""The gradient check knows the factor of a backward pass inside the loss, and the loss scale under autocast."""

import pytest
import torch
import torch.distributed as dist

from support.auditing import Net, engine_for, failure, findings, passes_unnoticed, report, victim
from support.pool import pooled
from support.training import config, squared

AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "float16"}}


class Chunked(torch.autograd.Function):
    """A loss that runs its own backward pass while it is computed, to save memory."""

    @staticmethod
    def forward(ctx, anchor, compute):
        with torch.enable_grad():
            loss = compute()
            loss.backward()
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return None, None


def inside(engine, step):
    return Chunked.apply(torch.zeros((), requires_grad=True), lambda: squared(engine, dist.get_rank(), step))


def passed(folder):
    assert findings(folder) == []
    assert report(folder)["steps"][0]["checks"]["gradients"]["counts"]["pieces arrived as autograd made them"] >= 16


@pytest.mark.parametrize("average", [True, False])
@pytest.mark.parametrize("outer_reaches_the_model", [True, False])
@pooled
def test_pass_inside_the_loss(tmp_path, average, outer_reaches_the_model):
    engine = engine_for(tmp_path, config(2, accumulation=3, precision="fp16"))
    for step in range(3):
        loss = inside(engine, step)
        if outer_reaches_the_model:
            loss = loss + squared(engine, dist.get_rank(), 10 + step)
        engine.backward(loss, scale_wrt_gas=average)
        engine.step()
    passed(tmp_path)


SCRIPTS = {
    "reads": lambda param: param.grad.norm(),
    "clears": lambda param: setattr(param, "grad", None),
    "assigns": lambda param: setattr(param, "grad", torch.ones(param.shape)),
}


@pytest.mark.parametrize("action", SCRIPTS)
@pooled
def test_script_touches_a_gradient_before_the_pass_that_follows(tmp_path, action):
    engine = engine_for(tmp_path, config(2, accumulation=2))
    for step in range(2):
        loss = inside(engine, step)
        SCRIPTS[action](victim(engine).param)
        engine.backward(loss + inside(engine, 10 + step), scale_wrt_gas=False)
        engine.step()
    passed(tmp_path)


@pooled
def test_pass_inside_the_loss_that_none_follows(tmp_path):
    engine = engine_for(tmp_path, config(2, accumulation=2))
    for step in range(2):
        inside(engine, step)
        engine.step()
    passed(tmp_path)


@pooled
def test_pass_inside_the_loss_that_is_averaged_against_the_scripts_wish(tmp_path):
    engine = engine_for(tmp_path, config(2, accumulation=2))
    adopt = engine.optimizer.model.grads.adopt_provisional
    engine.optimizer.model.grads.adopt_provisional = lambda **_: adopt(average=True)
    backward = engine.backward
    engine.backward = lambda loss: backward(loss, scale_wrt_gas=False)
    found = failure(engine, tmp_path, lambda engine, _, step: inside(engine, step), steps=[0, 1])
    assert "0.5 times what autograd produced" in found["problem"]


@pooled
def test_autocast_to_float16(tmp_path):
    """The first loss scale overflows, so this covers skipped steps too."""
    passes_unnoticed(Net, config(3, accumulation=2, clip=0.1) | AUTOCAST, tmp_path, steps=6)
    last = report(tmp_path)["steps"][-1]["checks"]
    assert list(last["gradients"]["counts"]) == ["pieces arrived as autograd made them"]
    assert last["update"]["result"] == "ok"


@pooled
def test_autocast_whose_loss_scale_is_not_divided_out(tmp_path):
    engine = engine_for(tmp_path, config(2) | AUTOCAST)
    update = engine.optimizer.updater.update
    engine.optimizer.updater.update = lambda members, used, _: update(members, used, dist.get_world_size())
    found = failure(engine, tmp_path, steps=range(6))
    assert f"The gradient is {engine.optimizer.loss_scale:.4g} times" in found["problem"]
