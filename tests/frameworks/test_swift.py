import json

import pytest
from ecosystem import jobs
from swift.pipelines import rlhf_main, sft_main

from frameworks.comparison import SETTINGS, Comparison, conversations, run_enabled

JOBS = {
    "sft": (sft_main, {"tuner_type": "full"}),
    "lora": (sft_main, {"tuner_type": "lora", "lora_rank": 3, "lora_dropout": 0}),
    "dpo": (rlhf_main, {"tuner_type": "full", "rlhf_type": "dpo"}),
}


def command_line(folder, job, output, deepspeed):
    model = {"model": folder / "model", "model_type": "llama", "template": "default", "torch_dtype": "float32"}
    data = {"dataset": folder / ("pairs.json" if job == "dpo" else "answers.json"), "dataloader_num_workers": 0}
    # check_model would ask ModelScope for a newer version of the model.
    options = SETTINGS | model | data | JOBS[job][1] | {"output_dir": output, "check_model": False}
    options |= {"deepspeed": deepspeed} if deepspeed else {}
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swift")
    jobs.pretrained(folder)
    rows = [{"query": question, "response": good, "rejected_response": bad} for question, good, bad in conversations()]
    (folder / "pairs.json").write_text(json.dumps(rows))
    (folder / "answers.json").write_text(json.dumps([{key: row[key] for key in ("query", "response")} for row in rows]))
    return Comparison(lambda job, *rest: JOBS[job][0](command_line(folder, job, *rest)), folder)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("job", JOBS)
def test_training_gives_the_losses_and_weights_of_ddp(comparison, job, stage):
    comparison.assert_same_as_ddp(job, stage)


def test_its_own_command_and_its_own_config(comparison, tmp_path):
    run_enabled(["swift", "sft", *command_line(comparison.folder, "sft", tmp_path, "zero3")])
    comparison.assert_same_as_ddp("sft", 3, tmp_path)
