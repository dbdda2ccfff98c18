"""What a script does to its optimizer gives the numbers of one process, or is refused."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from support.pool import everywhere, everywhere_on_three, pooled
from support.training import (
    Stack,
    adamw,
    batch,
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
from truezero.core.runtime import info_of
from truezero.errors import UsageError


def equal_layers():
    return nn.Sequential(*(nn.Linear(40, 40, bias=False) for _ in range(4)))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
@everywhere
def test_ranks_list_their_parameters_in_other_orders(stage, kind):
    def optimizer(model):
        return kind(list(model.parameters())[:: -1 if dist.get_rank() else 1], lr=0.01)

    parity(equal_layers, config(stage, reduce_bucket_size=1), optimizer=optimizer)


@pooled
def test_ranks_with_other_parameters_are_refused():
    with pytest.raises(UsageError, match=r"head\.bias in group 0 on rank 0, and in no group on rank 1"):
        start(seeded(Stack), config(2), lambda model: sgd(model.blocks if dist.get_rank() else model))


@pooled
def test_a_group_added_on_one_rank_is_refused():
    engine = start(seeded(Stack), config(2), lambda model: sgd(model.blocks))
    if dist.get_rank():
        engine.optimizer.add_param_group({"params": [engine.module.head.bias]})
    with pytest.raises(UsageError, match=r"head\.bias in no group on rank 0, and in group 1 on rank 1"):
        train(engine, [0])


@pytest.mark.parametrize("returned", [True, False])
@everywhere_on_three
def test_the_state_that_rank_zero_saves_is_that_of_one_process(stage, returned, tmp_path):
    model, plain = seeded(Stack), seeded(Stack)
    own, optimizer = adamw(model), adamw(plain)
    engine = start(model, config(stage), lambda _: own)
    train(engine, range(2)), train_plain(plain, optimizer, range(2))
    if dist.get_rank() == 0:
        torch.save((engine.optimizer if returned else own).state_dict(), tmp_path / "optimizer.pt")
    train(engine, [2])
    saved = torch.load(tmp_path / "optimizer.pt")
    torch.testing.assert_close(saved, optimizer.state_dict())
    state = copy.deepcopy(optimizer.state_dict())
    train_plain(plain, optimizer, [2])
    (engine.optimizer if returned else own).load_state_dict(saved), optimizer.load_state_dict(state)
    train(engine, [3]), train_plain(plain, optimizer, [3])
    same_weights(model, plain)


@pooled
def test_loading_keeps_the_fp32_moments_of_16_bit_weights():
    engine = start(seeded(Stack), config(3, precision="bf16"), adamw)
    train(engine, [0], lambda model, rank, step: model(batch(rank, step).bfloat16()).square().mean())
    before = copy.deepcopy(engine.optimizer.state_dict())
    engine.optimizer.load_state_dict(engine.optimizer.state_dict())
    torch.testing.assert_close(copy.deepcopy(engine.optimizer.state_dict()), before, rtol=0, atol=0)


@pooled
def test_a_share_that_the_first_release_saved_is_loaded_on_its_rank():
    engine = start(model := seeded(Stack), config(2), adamw)
    train(engine, [0])
    infos, want = list(map(info_of, model.parameters())), copy.deepcopy(engine.optimizer.state_dict())
    shares = map(engine.optimizer.updater.share_of, engine.optimizer.members())
    saved = {
        "state": {at: copy.deepcopy(info.state.values) for at, info in enumerate(infos) if info.state.values},
        "param_groups": [want["param_groups"][0] | {"truezero_shard": True}],
        "shard": [[share.start, share.stop] if share else [] for share in shares],
    }
    engine = start(seeded(Stack), config(2), adamw)
    with pytest.raises(UsageError, match="not saved by this rank"):
        engine.optimizer.load_state_dict(saved | {"shard": []})
    engine.optimizer.load_state_dict(saved)
    torch.testing.assert_close(copy.deepcopy(engine.optimizer.state_dict()), want)


@pooled
def test_the_share_that_outlives_its_engine_is_not_saved_as_the_whole():
    optimizer = adamw(model := seeded(Stack))
    train(start(model, config(2), lambda _: optimizer), [0])
    start(model, config(2), None)
    with pytest.raises(UsageError, match="only this rank's share"):
        optimizer.state_dict()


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


def normalize(optimizer, *_):
    for param in optimizer.param_groups[0]["params"]:
        param.grad.div_(param.grad.norm())


def normalizing(optimizer):
    step = optimizer.step
    optimizer.step = functools.wraps(type(optimizer).step)(lambda: (normalize(optimizer), step()))
    return optimizer


@everywhere
def test_a_step_that_was_replaced_on_the_instance(stage):
    parity(Stack, config(stage), optimizer=lambda model: normalizing(sgd(model)))


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


@pytest.mark.parametrize("build", [adamw, adafactor])
@everywhere_on_three
def test_a_step_that_is_replaced_in_mid_run(stage, build):
    model, plain = seeded(Stack), seeded(Stack)
    engine, optimizer = start(model, config(stage), build), build(plain)
    train(engine, [0]), train_plain(plain, optimizer, [0])
    normalizing(engine.optimizer.optimizer), normalizing(optimizer)
    train(engine, [1, 2]), train_plain(plain, optimizer, [1, 2])
    same_weights(model, plain)


@pooled
def test_a_step_that_one_rank_wraps_sees_whole_tensors_once():
    model, plain, seen = seeded(Stack), seeded(Stack), []
    optimizer = sgd(model)
    engine, step = start(model, config(3), lambda _: optimizer), optimizer.step
    if dist.get_rank() == 1:
        optimizer.step = lambda: (seen.append([param.shape for param in optimizer.param_groups[0]["params"]]), step())
    train(engine, range(2)), train_plain(plain, sgd(plain), range(2))
    same_weights(model, plain)
    assert seen == [[param.shape for param in plain.parameters()]] * 2 * dist.get_rank()


@pooled
def test_a_step_that_is_patched_on_the_class():
    model = seeded(Stack)
    engine, step = start(model, config(2)), torch.optim.SGD.step
    with mock.patch.object(torch.optim.SGD, "step", functools.wraps(step)(lambda self: (normalize(self), step(self)))):
        train(engine, range(2)), train_plain(plain := seeded(Stack), sgd(plain), range(2))
    same_weights(model, plain)


@pooled
def test_a_global_step_hook_sees_whole_gradients():
    def clip(optimizer, *_):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)

    with register_optimizer_step_pre_hook(clip):
        parity(Stack, config(3))


@pytest.mark.parametrize("is_first", [True, False])
@pooled
def test_a_second_optimizer_steps_before_the_engine_or_is_refused(is_first):
    model, plain = seeded(Stack), seeded(Stack)
    engine, head = start(model, config(3), lambda model: sgd(model.blocks)), sgd(model.head)
    for step in range(2):
        engine.backward(squared(engine, dist.get_rank(), step))
        if is_first:
            head.step()
        engine.step()
    if is_first:
        train_plain(
            plain, torch.optim.SGD([*plain.blocks.parameters(), *plain.head.parameters()], **head.defaults), range(2)
        )
        same_weights(model, plain)
    else:
        with pytest.raises(UsageError, match=r"SGD\.step\(\) would not train head\.weight"):
            head.step()


@pooled
def test_a_second_optimizer_that_would_miss_an_updates_gradients_is_refused():
    model = seeded(Stack)
    engine, head = start(model, config(3), lambda model: sgd(model.blocks)), sgd(model.head)
    train(engine, [0]), engine.optimizer.zero_grad()
    engine.backward(squared(engine, dist.get_rank(), 1))
    with pytest.raises(UsageError, match=r"would not train head\.weight on all of its gradients"):
        head.step()


@pytest.mark.parametrize("cleared", ["optimizer", "module", "engine"])
@pooled
def test_a_second_optimizer_may_leave_out_updates_whose_gradients_the_script_clears(cleared):
    model, plain = seeded(Stack), seeded(Stack)
    engine, head = start(model, config(3), lambda model: sgd(model.blocks)), sgd(model.head)
    train(engine, [0])
    {"optimizer": head, "module": model, "engine": engine}[cleared].zero_grad()
    engine.backward(squared(engine, dist.get_rank(), 1))
    head.step(), engine.step()
    train_plain(plain, optimizer := sgd(plain.blocks), [0]), plain.zero_grad()
    optimizer.add_param_group({"params": plain.head.parameters()})
    train_plain(plain, optimizer, [1])
    same_weights(model, plain)


@pooled
def test_a_schedules_own_wrapper_leaves_the_state_divided():
    def scheduled(model):
        return torch.optim.lr_scheduler.StepLR(adamw(model), 10).optimizer

    assert not start(seeded(Stack), config(2), scheduled).optimizer.updater.whole_tensors


@pooled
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
