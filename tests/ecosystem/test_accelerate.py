import json
import os
import shutil
import subprocess
import sys
import sysconfig

import accelerate
import pytest
import torch
from ecosystem import accelerate_loop, jobs

from support.ranks import free_port, run_ranks
from truezero.compat import alias
from truezero.errors import UsageError


def assert_trained_like_one_process(folder, stage):
    result = torch.load(folder / "result.pt")
    assert result["stage"] == stage
    jobs.assert_same(dict(result["weights"]), dict(accelerate_loop.in_one_process()))


def plugin(stage):
    settings = {"gradient_accumulation_steps": accelerate_loop.ACCUMULATION, "zero3_save_16bit_model": True}
    return accelerate.DeepSpeedPlugin(zero_stage=stage, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_loop_with_saved_state_on_cpu_ranks(tmp_path, stage):
    run_ranks(lambda: accelerate_loop.main(tmp_path, deepspeed_plugin=plugin(stage)))
    assert_trained_like_one_process(tmp_path, stage)


def test_a_wrong_count_of_ranks_that_cannot_be_corrected_stops_the_run(tmp_path):
    def script():
        assert accelerate.PartialState().num_processes == 1
        with pytest.raises(UsageError, match="every rank would train on the same data"):
            accelerate_loop.main(tmp_path, deepspeed_plugin=plugin(2))

    run_ranks(script)


@pytest.mark.slow
def test_accelerate_launch(tmp_path):
    environment = os.environ | {"HF_HOME": str(tmp_path / "no settings")}
    alias.add_to_environment(environment)
    options = f"--use_deepspeed --num_processes 2 --main_process_port {free_port()} --zero_stage 3"
    options += " --zero3_save_16bit_model true --gradient_accumulation_steps 2"
    command = [sys.executable, "-m", "accelerate.commands.launch", *options.split(), accelerate_loop.__file__, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert_trained_like_one_process(tmp_path, 3)


@pytest.mark.slow
def test_the_command_that_check_prints_for_an_fsdp_file_trains_as_before(tmp_path):
    (tmp_path / "fsdp.yaml").write_text("distributed_type: FSDP\nnum_processes: 2\nfsdp_config:\n  fsdp_version: 2\n")
    shutil.copy(accelerate_loop.__file__, tmp_path / "train.py")
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    options = {"cwd": tmp_path, "env": environment, "text": True, "timeout": 300, "shell": True}
    printed = subprocess.check_output("truezero check fsdp.yaml", **options)
    (tmp_path / "ds_config.json").write_text(json.dumps(json.JSONDecoder().raw_decode(printed, printed.index("{"))[0]))
    command = printed[printed.index("ACCELERATE_USE") :].partition("train.py")[0]
    subprocess.run(f"{command} train.py .", check=True, **options)
    unclipped = dict(accelerate_loop.in_one_process(limit=1e9))
    jobs.assert_same(dict(torch.load(tmp_path / "result.pt")["weights"]), unclipped)
    assert not torch.allclose(unclipped["0.weight"], accelerate_loop.in_one_process()["0.weight"], atol=1e-3)
