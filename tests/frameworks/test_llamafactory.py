import importlib.util
import json
import os
import sys

import pytest
import yaml
from ecosystem import jobs

from frameworks.comparison import SETTINGS, Comparison, config_file, conversations, run_enabled

JOBS = {
    "sft": {"stage": "sft", "finetuning_type": "full", "dataset": "answers"},
    "lora": {"stage": "sft", "finetuning_type": "lora", "lora_rank": 3, "dataset": "answers"},
    "dpo": {"stage": "dpo", "finetuning_type": "full", "dataset": "pairs"},
}


def options(folder, job, output, deepspeed):
    shared = {"model_name_or_path": str(folder / "model"), "dataset_dir": str(folder), "template": "default"}
    return SETTINGS | shared | JOBS[job] | {"do_train": True, "output_dir": str(output), "deepspeed": deepspeed}


@pytest.fixture(scope="module")
def blanks(tmp_path_factory):
    """A folder on the path with an empty torchaudio, which LLaMA-Factory always imports but needs only for sound."""
    folder = tmp_path_factory.mktemp("blanks")
    if importlib.util.find_spec("torchaudio") is None:
        (folder / "torchaudio.py").touch()
    sys.path.append(str(folder))
    return str(folder)


@pytest.fixture(scope="module")
def comparison(tmp_path_factory, blanks):
    from llamafactory.train.tuner import run_exp

    folder = tmp_path_factory.mktemp("llamafactory")
    jobs.pretrained(folder)
    rows = [{"instruction": question, "output": good, "rejected": bad} for question, good, bad in conversations()]
    (folder / "rows.json").write_text(json.dumps(rows))
    answers = {"file_name": "rows.json", "columns": {"prompt": "instruction", "response": "output"}}
    pairs = {"ranking": True, "columns": {"prompt": "instruction", "chosen": "output", "rejected": "rejected"}}
    (folder / "dataset_info.json").write_text(json.dumps({"answers": answers, "pairs": answers | pairs}))
    return Comparison(lambda *arguments: run_exp(options(folder, *arguments)), folder)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("job", JOBS)
def test_training_gives_the_losses_and_weights_of_ddp(comparison, job, stage):
    comparison.assert_same_as_ddp(job, stage)


def test_its_own_command(comparison, blanks, tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text(yaml.safe_dump(options(comparison.folder, "sft", tmp_path / "output", config_file(tmp_path, 3))))
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), blanks]))
    run_enabled(["llamafactory-cli", "train", file], FORCE_TORCHRUN="1", PYTHONPATH=path)
    comparison.assert_same_as_ddp("sft", 3, tmp_path / "output")
