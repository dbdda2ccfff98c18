"""The clipping, optimizer and schedule that a script gives to accelerate or Trainer are those that train."""

import contextlib

import accelerate
import pytest
import torch
import transformers
from ecosystem import accelerate_loop, jobs

from support.ranks import run_ranks
from support.training import weights
from truezero.errors import ConfigError, UsageError

slow = pytest.mark.slow
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


class Sign(torch.optim.Optimizer):
    """Its settings look like Adam's."""

    def __init__(self, params, lr=0.01, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                param.sub_(param.grad / (param.grad.abs() + 0.1), alpha=group["lr"])


def steep(model, rows):
    return 20 * accelerate_loop.loss_of(model, rows)


def assert_loop_equals_one_process(clip, *, steps=True, passes=1, leave_out=None, **plugin):
    """`clip` is given an accelerator or `torch.nn.utils`, which name their functions alike."""

    def run(accelerator=None):
        model, optimizer, rows = accelerate_loop.parts()
        schedule, batches = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), rows.chunk(8)
        if accelerator:
            model, optimizer, batches = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(rows, 3))
        for index, batch in enumerate(batches):
            (accelerator.backward if accelerator else torch.Tensor.backward)(steep(model, batch))
            if (index + 1) % passes == 0:
                clip(accelerator or torch.nn.utils, model.parameters())
                if steps or not accelerator:
                    if index != leave_out:
                        optimizer.step()
                    optimizer.zero_grad()
                schedule.step()
        return weights(getattr(model, "module", model))

    def script():
        got = run(accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(zero_stage=2, **plugin)))
        jobs.assert_same(got, run())

    run_ranks(script)


def at_three(tool, params):
    tool.clip_grad_norm_(params, 3.0)


def test_accelerates_clipping_by_norm():
    assert_loop_equals_one_process(at_three)


def test_accelerates_clipping_by_value():
    assert_loop_equals_one_process(lambda tool, params: tool.clip_grad_value_(params, 0.7))


@slow
def test_torchs_clipping_under_accelerate():
    assert_loop_equals_one_process(lambda _, params: at_three(torch.nn.utils, params))


def test_a_loop_for_deepspeed_that_never_steps_the_optimizer():
    assert_loop_equals_one_process(at_three, steps=False)


@slow
def test_a_loop_that_neither_clips_nor_steps():
    assert_loop_equals_one_process(lambda *_: None, steps=False, gradient_clipping=0.0)


@slow
def test_a_loop_that_leaves_a_step_out():
    assert_loop_equals_one_process(at_three, leave_out=2)


def test_a_config_that_would_undercut_accelerates_limit_stops_the_run():
    with pytest.raises(Exception, match=ConfigError.__name__):
        assert_loop_equals_one_process(at_three, gradient_clipping=1.0)


@slow
def test_passes_that_became_updates_of_their_own_stop_the_run():
    with pytest.raises(Exception, match=f"{UsageError.__name__}: The script ran several backward passes"):
        assert_loop_equals_one_process(lambda *_: None, passes=2)


def assert_accumulates_as_one_process(backward, accumulation=1):
    """`backward(accelerator, model, loss, is_last)` runs a pass, and the script steps after every second one."""

    def script():
        (model, optimizer, rows), (plain, plain_optimizer, _) = accelerate_loop.parts(), accelerate_loop.parts()
        plugin = accelerate.DeepSpeedPlugin(zero_stage=2, gradient_accumulation_steps=accumulation)
        accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
        engine, optimizer, _ = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(rows, 3))
        for index, batch in enumerate(rows.chunk(4)):
            backward(accelerator, engine, steep(engine, batch.chunk(2)[accelerator.process_index]), index % 2)
            (steep(plain, batch) / accumulation).backward()
            if index % 2:
                for tool, module, each in ((accelerator, model, optimizer), (torch.nn.utils, plain, plain_optimizer)):
                    at_three(tool, module.parameters())
                    each.step()
                    each.zero_grad()
        jobs.assert_same(weights(model), weights(plain))

    run_ranks(script)


def test_accumulating_by_hand_as_often_as_the_config_says():
    assert_accumulates_as_one_process(lambda accelerator, model, loss, is_last: accelerator.backward(loss), 2)


@pytest.mark.parametrize("syncs_last", [True, pytest.param(False, marks=slow)])
def test_accumulating_by_hand_under_no_sync_at_stage_2(syncs_last):
    def backward(accelerator, model, loss, is_last):
        with contextlib.nullcontext() if is_last and syncs_last else accelerator.no_sync(model):
            accelerator.backward(loss)

    assert_accumulates_as_one_process(backward)


def test_a_bare_backward_trains_under_accelerate():
    assert_accumulates_as_one_process(lambda accelerator, model, loss, is_last: loss.backward())


@slow
def test_a_bare_backward_with_the_configs_accumulation_stops_the_run():
    with pytest.raises(Exception, match=f"{UsageError.__name__}: optimizer.step.. found gradients"):
        assert_accumulates_as_one_process(lambda accelerator, model, loss, is_last: loss.backward(), 2)


def test_zero_grad_drops_what_another_models_loss_has_left():
    """As a generator's backward pass does in the discriminator."""

    def run(accelerator=None):
        model, optimizer, rows = accelerate_loop.parts()
        if accelerator:
            model, optimizer, _ = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(rows, 3))
        for batch in rows.chunk(3):
            optimizer.zero_grad()
            (accelerator.backward if accelerator else torch.Tensor.backward)(steep(model, batch))
            at_three(accelerator or torch.nn.utils, model.parameters())
            optimizer.step()
            (-steep(model, rows)).backward()
        return weights(getattr(model, "module", model))

    def script():
        jobs.assert_same(run(accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(zero_stage=2))), run())

    run_ranks(script)


def trained(given=lambda model: {}, rounds=1, kind=None, **changes):
    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed, **{"max_steps": 2} | changes)
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(jobs.model_config())
        trainer = (kind or transformers.Trainer)(model, args, train_dataset=jobs.token_rows(), **given(model))
        for _ in range(rounds):
            trainer.train()
        return jobs.outcome(trainer, output)

    return script


def assert_same_as_ddp(script, folder, deepspeed):
    jobs.assert_same(jobs.launch(script, folder / "zero", deepspeed), jobs.launch(script, folder / "ddp", None))


def without_key(stage, **zero):
    return {key: value for key, value in jobs.config(stage, **zero).items() if key != "gradient_clipping"}


def own_objects(model):
    optimizer = Sign(model.parameters())
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))}


def test_trainers_optimizer_schedule_and_limit_under_offload(tmp_path):
    assert_same_as_ddp(trained(own_objects, max_grad_norm=0.3), tmp_path, without_key(2, **OFFLOAD))


@slow
def test_trainers_limit_of_zero(tmp_path):
    assert_same_as_ddp(trained(max_grad_norm=0), tmp_path, without_key(2))


@slow
def test_trainers_objects_replace_the_configs(tmp_path):
    blocks = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}, "scheduler": {"type": "WarmupLR"}}
    assert_same_as_ddp(trained(own_objects), tmp_path, jobs.config(2) | blocks)


@slow
def test_trainers_objects_resume(tmp_path):
    def script(output, deepspeed):
        whole = trained(own_objects, save_strategy="steps", save_steps=1)(output, deepspeed)
        args = jobs.arguments(output, deepspeed, max_steps=2)
        model = transformers.LlamaForCausalLM(jobs.model_config())
        trainer = transformers.Trainer(model, args, train_dataset=jobs.token_rows(), **own_objects(model))
        trainer.train(str(output / "checkpoint-1"))
        jobs.assert_same(jobs.outcome(trainer, output), whole)

    jobs.launch(script, tmp_path, jobs.config(2))


@slow
def test_a_second_call_of_train_goes_on_with_a_new_schedule(tmp_path):
    assert_same_as_ddp(trained(rounds=2), tmp_path, jobs.config(2))


@slow
def test_a_callback_clips_before_trainers_step(tmp_path):
    class Clip(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.005)

    assert_same_as_ddp(trained(lambda model: {"callbacks": [Clip()]}, max_grad_norm=0.5), tmp_path, jobs.config(2))


@slow
def test_a_subclass_clips_in_its_training_step(tmp_path):
    class Clipping(transformers.Trainer):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            if self.accelerator.sync_gradients:
                torch.nn.utils.clip_grad_value_(model.parameters(), 0.02)
            return loss

    assert_same_as_ddp(trained(kind=Clipping, max_grad_norm=0.5), tmp_path, without_key(3))


@slow
def test_a_subclass_that_drives_the_engine_itself_is_clipped(tmp_path):
    class Driving(transformers.Trainer):
        def training_step(self, model, inputs, count):
            if not self.is_deepspeed_enabled:
                return super().training_step(model, inputs, count)
            model.backward(loss := self.compute_loss(model, inputs, num_items_in_batch=count), scale_wrt_gas=False)
            model.step()
            return loss.detach()

    assert_same_as_ddp(trained(kind=Driving, max_grad_norm=0.5), tmp_path, without_key(2))
