"""The step line under Trainer and accelerate, which would silence DeepSpeed's."""

import json
import logging.handlers
import re

import accelerate
import pytest
import transformers
from ecosystem import accelerate_loop, jobs

from support.ranks import run_ranks


def step_lines(work):
    def script():
        logging.getLogger("truezero").addHandler(handler := logging.handlers.BufferingHandler(1000))
        work()
        return [line for record in handler.buffer if re.match(r"step \d", line := record.getMessage())]

    return run_ranks(script)[0]


def test_trainer_prints_as_often_as_the_config_says(tmp_path):
    def train():
        args = jobs.arguments(tmp_path, jobs.config(3) | {"steps_per_print": 2})
        transformers.Trainer(transformers.LlamaForCausalLM(jobs.model_config()), args, None, jobs.token_rows()).train()

    lines = step_lines(train)
    assert [line.split(" | ")[0] for line in lines] == ["step 2", "step 4"]
    assert all("loss" in line and "tokens/s" in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "count"), [(1, 5), ("auto", 0)])
def test_a_loop_under_accelerate_does_too(tmp_path, steps, count):
    (tmp_path / "ds.json").write_text(json.dumps(jobs.config(2, reduce_bucket_size=100) | {"steps_per_print": steps}))

    def train():
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=str(tmp_path / "ds.json"))
        accelerate_loop.main(tmp_path, deepspeed_plugin=plugin)

    assert len(step_lines(train)) == count
