"""Trainer saves its own kind of checkpoint when one rank gets a signal, and resumes from it exactly."""

import signal

import pytest
import torch.distributed as dist
import transformers
from ecosystem import jobs


def fine_tuning(path, event=None, resume=None, **changes):
    def interrupt(self, args, state, control, **kwargs):
        if state.global_step == 1 and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed, **changes)
        callbacks = [type("Interrupt", (transformers.TrainerCallback,), {event: interrupt})()] if event else []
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
    want = jobs.launch(fine_tuning(path), tmp_path / "unbroken", config)
    root = tmp_path / ("preempted" if by_config else "first")
    asking = config | {"checkpoint": {"preemption_dir": str(root)}} if by_config else config
    ends = jobs.launch(fine_tuning(path, event, enable_jit_checkpoint=not by_config), tmp_path / "first", asking)
    assert not by_config or ends == [75, 75]
    assert [each.name for each in root.glob("checkpoint-*")] == ["checkpoint-2"]
    got = jobs.launch(fine_tuning(path, resume=root / "checkpoint-2"), tmp_path / "second", config)
    jobs.assert_same(got, want, tolerance=0)
