import argparse
import os
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from support.checkpoints import DEEPSPEED_FIXTURES, FIXTURES, assert_same, flip_byte
from truezero.checkpoint.contents import optimizer_key
from truezero.checkpoint.formats import open_checkpoint
from truezero.errors import CheckpointError

OPTIMIZER_FILE = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
MODEL_FILE = "zero_pp_rank_0_mp_rank_00_model_states.pt"


@pytest.mark.parametrize("fixture", DEEPSPEED_FIXTURES, ids=lambda path: path.name)
def test_weights_and_moments_equal_what_deepspeed_reported(fixture):
    with open_checkpoint(fixture) as checkpoint:
        keys = {f"weight/{name}": key for name, key in checkpoint.model_keys().items()}
        for name, state in checkpoint.run.optimizer.state.items():
            keys |= {f"{moment}/{name}": optimizer_key(name, moment) for moment in state.tensors}
            assert state.values == {"step": 3}
        got = {name: checkpoint.read_whole(key) for name, key in keys.items()}
        assert_same(checkpoint.read("weight/fc1.weight", 80, 170), got["weight/fc1.weight"].flatten()[80:170])
        assert checkpoint.client_state() == {}
    got["weight/frozen.weight"] = got["weight/frozen.weight"].float()
    assert_same(got, safetensors.torch.load_file(fixture / "expected.safetensors"))
    run = checkpoint.run
    assert (run.stage, run.global_steps, run.frozen) == (int(fixture.name[4]), 3, ["frozen.weight"])
    assert [(len(group.parameters), group.settings["lr"]) for group in run.optimizer.groups] == [(3, 1e-2), (6, 5e-3)]


def test_round_robin_order_the_loss_scale_and_the_schedule_are_read():
    path = FIXTURES / "deepspeed" / "zero2_fp16_round_robin_2ranks" / "global_step3"
    rounded = dict(torch.load(path / "mp_rank_00_model_states.pt")["module"])
    with open_checkpoint(path) as checkpoint:
        masters = {name: checkpoint.read_whole(key) for name, key in checkpoint.model_keys().items()}
    assert masters["fc1.weight"].dtype == torch.float32
    assert_same({name: value.to(rounded[name].dtype) for name, value in masters.items()}, rounded)
    assert checkpoint.run.loss_scale["scale"] == 256
    assert checkpoint.run.scheduler == {"last_batch_iteration": 2}


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(FIXTURES / "deepspeed" / "zero3_fp32_3ranks" / "global_step3", tmp_path / "tag")


def edit_model_file(saved, **entries):
    torch.save(torch.load(saved / MODEL_FILE) | entries, saved / MODEL_FILE)


def test_client_state_may_hold_arguments_and_arrays(saved):
    edit_model_file(saved, args=argparse.Namespace(lr=0.1), rng=np.arange(3, dtype=np.uint32), best=np.float64(0.5))
    with open_checkpoint(saved) as checkpoint:
        state = checkpoint.client_state()
    assert (state["args"].lr, state["rng"].tolist(), state["best"]) == (0.1, [0, 1, 2], 0.5)


def test_a_pickle_that_would_run_code_is_refused(saved, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    edit_model_file(saved, extra=MakesAFolder())
    with pytest.raises(CheckpointError, match=f"{MODEL_FILE} holds a pickled posix.mkdir"):
        open_checkpoint(saved)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("damage", ["missing", "cut", "altered", "foreign"])
def test_a_bad_file_is_refused_by_name(saved, damage):
    path = saved / OPTIMIZER_FILE
    if damage == "missing":
        path.unlink()
    elif damage == "cut":
        os.truncate(path, path.stat().st_size // 2)
    elif damage == "altered":
        with zipfile.ZipFile(path) as archive:
            values = archive.read(next(name for name in archive.namelist() if name.endswith("data/1")))
        flip_byte(path, path.read_bytes().index(values) + 100)
    else:
        shutil.copy(FIXTURES / "deepspeed" / "zero1_fp32_2ranks" / "global_step3" / OPTIMIZER_FILE, path)
    with pytest.raises(CheckpointError, match=OPTIMIZER_FILE):
        open_checkpoint(saved)


def test_a_folder_that_mixes_two_saves_is_refused(saved):
    edit_model_file(saved, global_steps=4)
    with pytest.raises(CheckpointError, match="mixes two saves"):
        open_checkpoint(saved)


def test_tensor_parallel_checkpoints_are_refused_by_name(saved):
    (saved / "mp_rank_01_model_states.pt").touch()
    with pytest.raises(CheckpointError, match="tensor or pipeline parallelism"):
        open_checkpoint(saved)
