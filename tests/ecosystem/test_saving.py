"""Trainer and accelerate leave a whole checkpoint at every moment, and resume from a whole one."""

import os
import shutil
import threading

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from ecosystem import jobs
from transformers import trainer_utils

from support.ranks import run_ranks
from support.slow_saves import write_only_when_awaited
from truezero.checkpoint import writer


def trainer_for(path, output, config, **changes):
    args = jobs.arguments(output, config, **{"save_strategy": "steps", "save_steps": 1, "max_steps": 3} | changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    return transformers.Trainer(model, args, train_dataset=jobs.token_rows())


def in_background():
    return jobs.config(2) | {"checkpoint": {"async_save": True}}


def whole(output):
    return sorted(path.parts[-3] for path in output.glob("checkpoint-*/global_step*/manifest.json"))


def test_a_limit_of_one_keeps_the_old_checkpoint_while_the_new_one_is_written(tmp_path):
    path, output = jobs.pretrained(tmp_path), tmp_path / "out"

    def script():
        gate, write_part, seen = threading.Semaphore(0), writer._Save.write_part, []
        writer._Save.write_part = lambda *args: (gate.acquire(), write_part(*args))

        class Look(transformers.TrainerCallback):
            def on_save(self, *args, **kwargs):
                seen.append(whole(output))
                gate.release()

        trainer = trainer_for(path, output, in_background(), save_total_limit=1)
        trainer.add_callback(Look())
        trainer.train()
        return seen

    assert run_ranks(script)[0] == [[], ["checkpoint-1"], ["checkpoint-2"]]
    assert whole(output) == os.listdir(output) == ["checkpoint-3"]


@pytest.mark.parametrize("unwritten", ["manifest.json", pytest.param("trainer_state.json", marks=pytest.mark.slow)])
def test_the_automatic_resume_passes_over_a_save_that_was_killed(tmp_path, unwritten):
    path, output = jobs.pretrained(tmp_path), tmp_path / "out"

    def script(resume):
        trainer = trainer_for(path, output, in_background())
        trainer.train(resume_from_checkpoint=resume)
        return jobs.outcome(trainer, output)

    want = run_ranks(lambda: script(False), 1)
    next((output / "checkpoint-3").rglob(unwritten)).unlink()
    jobs.assert_same(run_ranks(lambda: script(True), 1), want, tolerance=0)
    assert whole(output) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]


def test_the_rotation_deletes_a_killed_save_before_a_whole_one(tmp_path):
    for step in (1, 2, 3):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}" / "training_args.bin").touch()
        (tmp_path / f"checkpoint-{step}" / "trainer_state.json").write_text('{"global_step": 1}')
    (tmp_path / "checkpoint-3" / "global_step3").mkdir()
    trainer_utils.rotate_checkpoints(str(tmp_path), save_total_limit=1, use_mtime=False)
    assert os.listdir(tmp_path) == ["checkpoint-2"]


@pytest.mark.slow
def test_accelerates_limit_deletes_only_once_the_newest_is_whole(tmp_path):
    def script():
        write_only_when_awaited()
        config = in_background() | {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
        project = accelerate.utils.ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2)
        accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, project_config=project)
        model, seen, remove = torch.nn.Linear(3, 3), [], shutil.rmtree
        accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))

        def remove_and_look(folder, **kwargs):
            remove(folder, **kwargs)
            if os.path.basename(folder).startswith("checkpoint_"):
                seen.append([path.parts[-3] for path in tmp_path.glob("checkpoints/*/*/manifest.json")])

        shutil.rmtree = remove_and_look
        for _ in range(3):
            accelerator.save_state()
        writer.finish_background_save()
        return seen

    seen = run_ranks(script)[0]
    assert seen == [["checkpoint_1"]], seen


def test_save_model_writes_the_model_at_stage_3_without_the_gather_key(tmp_path):
    path, output, config = jobs.pretrained(tmp_path), tmp_path / "out", jobs.config(3)
    del config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"]

    def script():
        trainer = trainer_for(path, output, config, save_strategy="no", max_steps=1)
        trainer.train()
        trainer.save_model()
        dist.barrier()
        return {name: param.detach().clone() for name, param in trainer.model.named_parameters()}

    jobs.assert_same(run_ranks(script)[0], jobs.saved_weights(output), tolerance=0)
