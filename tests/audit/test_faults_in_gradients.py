"""Faults in the gradients, planted for real. The audit must stop all ranks in the same step, and say where."""

import pytest
import torch.distributed as dist
from torch import nn

from support import auditing
from support.auditing import VICTIM, engine_for, failure, flip_bit, victim, where
from support.pool import pooled
from support.training import config, on_ranks, train
from truezero import torch_private
from truezero.core.storage import fetch
from truezero.distributed import quantize
from truezero.distributed.reducers import LocalGrad


def after_backward(engine, action):
    """Do `action` between backward and the step."""
    step = engine.step
    engine.step = lambda: (action(), step())


@pytest.mark.parametrize("stage", [1, 3])
@pooled
def test_gradient_that_never_reaches_the_reduction(tmp_path, stage):
    engine = engine_for(tmp_path, config(stage))
    if dist.get_rank() == 1:
        victim(engine).param._post_accumulate_grad_hooks.clear()
    found = failure(engine, tmp_path)
    assert where(found) == ("gradients", 1, 1, VICTIM)
    assert "hook on this parameter is gone" in found["cause"]


def before_the_engines(engine, hook):
    param = victim(engine).param
    torch_private.run_first(param, param.register_post_accumulate_grad_hook(hook))
    return engine


def take(param):
    param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))


@pooled
def test_hook_that_takes_a_gradient(tmp_path):
    found = failure(engine_for(tmp_path, config(2), before=take), tmp_path)
    assert (found["parameter"], found["problem"][:34]) == (VICTIM, "No gradient reached the reduction.")


@pooled
def test_hook_that_reduces_a_gradient_too(tmp_path):
    engine = before_the_engines(engine_for(tmp_path, config(2)), lambda param: dist.all_reduce(param.grad) and None)
    found = failure(engine, tmp_path)
    assert (found["parameter"], found["problem"][:23]) == (VICTIM, "The gradient is 2 times")


@pooled
def test_later_hook_that_takes_a_gradient_on_one_rank(tmp_path):
    engine = engine_for(tmp_path, config(2))
    if dist.get_rank() == 1:
        take(engine.module.get_parameter(VICTIM))
    assert where(failure(engine, tmp_path)) == ("gradients", 1, 1, VICTIM)


@pooled
def test_hook_that_flips_the_lowest_bit_on_one_rank(tmp_path):
    engine = engine_for(tmp_path, config(2))
    if dist.get_rank() == 1:
        before_the_engines(engine, lambda param: flip_bit(param.grad))
    assert where(failure(engine, tmp_path)) == ("gradients", 1, 1, VICTIM)


def test_bit_of_a_gradient_in_transit(tmp_path, monkeypatch):
    fill = LocalGrad.fill

    def damaging(self, buffer, start=0):
        filled = fill(self, buffer, start)
        if dist.get_rank() == 1 and filled.numel():
            flip_bit(filled, element=3, bit=6)
        return filled

    monkeypatch.setattr(LocalGrad, "fill", damaging)

    def run():
        found = failure(engine_for(tmp_path, config(2)), tmp_path)
        assert where(found) == ("gradients", 1, 0, "stem.weight")
        assert "element 3" in found["problem"]

    on_ranks(run)


@pooled
def test_bit_of_a_gradient_shard_is_not_hidden_by_the_scripts_clipping(tmp_path):
    engine = engine_for(tmp_path, config(3))

    def damage_and_clip():
        if dist.get_rank() == 0:
            flip_bit(fetch(victim(engine).flat.grad.sharded_grad), victim(engine).piece.in_shard.start, bit=12)
        nn.utils.clip_grad_norm_(engine.module.parameters(), 0.01)

    after_backward(engine, damage_and_clip)
    assert where(failure(engine, tmp_path)) == ("gradients", 1, 0, VICTIM)


@pooled
def test_micro_batch_that_is_lost(tmp_path):
    engine = engine_for(tmp_path, config(1, accumulation=2))
    train(engine, [0])
    victim(engine).flat.grad.unreduced_grads.pop(victim(engine).index)
    assert where(failure(engine, tmp_path, steps=[1])) == ("gradients", 1, 0, VICTIM)


@pooled
def test_update_that_forgets_to_average(tmp_path):
    engine = engine_for(tmp_path, config(2), optimizer=auditing.training.adamw)
    update = engine.optimizer.updater.update
    engine.optimizer.updater.update = lambda members, with_grads, divisor: update(members, with_grads, divisor / 2)
    assert "As the optimizer got it: The gradient is 2 times" in failure(engine, tmp_path)["problem"]


def test_quantised_gradients_from_which_a_rank_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "add_int4", lambda own, payloads, skip: own.float())

    def run():
        assert failure(engine_for(tmp_path, config(2, zero_quantized_gradients=True)), tmp_path)["check"] == "gradients"

    on_ranks(run)
