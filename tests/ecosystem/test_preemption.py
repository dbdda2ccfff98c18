"""Trainer saves its own kind of checkpoint when one rank gets a signal, and resumes from it exactly."""

import functools
import signal
from unittest import mock

import pytest
import torch.distributed as dist
import transformers
from ecosystem import jobs
from transformers import trainer_jit_checkpoint


def fine_tuning(path, event, *, signals=False, resume=None, jit=True):
    """Runs that are compared need the same callbacks, which decide where the clipping happens and so how it rounds."""

    def interrupt(self, args, state, control, **kwargs):
        if signals and state.global_step == 1 and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    def script(output, deepspeed):
        # Trainer's own handler starts a timer, which would go off at a step that depends on the machine's load.
        trainer_jit_checkpoint.threading = mock.Mock()
        args = jobs.arguments(output, deepspeed, enable_jit_checkpoint=jit)
        callbacks = [type("Interrupt", (transformers.TrainerCallback,), {event: interrupt})()]
        model = transformers.AutoModelForCausalLM.from_pretrained(path, attention_dropout=0.2)
        trainer = transformers.Trainer(model, args, train_dataset=jobs.token_rows(), callbacks=callbacks)
        try:
            trainer.train(resume_from_checkpoint=resume and str(resume))
        except SystemExit as end:
            return end.code
        return jobs.outcome(trainer, output)["saved"]

    return script


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "by_config"), [("on_step_begin", False), ("on_pre_optimizer_step", False), ("on_substep_end", True)]
)
def test_the_resumed_run_equals_the_unbroken_one(tmp_path, event, by_config):
    path, config = jobs.pretrained(tmp_path), jobs.config(3)
    script = functools.partial(fine_tuning, path, event, jit=not by_config)
    want = jobs.launch(script(), tmp_path / "unbroken", config)
    root = tmp_path / ("preempted" if by_config else "first")
    asking = config | {"checkpoint": {"preemption_dir": str(root)}} if by_config else config
    ends = jobs.launch(script(signals=True), tmp_path / "first", asking)
    assert not by_config or ends == [75, 75]
    assert [each.name for each in root.glob("checkpoint-*")] == ["checkpoint-2"]
    got = jobs.launch(script(resume=root / "checkpoint-2"), tmp_path / "second", config)
    jobs.assert_same(got, want, tolerance=0)


@pytest.mark.slow
def test_the_run_is_saved_although_the_model_file_cannot_be_written(tmp_path):
    path, config, root = jobs.pretrained(tmp_path), jobs.config(3), tmp_path / "first"
    script = functools.partial(fine_tuning, path, "on_step_begin")

    def failing(output, deepspeed):
        transformers.PreTrainedModel.save_pretrained = mock.Mock(side_effect=TypeError("a config that is no JSON"))
        return script(signals=True)(output, deepspeed)

    assert all("a config that is no JSON" in end for end in jobs.launch(failing, root, config))
    got = jobs.launch(script(resume=root / "checkpoint-2"), tmp_path / "second", config)
    jobs.assert_same(got, jobs.launch(script(), tmp_path / "unbroken", config), tolerance=0)
