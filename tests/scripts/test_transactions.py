"""Nobody sees, saves or continues from half a step."""

import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

import truezero
import truezero.utils.zero_to_fp32
from scripts.optimizers import RowWise
from support.pool import pooled
from support.training import (
    Stack,
    batch,
    close,
    config,
    masters,
    same_weights,
    seeded,
    sgd,
    squared,
    start,
    train,
    train_plain,
    weights,
)
from truezero.errors import CheckpointError, UsageError


def after_the_first_flat(engine, action):
    """Run `action` once in the middle of the next update."""
    updater = engine.optimizer.updater

    def once(*args):
        del updater._update_flat
        updater._update_flat(*args)
        action()

    updater._update_flat = once


def plain_after(steps, accumulation=1):
    plain = seeded(Stack)
    train_plain(plain, sgd(plain), range(steps), accumulation=accumulation)
    return plain


def resumed(folder, settings):
    engine = start(seeded(Stack, 1), settings)
    engine.load_checkpoint(folder)
    return engine


@pooled
def test_ctrl_c_during_the_update_comes_after_it():
    engine = start(seeded(Stack), config(3))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    after_the_first_flat(engine, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(engine, [0])
    train(engine, [1])
    same_weights(engine.module, plain_after(2))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("during", ["backward", "update"])
@pooled
def test_a_signal_handler_that_saves_gets_a_state_that_resumes(tmp_path, stage, during):
    engine = start(seeded(Stack), config(stage))
    train(engine, [0])
    earlier = signal.signal(signal.SIGTERM, lambda *_: engine.save_checkpoint(tmp_path))
    if during == "update":
        after_the_first_flat(engine, lambda: signal.raise_signal(signal.SIGTERM))
    else:
        engine.module.blocks[1][0].weight.register_hook(lambda _: signal.raise_signal(signal.SIGTERM))
    train(engine, [1])
    signal.signal(signal.SIGTERM, earlier)
    train(again := resumed(tmp_path, config(stage)), [2])
    same_weights(again.module, plain_after(3))


@pytest.mark.parametrize("during", ["backward", "update"])
@pooled
def test_a_save_from_a_hook_is_refused(tmp_path, during):
    engine = start(seeded(Stack), config(2))
    if during == "update":
        engine.optimizer.register_step_post_hook(lambda *_: engine.save_checkpoint(tmp_path))
    else:
        engine.module.head.weight.register_hook(lambda _: engine.save_checkpoint(tmp_path))
    with pytest.raises(UsageError, match="half changed"):
        train(engine, [0])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failing", [(0, 1, 2), (1,)])
@pooled(ranks=3)
def test_after_an_update_that_raised_only_a_load_goes_on(tmp_path, failing):
    def fail():
        if dist.get_rank() in failing:
            raise torch.OutOfMemoryError("planted")

    engine = start(seeded(Stack), config(3))
    train(engine, [0]), engine.save_checkpoint(tmp_path)
    after_the_first_flat(engine, fail)
    with pytest.raises(RuntimeError, match="planted"):
        train(engine, [1])
    for action in (lambda: squared(engine, 0, 0), engine.step, lambda: engine.save_checkpoint(tmp_path, "half")):
        with pytest.raises(UsageError, match=r"half done.*planted"):
            action()
    engine.load_checkpoint(tmp_path)
    train(engine, [1])
    same_weights(engine.module, plain_after(2))


@pooled
def test_a_load_drops_the_state_that_a_failed_first_update_made(tmp_path):
    class Failing(RowWise):
        fails = False

        def step(self):
            super().step()
            assert not self.fails

    engine, plain = start(seeded(Stack), config(2), lambda model: Failing(model.parameters())), seeded(Stack)
    engine.save_checkpoint(tmp_path)
    engine.optimizer.optimizer.fails = dist.get_rank() == 1
    with pytest.raises(UsageError, match="AssertionError"):
        train(engine, [0])
    engine.optimizer.optimizer.fails = False
    engine.load_checkpoint(tmp_path)
    train(engine, [1]), train_plain(plain, RowWise(plain.parameters()), [1])
    same_weights(engine.module, plain)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("script_steps", [False, True])
@pooled
def test_a_save_between_backward_and_step_resumes_as_the_unbroken_run(tmp_path, accumulation, script_steps):
    engine = start(seeded(Stack), config(2, accumulation))
    train(engine, [0])
    engine.backward(squared(engine, dist.get_rank(), 1))
    engine.save_checkpoint(tmp_path)
    again = resumed(tmp_path, config(3, accumulation))
    if script_steps:
        again.step()
    train(again, [2, 3])
    assert again.global_steps == 4 // accumulation
    same_weights(again.module, plain_after(4, accumulation))


CLEARS = {
    "engine": lambda engine: engine.zero_grad(),
    "model": lambda engine: engine.module.zero_grad(),
    "in place": lambda engine: engine.module.zero_grad(set_to_none=False),
}


@pytest.mark.parametrize("clear", CLEARS)
@pooled
def test_what_a_resumed_loop_does_before_its_forward_belongs_to_the_next_step(tmp_path, clear):
    def run(engine, steps):
        for step in steps:
            CLEARS[clear](engine)
            engine.optimizer.param_groups[0]["lr"] = 0.05 / (1 + step)
            engine.backward(squared(engine, dist.get_rank(), step))
            if step == 1:
                engine.save_checkpoint(tmp_path)
            engine.step()
        return weights(engine.module)

    want = run(start(seeded(Stack), config(2)), range(4))
    close(run(resumed(tmp_path, config(2)), range(2, 4)), want, 0)


@pooled
def test_a_script_that_takes_the_owed_step_itself_may_first_drop_a_gradient(tmp_path):
    engine = start(seeded(Stack), config(2))
    engine.backward(squared(engine, dist.get_rank(), 0)), engine.save_checkpoint(tmp_path)
    again = resumed(tmp_path, config(2))
    for each in (engine, again):
        each.module.head.weight.grad = None
        each.step()
    close(weights(again.module), weights(engine.module), 0)


@pooled
def test_a_save_with_the_ranks_at_other_points_of_the_loop_is_refused(tmp_path):
    engine = start(seeded(Stack), config(1, 4))
    if dist.get_rank() == 0:
        train(engine, [0])
    with pytest.raises(CheckpointError, match="same point of the loop"):
        engine.save_checkpoint(tmp_path)


@pooled
def test_weights_that_were_trained_and_then_frozen_are_not_excluded(tmp_path):
    def build():
        model = Stack()
        model.blocks[2].requires_grad_(False)
        return model

    engine = start(seeded(build), config(3))
    train(engine, range(2))
    engine.module.blocks[0].requires_grad_(False)
    engine.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
    saved = truezero.utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path)
    close(saved, {name: values for name, values in masters(engine.module).items() if "blocks.2" not in name}, 0)


@pytest.mark.parametrize(("key", "value"), [("lr", 0), ("lr", torch.tensor(0.5)), ("maximize", True)])
@pooled
def test_settings_of_any_type_are_compared(key, value):
    engine = start(seeded(Stack), config(2))
    if dist.get_rank():
        engine.optimizer.param_groups[0][key] = value
    with pytest.raises(UsageError, match=f"{key} of group 0"):
        train(engine, [0])


@pooled
def test_ranks_whose_learning_rates_differ_do_not_step():
    engine = start(seeded(Stack), config(2))
    engine.optimizer.param_groups[0]["lr"] = 0.05 * (1 + dist.get_rank())
    with pytest.raises(UsageError, match=r"lr of group 0 is 0\.05 on rank 0, and 0\.1 on rank 1"):
        train(engine, [0])
    same_weights(engine.module, seeded(Stack), 0)
    engine.optimizer.param_groups[0]["lr"] = 0.05
    engine.step()
    same_weights(engine.module, plain_after(1))


def run_on_loader(folder, skips=0, stop=None, rewinds=False, looks=False):
    model, data = seeded(lambda: nn.Linear(11, 3)), torch.cat([batch(0, step) for step in range(16)])
    engine, _, loader, _ = truezero.initialize(model=model, optimizer=sgd(model), config=config(2), training_data=data)
    if (folder / "latest").exists():
        engine.load_checkpoint(folder)
    if rewinds:
        loader.load_state_dict(loader.state_dict() | {"position": 0})
    for index, rows in enumerate(loader):
        rows = rows * 1 if looks else rows
        if index >= skips:
            engine.backward(engine(rows).square().mean()), engine.step()
        if engine.global_steps == stop:
            return engine.save_checkpoint(folder)
    return weights(model)


@pytest.mark.parametrize("how", [{}, {"skips": 3, "rewinds": True}])
@pooled
def test_a_resumed_loader_gives_every_batch_once(tmp_path, how):
    want = run_on_loader(tmp_path)
    run_on_loader(tmp_path, stop=3)
    close(run_on_loader(tmp_path, **how), want, 0)


@pytest.mark.parametrize("looks", [False, True])
@pooled
def test_a_script_that_also_skips_batches_itself_is_stopped(tmp_path, looks):
    run_on_loader(tmp_path, stop=3)
    with pytest.raises(UsageError, match="skips batches after load_checkpoint"):
        run_on_loader(tmp_path, skips=3, looks=looks)
