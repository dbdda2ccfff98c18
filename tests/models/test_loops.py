"""Any training loop gives the weights of one process."""

import contextlib
import functools
import gc
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from models.kit import fit, loop_parity, module_of, variant
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from support.pool import everywhere, pooled
from support.training import (
    Stack,
    adamw,
    batch,
    close,
    config,
    parity,
    same_weights,
    seeded,
    sgd,
    start,
    train,
    train_plain,
)
from truezero.core.flat_param import FlatParam
from truezero.errors import UsageError


def once(model, rank, step, backward):
    backward(fit(model, rank, step))


def two_forwards(model, rank, step, backward):
    backward(fit(model, rank, step) * fit(model, rank, step + 9))


def interleaved(model, rank, step, backward):
    first, second = fit(model, rank, step), fit(model, rank, step + 9)
    backward(first)
    fit(model, rank, step + 5)
    backward(second)


def retained_graph(model, rank, step, backward):
    output = model(batch(rank, step))
    backward(output.square().mean(), retain_graph=True)
    backward(output.sin().mean())


def input_gradient_penalty(model, rank, step, backward):
    x = batch(rank, step).requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    backward(gradient.square().mean())


def weight_gradient_penalty(model, rank, step, backward):
    loss = fit(model, rank, step)
    gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    backward(loss + 0.1 * sum(gradient.square().sum() for gradient in gradients))


def gradients_as_a_weight(model, rank, step, backward):
    params = list(model.parameters())
    found = torch.autograd.grad(fit(model, rank, step, path=[1]), params, allow_unused=True, materialize_grads=True)
    backward(fit(model, rank, step) * sum(gradient.norm() for gradient in found) / 5)


def only_some_inputs(model, rank, step, backward):
    share = 1 if hasattr(model, "module") else dist.get_world_size()
    (fit(model, rank, step) / share).backward(inputs=list(model.blocks[1].parameters()))


def evaluations_between(model, rank, step, backward):
    with torch.inference_mode():
        fit(model, rank, step + 9)
        model.blocks[1][0].weight.sum()
    loss = fit(model, rank, step)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            fit(model, rank, step + 9)
    backward(loss)


def block_many_times(model, rank, step, backward):
    backward(fit(model, rank, step, path=[1, 1, 0, 1, 2, 1, 1]) / 9)


def autocast(model, rank, step, backward):
    with torch.autocast("cpu"):
        loss = fit(model, rank, step)
    backward(loss)


def activations_on_cpu(model, rank, step, backward):
    with torch.autograd.graph.save_on_cpu():
        backward(fit(model, rank, step) + model.blocks[1][0].weight.square().sum())


def hook_on_a_weight(model, rank, step, backward):
    with model.blocks[1][0].weight.register_hook(lambda gradient: gradient * 3):
        once(model, rank, step, backward)


LOOPS = [
    *(two_forwards, interleaved, retained_graph, input_gradient_penalty, weight_gradient_penalty, autocast),
    *(gradients_as_a_weight, only_some_inputs, evaluations_between, block_many_times, activations_on_cpu),
    hook_on_a_weight,
]


@pytest.mark.parametrize("passes", LOOPS)
@everywhere
def test_loop(stage, passes):
    loop_parity(Stack, config(stage, reduce_bucket_size=80), passes, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("passes", LOOPS)
@pooled
def test_loop_with_weights_kept_between_passes(passes):
    loop_parity(Stack, config(3, stage3_max_reuse_distance=10**9), passes, steps=2)


def scale_by_hand(model, step):
    for param in model.parameters():
        param.grad = param.grad / (1 + param.grad.norm())
    model.head.weight.grad[0] = 0
    model.head.bias.grad.data.add_(model.head.bias.data, alpha=0.1)


GRADIENT_EDITS = {
    "clip_grad_norm_": lambda model, step: nn.utils.clip_grad_norm_(model.parameters(), 0.2),
    "clip_grad_norm_, largest": lambda model, step: nn.utils.clip_grad_norm_(model.blocks.parameters(), 0.05, "inf"),
    "clip_grad_value_": lambda model, step: nn.utils.clip_grad_value_(model.parameters(), 0.02),
    "zero_grad": lambda model, step: model.blocks[step].zero_grad(),
    "zero_grad, to zeros": lambda model, step: model.blocks[step].zero_grad(set_to_none=False),
    "by hand": scale_by_hand,
}


@pytest.mark.parametrize("edit", GRADIENT_EDITS)
@everywhere
def test_gradients_edited_before_the_step(stage, edit):
    loop_parity(Stack, config(stage), once, GRADIENT_EDITS[edit], steps=2)


@everywhere
def test_differentiating_through_dot_grad_is_refused(stage):
    engine = start(seeded(Stack), config(stage))
    loss = fit(engine, dist.get_rank(), 0)
    engine.backward(loss, create_graph=True)
    penalty = engine.head.weight.grad.square().sum()
    assert penalty > 0
    with pytest.raises(UsageError, match=r"head\.weight.*torch\.autograd\.grad"):
        engine.backward(loss + penalty)


@everywhere
def test_a_short_last_window(stage):
    engine, plain = start(seeded(Stack), config(stage, accumulation=3)), seeded(Stack)
    optimizer, ranks = sgd(plain), dist.get_world_size()
    for window in ([0, 1, 2], [3, 4], [5]):
        for step in window:
            engine.set_gradient_accumulation_boundary(step == window[-1])
            engine.backward(fit(engine, dist.get_rank(), step) / len(window), scale_wrt_gas=False)
            for rank in range(ranks):
                (fit(plain, rank, step) / len(window) / ranks).backward()
        engine.step()
        optimizer.step()
        optimizer.zero_grad()
    same_weights(engine.module, plain)


class Inner(nn.Linear):
    """Checkpoints a part of itself."""

    def __init__(self, run):
        super().__init__(11, 11)
        self.run = run

    def forward(self, x):
        return self.run(lambda y: nn.functional.dropout(nn.Linear.forward(self, y), 0.2).tanh(), x)


def foreign_twice(model, run, x):
    first, second = model.blocks[1][0].weight, model.blocks[1][2].weight
    return run(lambda y: ((y @ second).tanh() @ first @ second).tanh() @ first, x)


CHECKPOINTS = {
    "around a block": lambda m, run, x: run(m.blocks[2], run(m.blocks[1], x)),
    "inside a block": lambda m, run, x: m.inner(x),
    "around and inside": lambda m, run, x: run(m.inner, x),
    "nested": lambda m, run, x: run(lambda y: run(m.blocks[1], m.blocks[2](y)).tanh(), x),
    "around one block twice": lambda m, run, x: run(m.blocks[1], run(m.blocks[1], x)),
    "around the parent's layer": lambda m, run, x: run(lambda y: m.blocks[1](m.own(m.blocks[2](m.own(y)))), x),
    "around a layer of a block": lambda m, run, x: run(m.blocks[1][2], run(m.blocks[1][0], x)),
    "around a block's weights": foreign_twice,
    "around a block and its weight": lambda m, run, x: run(lambda y: m.blocks[1](y) @ m.blocks[1][2].weight, x)[:, :11],
    "around a block's forward": lambda m, run, x: run(m.blocks[1].forward, x),
    "given a weight": lambda m, run, x: run(lambda y, weight: (y @ weight).tanh(), x, m.inner[0].weight),
    "sequential": lambda m, run, x: checkpoint_sequential(list(m.blocks), 2, x, **run.keywords),
}


def checkpointed(forward, run, frozen):
    def build():
        model = variant(
            lambda m, x: m.head(forward(m, run, m.blocks[0](x))),
            inner=lambda: nn.Sequential(Inner(run), Inner(run)),
            own=lambda: nn.Linear(11, 11),
        )()
        for part in (model.blocks[1], model.inner, model.own) if frozen else ():
            part.requires_grad_(False)
        return model

    return build


@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["trained", "frozen"])
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
@pytest.mark.parametrize("place", CHECKPOINTS)
@pooled
def test_checkpoint(place, reentrant, frozen):
    run = functools.partial(checkpoint, use_reentrant=reentrant)
    loop_parity(checkpointed(CHECKPOINTS[place], run, frozen), config(3, reduce_bucket_size=80), once, steps=2)


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("place", ["around a block", "inside a block", "around the parent's layer"])
@pooled
def test_checkpoint_of_a_closure_without_arguments(place, frozen):
    def run(function, x):
        return checkpoint(lambda: function(x), use_reentrant=False)

    loop_parity(checkpointed(CHECKPOINTS[place], run, frozen), config(3), once, steps=2)


@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
@everywhere
def test_checkpoint_around_the_whole_model(stage, reentrant):
    def passes(model, rank, step, backward):
        backward(checkpoint(model, batch(rank, step).requires_grad_(), use_reentrant=reentrant).square().mean())

    loop_parity(Stack, config(stage), passes, steps=2)


@pytest.mark.parametrize("other_stage", [1, 3])
@everywhere
def test_two_engines_in_one_graph(stage, other_stage):
    def build():
        return nn.Sequential(Stack(), Stack(width=3))

    pair, plain = seeded(build), seeded(build)
    engines = start(pair[0], config(stage)), start(pair[1], config(other_stage))
    for step in range(3):
        engines[step % 2].backward(fit(nn.Sequential(*engines), dist.get_rank(), step))
        for engine in engines:
            engine.step()
    train_plain(plain, sgd(plain), range(3), fit)
    same_weights(pair, plain)


@everywhere
def test_a_frozen_teacher_in_an_engine_of_its_own(stage):
    plain_teacher = seeded(Stack, 7)
    teacher = start(seeded(Stack, 7), config(3), None)

    def distilled(model, rank, step):
        with torch.no_grad():
            target = (teacher if hasattr(model, "module") else plain_teacher)(batch(rank, step))
        return (model(batch(rank, step)) - target).square().mean()

    parity(Stack, config(stage), distilled)


@everywhere
def test_a_second_initialize_retires_the_first_engine(stage):
    model, plain = seeded(Stack), seeded(Stack)
    first = start(model, config(stage))
    close(train(first, range(2)), train_plain(plain, sgd(plain), range(2)))
    fit(first, 0, 0).backward()
    close(train(start(model, config(stage), adamw), range(2)), train_plain(plain, adamw(plain), range(2)))
    same_weights(model, plain)
    with pytest.raises(UsageError, match="newer engine"):
        first.step()


@contextlib.contextmanager
def failing(block, phase, error):
    def fail(*_):
        raise error("on purpose")

    register = {
        "before a block": block.register_forward_pre_hook,
        "in a block": block[1].register_forward_hook,
        "in backward": block[0].weight.register_hook,
    }[phase]
    with register(fail), pytest.raises(error, match="on purpose"):
        yield


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("phase", ["before a block", "in a block", "in backward"])
@everywhere
def test_an_exception_on_all_ranks_leaves_the_engine_usable(stage, phase, error):
    def passes(model, rank, step, backward):
        if hasattr(model, "module"):
            with failing(model.blocks[step], phase, error):
                once(model if step else model.module, rank, step + 9, backward)
            (model.module if step else model).zero_grad()
        backward(fit(model, rank, step, path=[0, 1]))

    loop_parity(Stack, config(stage, reduce_bucket_size=80), passes, steps=2)


@pytest.mark.parametrize("phase", ["in a block", "in backward"])
@everywhere
def test_ranks_can_tell_each_other_of_an_exception_on_one(stage, phase):
    def passes(model, rank, step, backward):
        if hasattr(model, "module"):
            with failing(model.blocks[1], phase, MemoryError) if rank == step else contextlib.nullcontext():
                loss = fit(model, rank, step + 9)
                if phase == "in backward":
                    backward(loss)
            dist.barrier()
            model.zero_grad()
        once(model, rank, step, backward)

    loop_parity(Stack, config(stage, reduce_bucket_size=80), passes, steps=2)


@everywhere
def test_a_rank_that_fails_in_forward_skips_its_batch(stage):
    def passes(model, rank, step, backward):
        block = module_of(model).blocks[1]
        with failing(block, "in a block", MemoryError) if rank == step else contextlib.nullcontext():
            once(model, rank, step, backward)

    loop_parity(Stack, config(stage), passes)


@pytest.mark.parametrize("ending", ["destroyed", "dropped"])
@everywhere
def test_engines_leak_nothing(stage, ending):
    def use_an_engine():
        engine = start(Stack(), config(stage), adamw)
        train(engine, range(1))
        engine.backward(fit(engine, 0, 1) + engine.blocks[0][0].weight.sum())
        torch.func.grad(lambda x: engine(x).sum())(batch(0, 0))
        if ending == "destroyed":
            engine.destroy()
        return weakref.ref(engine.module)

    def census():
        while gc.collect():  # A flat becomes garbage only once its parameters have been collected.
            pass
        alive = sum(issubclass(type(each), (torch.Tensor, FlatParam)) for each in gc.get_objects())
        with open("/proc/self/maps") as maps:
            mappings = sum("/dev/shm" in line or "memfd" in line for line in maps)
        return alive, mappings, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    use_an_engine()
    before = census()
    models = [use_an_engine() for _ in range(3)]
    assert census() == before
    assert [model() for model in models] == [None] * 3


@everywhere
def test_the_model_outlives_its_engine(stage):
    engine, plain = start(seeded(Stack), config(stage)), seeded(Stack)
    model = engine.module
    train(engine, range(1))
    train_plain(plain, sgd(plain), range(1))
    engine.destroy()
    for each in (model, plain):
        fit(each, 0, 5).backward()
    close([param.grad for param in model.parameters()], [param.grad for param in plain.parameters()])


def assign_gradient(model):
    model.head.bias.grad = torch.ones(3)


@pytest.mark.parametrize("drop", [nn.Module.zero_grad, assign_gradient])
@everywhere
def test_a_kept_gradient_does_not_follow_later_ones(stage, drop):
    engine = start(seeded(Stack), config(stage))
    param = engine.module.head.bias
    engine.backward(fit(engine, dist.get_rank(), 0))
    kept = param.grad
    drop(engine.module)
    engine.backward(fit(engine, dist.get_rank(), 1))
    for use in (kept.sum, kept.detach().sum, lambda: setattr(param, "grad", kept)):
        with pytest.raises(UsageError, match=r"head\.bias is gone"):
            use()


@everywhere
def test_gradients_changed_in_place_to_other_values_on_each_rank(stage):
    engine = start(seeded(Stack), config(stage))
    engine.backward(fit(engine, dist.get_rank(), 0))
    engine.module.head.bias.grad += dist.get_rank()
    with pytest.raises(UsageError, match="different values on different ranks"):
        engine.step()
    engine.zero_grad()
    train(engine, [0])
