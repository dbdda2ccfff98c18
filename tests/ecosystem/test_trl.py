import json
import os
import subprocess
import sys

import datasets
import peft
import pytest
import torch
import transformers
import trl
from ecosystem import jobs

from truezero.compat import alias

LORA = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])


def supervised(path, resume=None, adapter=None, **changes):
    trainer_class = trl.SFTTrainer  # imported before the ranks are forked

    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed, trl.SFTConfig, **changes)
        data = datasets.Dataset.from_dict({"prompt": jobs.sentences(0), "completion": jobs.sentences(1)})
        transformers.set_seed(0)
        trainer = trainer_class(path, args, train_dataset=data, peft_config=adapter)
        trainer.train(resume_from_checkpoint=resume and str(resume))
        return jobs.outcome(trainer, output, ("loss", "grad_norm", "mean_token_accuracy"))

    return script


@pytest.mark.parametrize("adapter", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("tied", [False, True])
def test_sft(tmp_path, adapter, tied):
    script = supervised(jobs.pretrained(tmp_path, tie_word_embeddings=tied), adapter=adapter)
    jobs.assert_same_as_ddp(script, tmp_path, jobs.config(2), jobs.config(3))


@pytest.mark.slow
def test_hpz_changes_no_loss_after_loading_or_resuming(tmp_path):
    """DeepSpeed's secondary partition kept the weights from before a load, so its first step used those."""
    path, settings = jobs.pretrained(tmp_path), {"save_strategy": "steps", "save_steps": 2, "max_steps": 3}
    hpz = jobs.config(3, zero_hpz_partition_size=2)
    want = jobs.launch(supervised(path, **settings), tmp_path / "without", jobs.config(3), ranks=4)
    jobs.assert_same(jobs.launch(supervised(path, **settings), tmp_path / "with", hpz, ranks=4), want, tolerance=0)
    resumed = supervised(path, resume=tmp_path / "with/checkpoint-2", **settings)
    jobs.assert_same(jobs.launch(resumed, tmp_path / "resumed", hpz, ranks=4), want, tolerance=0)


@pytest.mark.parametrize("reference", ["model", "precomputed", "adapter switched off"])
def test_dpo(tmp_path, reference):
    path, trainer_class = jobs.pretrained(tmp_path), trl.DPOTrainer

    def script(output, deepspeed):
        args = jobs.arguments(output, deepspeed, trl.DPOConfig, precompute_ref_log_probs=reference == "precomputed")
        texts = {key: jobs.sentences(seed) for seed, key in enumerate(["prompt", "chosen", "rejected"])}
        datasets.Dataset.from_dict(texts).save_to_disk(output / f"data{args.process_index}")
        torch.distributed.barrier()
        data = datasets.load_from_disk(output / "data0")
        transformers.set_seed(0)
        adapter = LORA if reference == "adapter switched off" else None
        trainer = trainer_class(path, args=args, train_dataset=data, peft_config=adapter)
        assert reference != "model" or trainer.ref_model is not None
        trainer.train()
        return jobs.outcome(trainer, output, ("loss", "grad_norm", "rewards/margins"))

    jobs.assert_same_as_ddp(script, tmp_path, jobs.config(2), jobs.config(3))


@pytest.mark.parametrize("gather", [True, False])
def test_grpo(tmp_path, gather):
    path, trainer_class = jobs.pretrained(tmp_path), trl.GRPOTrainer

    def reward(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    def script(output, deepspeed):
        # All completions are of one length: under stage 3 a rank that is done keeps drawing random numbers.
        settings = {"num_generations": 2, "max_completion_length": 4, "generation_kwargs": {"min_new_tokens": 4}}
        args = jobs.arguments(output, deepspeed, trl.GRPOConfig, beta=0.1, ds3_gather_for_generation=gather, **settings)
        data = datasets.Dataset.from_dict({"prompt": jobs.sentences(0)})
        trainer = trainer_class(path, reward, args, train_dataset=data)
        trainer.train()
        return jobs.outcome(trainer, output, ("loss", "grad_norm", "reward", "kl"))

    want = jobs.assert_same_as_ddp(script, tmp_path, jobs.config(2), jobs.config(3))
    assert all(want[0]["log"]["grad_norm"])


@pytest.mark.slow
def test_trls_command_line(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.json").write_text(json.dumps([{"text": text} for text in jobs.sentences(0)]))
    (tmp_path / "ds.json").write_text(json.dumps(jobs.config(3)))
    options = f"--model_name_or_path {jobs.pretrained(tmp_path)} --dataset_name data --dtype float32 --bf16 false"
    options += " --use_cpu --report_to none --max_steps 3 --per_device_train_batch_size 2"
    options += " --learning_rate 1e-2 --adam_epsilon 1e-2"
    environment = os.environ | {"HF_HOME": str(tmp_path / "no settings"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    alias.add_to_environment(environment)  # As `truezero enable` would.
    commands = {
        "ddp": "truezero run --nproc-per-node 2 -m trl.scripts.sft --ddp_backend gloo",
        "run": "truezero run --nproc-per-node 2 -m trl.scripts.sft --deepspeed ds.json",
        "own": "trl.cli.main sft --standalone --nproc_per_node 2 --deepspeed ds.json",
    }
    for name, command in commands.items():
        words = [sys.executable, "-m", *command.split(), *options.split(), "--output_dir", name]
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stderr
        assert ("ZeRO stage 3" in done.stderr) == (name != "ddp")
        jobs.assert_same(jobs.saved_weights(tmp_path / name), jobs.saved_weights(tmp_path / "ddp"))
