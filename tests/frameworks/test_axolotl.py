import json
import os

import pytest
import yaml
from ecosystem import jobs

from frameworks.comparison import SETTINGS, Comparison, config_file, conversations, run_enabled

ANSWERS = {"type": {"field_instruction": "question", "field_output": "chosen", "format": "{instruction}"}}
JOBS = {
    "sft": ({}, ANSWERS),
    "lora": ({"adapter": "lora", "lora_r": 3, "lora_alpha": 6, "lora_dropout": 0, "lora_target_linear": True}, ANSWERS),
    "dpo": ({"rl": "dpo"}, {"type": {"field_prompt": "question", "prompt_format": "{prompt}"}, "split": "train"}),
}
SHARED = ("bf16", "fp16", "gradient_accumulation_steps", "max_steps", "save_steps", "logging_steps", "learning_rate")


def job_file(folder, job, output, deepspeed):
    own, dataset = JOBS[job]
    options = {key: SETTINGS[key] for key in (*SHARED, "adam_epsilon", "weight_decay", "ddp_backend")} | own
    options |= {"base_model": str(folder / "model"), "micro_batch_size": 2, "sequence_len": 32, "warmup_steps": 0}
    options |= {"datasets": [{"path": str(folder / "rows.json"), "ds_type": "json"} | dataset]}
    options |= {"dataset_prepared_path": str(folder / f"prepared-{job}"), "dataset_num_proc": 1}
    options |= {"output_dir": str(output), "deepspeed": deepspeed, "max_grad_norm": 1.0}
    # These kernels need a GPU.
    options |= dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"), False)
    path = folder / f"job-{os.getpid()}.yaml"
    path.write_text(yaml.safe_dump(options))
    return str(path)


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    from axolotl.cli.args import TrainerCliArgs
    from axolotl.cli.config import load_cfg
    from axolotl.cli.train import do_train

    folder = tmp_path_factory.mktemp("axolotl")
    jobs.pretrained(folder)
    rows = [{"question": question, "chosen": good, "rejected": bad} for question, good, bad in conversations()]
    (folder / "rows.json").write_text(json.dumps(rows))

    def train(job, output, deepspeed):
        if not deepspeed:
            os.environ["ACCELERATE_USE_CPU"] = "true"  # axolotl has no key for it, and DDP on CPU needs it.
        settings = load_cfg(job_file(folder, job, output, deepspeed))
        settings.device_map = None  # Below stage 3, axolotl would load the model onto a GPU.
        do_train(settings, TrainerCliArgs())

    return Comparison(train, folder)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("job", JOBS)
def test_training_gives_the_losses_and_weights_of_ddp(comparison, job, stage):
    comparison.assert_same_as_ddp(job, stage)


@pytest.mark.parametrize(
    "command",
    [
        "axolotl train {} --launcher torchrun -- --standalone --nproc_per_node 2",
        "truezero run --nproc-per-node 2 -m axolotl.cli.train {}",
    ],
)
def test_its_command_line(comparison, tmp_path, command):
    file = job_file(comparison.folder, "sft", tmp_path / "output", config_file(tmp_path, 3))
    run_enabled([word.format(file) for word in command.split()])
    comparison.assert_same_as_ddp("sft", 3, tmp_path / "output")
