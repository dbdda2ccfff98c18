"""Saving to bucket mounts."""

import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support import bucket
from support.checkpoints import (
    assert_same,
    own_batch,
    read_tensors,
    sample_tensors,
    tiny_engine,
    whole_state,
    write_tensors,
)
from support.ranks import run_ranks
from support.training import config, train
from truezero.checkpoint import commit, manifest, writer
from truezero.errors import CheckpointError
from truezero.utils import zero_to_fp32

MOUNTS = {"write once": {}, "deletes": {"deletes": True}, "overwrites": {"overwrites": True}}


@pytest.mark.parametrize("background", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rules", MOUNTS)
def test_the_newest_save_loads(tmp_path, rules, background):
    def main():
        bucket.mount(tmp_path, **MOUNTS[rules])
        settings = config(3) | {"checkpoint": {"async_save": background}}
        engine = tiny_engine(settings)
        for step, tag in enumerate(["a", "b", "b", "a"]):
            train(engine, [step], own_batch)
            engine.save_checkpoint(tmp_path, tag)
            resumed = tiny_engine(settings, seed=1)
            assert resumed.load_checkpoint(tmp_path)[0] == str(tmp_path / tag)
            assert_same(whole_state(resumed), whole_state(engine))

    run_ranks(main)
    if rules != "write once":
        assert (tmp_path / "latest").read_text() == "a"


def test_a_mount_with_deletes_ends_with_the_usual_files(tmp_path):
    def main():
        bucket.mount(tmp_path, deletes=True)
        engine = tiny_engine(
            config(3, stage3_gather_16bit_weights_on_model_save=True) | {"checkpoint": {"keep_last": 1}}
        )
        for step in range(2):
            train(engine, [step], own_batch)
            engine.save_checkpoint(tmp_path / "run")
            engine.save_16bit_model(tmp_path / "model")
        if dist.get_rank() == 0:
            zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(tmp_path / "run", tmp_path / "export")

    run_ranks(main)
    assert sorted(os.listdir(tmp_path / "run")) == ["global_step2", "latest", "zero_to_fp32.py"]
    assert len(os.listdir(tmp_path / "run/global_step2")) == 3
    (saved,), (exported,) = (list((tmp_path / name).iterdir()) for name in ("model", "export"))
    assert_same(torch.load(saved)["fc1.weight"], torch.load(exported)["fc1.weight"])


def test_a_cut_copy_does_not_count(tmp_path):
    path = tmp_path / "latest"
    path.write_text("")
    (tmp_path / f"latest.9-{manifest.checksum(b'step9')}").write_text("step9")
    (tmp_path / f"latest.10-{manifest.checksum(b'step10')}").write_text("step1")
    assert commit.current(path).read_text() == "step9"
    commit.write(path, b"step11")  # On a mount with renames.
    assert os.listdir(tmp_path) == ["latest"] and path.read_text() == "step11"


def test_a_background_save_waits_for_a_file_that_shows_only_when_it_is_closed(tmp_path):
    def main():
        writer.STALL_SECONDS, writer._SLOWEST_UPLOAD = 0, 100
        write_part = writer._Save.write_part

        def upload_late(save, pieces):
            threading.Event().wait(0.5 * dist.get_rank())
            write_part(save, pieces)

        with mock.patch.object(writer._Save, "write_part", upload_late):
            write_tensors(tmp_path, "tag", sample_tensors(0), background=True)
            writer.finish_background_save()

    run_ranks(main)
    assert_same(read_tensors(tmp_path), sample_tensors(0))


def test_a_known_folder_that_cannot_be_used_is_refused_before_training(tmp_path):
    def main():
        bucket.mount(tmp_path)
        with pytest.raises(CheckpointError, match=r"keep_last is set, but files in .* cannot be deleted"):
            tiny_engine(config(3) | {"checkpoint": {"keep_last": 1, "preemption_dir": str(tmp_path)}})

    run_ranks(main)
