"""What a script does to its optimizer gives the numbers of one process, or is refused."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.pool import everywhere, everywhere_on_three, on_gloo
from support.training import (
    Stack,
    adamw,
    config,
    on_ranks,
    parity,
    same_weights,
    seeded,
    sgd,
    squared,
    start,
    train,
    train_plain,
)
from truezero.errors import UsageError


def equal_layers():
    return nn.Sequential(*(nn.Linear(40, 40, bias=False) for _ in range(4)))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
@everywhere
def test_ranks_list_their_parameters_in_other_orders(stage, kind):
    def optimizer(model):
        return kind(list(model.parameters())[:: -1 if dist.get_rank() else 1], lr=0.01)

    parity(equal_layers, config(stage, reduce_bucket_size=1), optimizer=optimizer)


@on_gloo
def test_ranks_with_other_parameters_are_refused():
    with pytest.raises(UsageError, match=r"head\.bias in group 0 on rank 0, and in no group on rank 1"):
        start(seeded(Stack), config(2), lambda model: sgd(model.blocks if dist.get_rank() else model))


@on_gloo
def test_a_group_added_on_one_rank_is_refused():
    engine = start(seeded(Stack), config(2), lambda model: sgd(model.blocks))
    if dist.get_rank():
        engine.optimizer.add_param_group({"params": [engine.module.head.bias]})
    with pytest.raises(UsageError, match=r"head\.bias in no group on rank 0, and in group 1 on rank 1"):
        train(engine, [0])


@on_gloo
def test_one_ranks_state_is_not_taken_for_the_whole():
    model = seeded(Stack)
    optimizer = adamw(model)
    engine = start(model, config(2), lambda _: optimizer)
    train(engine, [0])
    with pytest.raises(UsageError, match="now works on shards"):
        optimizer.load_state_dict(optimizer.state_dict())
    engine.optimizer.load_state_dict(engine.optimizer.state_dict())
    assert optimizer.param_groups[0].keys() == adamw(model).param_groups[0].keys()


@on_gloo
def test_one_ranks_state_cannot_start_a_new_engine():
    model = seeded(Stack)
    optimizer = adamw(model)
    train(start(model, config(2), lambda _: optimizer), [0])

    def resumed(model):
        fresh = adamw(model)
        fresh.load_state_dict(optimizer.state_dict())
        return fresh

    with pytest.raises(UsageError, match="only one rank's shard"):
        start(seeded(Stack), config(2), resumed)


@everywhere_on_three
def test_moments_set_to_whole_tensors(stage):
    def reset(optimizer, model):
        for param in model.parameters():
            optimizer.state[param]["exp_avg"] = torch.linspace(-1, 1, param.numel()).view(param.shape)

    model, plain = seeded(Stack), seeded(Stack)
    engine, optimizer = start(model, config(stage), adamw), adamw(plain)
    for step in range(2):
        train(engine, [step])
        train_plain(plain, optimizer, [step])
        reset(engine.optimizer, model)
        reset(optimizer, plain)
    same_weights(model, plain)


@everywhere_on_three
def test_moments_of_another_size_are_refused(stage):
    engine = start(seeded(Stack), config(stage), adamw)
    train(engine, range(2))
    for state in engine.optimizer.state.values() if dist.get_rank() == 0 else ():
        state["exp_avg"] = torch.zeros(1234)
    with pytest.raises(UsageError, match=r"exp_avg of .* does not fit"):
        train(engine, [2])


@everywhere
def test_a_step_that_was_replaced_on_the_instance(stage):
    def normalizing(model):
        optimizer = sgd(model)
        step = optimizer.step

        @functools.wraps(step)
        def normalized():
            for param in optimizer.param_groups[0]["params"]:
                param.grad.div_(param.grad.norm())
            step()

        optimizer.step = normalized
        return optimizer

    parity(Stack, config(stage), optimizer=normalizing)


@on_gloo
def test_a_schedules_own_wrapper_leaves_the_state_divided():
    def scheduled(model):
        return torch.optim.lr_scheduler.StepLR(adamw(model), 10).optimizer

    assert not start(seeded(Stack), config(2), scheduled).optimizer.updater.whole_tensors


@on_gloo
def test_a_closure_under_no_grad():
    model = seeded(Stack)
    plain, engine = copy.deepcopy(model), start(model, config(3))
    with torch.no_grad():
        engine.optimizer.step(lambda: engine.backward(squared(engine, dist.get_rank(), 0)))
    train_plain(plain, sgd(plain), [0])
    same_weights(model, plain)


def test_gradients_outside_the_optimizer_warn_once(capfd):
    on_ranks(lambda: train(start(seeded(Stack), config(2), lambda model: sgd(model.blocks)), range(2)))
    assert capfd.readouterr().err.count("is not in the engine's optimizer") == 1


def test_a_schedule_without_its_metric_warns_once(capfd):
    def run():
        engine = start(seeded(Stack), config(2))
        engine.lr_scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(engine.optimizer, factor=0.5, patience=0)
        first = engine.get_lr()[0]
        train(engine, range(2))
        for metric in (1.0, 2.0):
            engine.backward(squared(engine, dist.get_rank(), 0))
            engine.step(lr_kwargs={"metrics": metric})
        assert engine.get_lr() == [first / 2]

    on_ranks(run)
    assert capfd.readouterr().err.count("needs a metric") == 1
