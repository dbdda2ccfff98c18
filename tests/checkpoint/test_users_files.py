"""Saving and exporting destroy nothing that they are not meant to replace, and show it to nobody new."""

import errno
import os
import shutil
import stat
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import truezero
from support.checkpoints import FIXTURES, assert_same, own_batch, tiny_engine
from support.pool import pooled
from support.training import config, sgd, train
from truezero.checkpoint import disk, folder
from truezero.cli.export import export
from truezero.errors import CheckpointError
from truezero.features.audit import findings
from truezero.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert

SOURCE = FIXTURES / "format1"


def contents(path):
    return {each.name: each.read_bytes() for each in path.iterdir()}


def modes(path):
    return {stat.S_IMODE(each.stat().st_mode) for each in path.rglob("*") if each.is_file() and each.stat().st_size}


def test_the_converter_leaves_a_model_of_the_other_format(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    convert(SOURCE, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["model.safetensors", "pytorch_model.bin"]


def test_the_converter_writes_no_model_that_from_pretrained_would_pass_over(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(CheckpointError, match="from_pretrained would load"):
        convert(SOURCE, tmp_path)


def test_an_export_leaves_a_pickled_model_and_a_config_of_something_else(tmp_path):
    (tmp_path / "pytorch_model.bin").write_text("mine")
    (tmp_path / "config.json").write_text('{"lr": 1}')
    before = contents(tmp_path)
    export(SOURCE, tmp_path)
    assert before.items() < contents(tmp_path).items()


def test_a_part_of_a_model_does_not_hide_a_pickled_one(tmp_path):
    convert(SOURCE, tmp_path)
    with pytest.raises(CheckpointError, match="this export lacks"):
        export(SOURCE, tmp_path, exclude_frozen=True)


def test_a_script_of_the_converters_name_stays(tmp_path):
    (tmp_path / "zero_to_fp32.py").write_text("mine")
    folder.write_converter(tmp_path)
    assert contents(tmp_path) == {"zero_to_fp32.py": b"mine"}


def test_a_failed_upload_keeps_the_new_file_until_another_succeeds(tmp_path):
    (tmp_path / "model.bin").write_text("old")
    with mock.patch("os.replace", side_effect=OSError(errno.ENOSYS, "no renames")):
        failing = mock.patch("shutil.copyfileobj", side_effect=OSError(errno.EIO, "lost"))
        with failing, pytest.raises(CheckpointError, match=r"lost\. The new files are whole"):
            disk.write_durably(tmp_path / "model.bin", b"new")
        disk.write_durably(tmp_path / "other", b"other")
        assert b"new" in contents(tmp_path).values() and not (tmp_path / "model.bin").exists()
        disk.write_durably(tmp_path / "model.bin", b"newer")
    assert contents(tmp_path) == {"model.bin": b"newer", "other": b"other"}


def test_an_export_that_fails_between_its_renames_keeps_all_new_shards(tmp_path):
    export(SOURCE, tmp_path / "want", max_shard_size="2KB")
    export(SOURCE, tmp_path / "out")
    with mock.patch("os.replace", side_effect=OSError(errno.EIO, "lost")), pytest.raises(CheckpointError, match="lost"):
        export(SOURCE, tmp_path / "out", max_shard_size="2KB")
    assert set(contents(tmp_path / "want").values()) < set(contents(tmp_path / "out").values())


@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
@pytest.mark.parametrize("renames", [True, False])
def test_a_replaced_file_and_its_temporary_keep_the_mode(tmp_path, monkeypatch, mode, renames):
    if not renames:
        monkeypatch.setattr(os, "replace", mock.Mock(side_effect=OSError(errno.ENOSYS, "no renames")))
    (path := tmp_path / "model.bin").touch()
    path.chmod(mode)
    with disk.replacing(path) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
        file.write(b"new")
    assert modes(tmp_path) == {mode}


def test_shards_that_replace_a_private_model_are_private(tmp_path):
    export(SOURCE, tmp_path)
    (tmp_path / "model.safetensors").chmod(0o600)
    export(SOURCE, tmp_path, max_shard_size="2KB")
    assert modes(tmp_path) == {0o600}


def test_the_audits_report_stays_private(tmp_path):
    (tmp_path / "audit.json").touch(0o600)
    findings.write(tmp_path / "audit.json", 1, mock.Mock(checks=[], of=lambda kind: []))
    assert modes(tmp_path) == {0o600}


@pooled
def test_a_private_checkpoint_stays_private_when_its_tag_is_saved_again(tmp_path):
    engine = tiny_engine(config(1))
    engine.save_checkpoint(tmp_path)
    dist.barrier()
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        path.chmod(0o600)
    engine.save_checkpoint(tmp_path)
    assert modes(tmp_path) == {0o600}


def keeping_one():
    return tiny_engine(config(1) | {"checkpoint": {"keep_last": 1}})


@pooled
def test_keep_last_leaves_the_tags_of_another_run(tmp_path):
    for tags in (["run1_step5", "step5"], ["run2_step5", "run2_step6", "step6"]):
        engine = keeping_one()
        for tag in tags:
            engine.save_checkpoint(tmp_path, tag)
    assert folder.tags_in(tmp_path) == ["run1_step5", "run2_step6", "step5", "step6"]


@pytest.mark.parametrize(("tag", "left"), [("run1_epoch2_step9", []), ("run2_epoch2_step9", ["run1_epoch1_step5"])])
@pooled
def test_keep_last_goes_on_after_a_resume_and_spares_the_parent_of_a_branch(tmp_path, tag, left):
    keeping_one().save_checkpoint(tmp_path, "run1_epoch1_step5")
    (engine := keeping_one()).load_checkpoint(tmp_path)
    engine.save_checkpoint(tmp_path, tag)
    assert folder.tags_in(tmp_path) == [*left, tag]


@pooled
def test_without_latest_the_last_of_a_series_loads(tmp_path):
    engine = tiny_engine(config(1))
    for tag in ("step9", "step10"):
        train(engine, [0], own_batch)
        engine.save_checkpoint(tmp_path, tag, save_latest=False)
    resumed = tiny_engine(config(1), seed=1)
    assert resumed.load_checkpoint(tmp_path)[0] == str(tmp_path / "step10")
    assert_same(resumed.module.fc1.weight, engine.module.fc1.weight)


@pytest.mark.parametrize("tags", [("actor", "critic"), ("seed1", "seed2"), ("step10", "step9")], ids="+".join)
def test_without_latest_no_tag_is_guessed(tmp_path, tags):
    for tag, source in zip(tags, ("format1", "format2"), strict=True):  # The second was saved later.
        shutil.copytree(FIXTURES / source / "global_step3", tmp_path / tag)
    with pytest.raises(CheckpointError, match=r"no file .*latest to say which"):
        folder.find(tmp_path)


def test_a_manifest_of_the_users_is_no_checkpoint(tmp_path):
    for place in (tmp_path, tmp_path / "logs"):
        place.mkdir(exist_ok=True)
        (place / "manifest.json").write_text('{"files": []}')
    assert folder.find(tmp_path) is None


@pooled
def test_a_save_leaves_a_manifest_of_the_users(tmp_path):
    if dist.get_rank() == 0:
        (tmp_path / "manifest.json").write_text("mine")
    with pytest.raises(CheckpointError, match="would be replaced"):
        tiny_engine(config(2)).save_checkpoint(tmp_path.parent, tmp_path.name)
    assert contents(tmp_path) == {"manifest.json": b"mine"}


@pytest.mark.parametrize("names", [("head", "q.base_layer"), ("model.head", "model.q")], ids=["adapter", "wrapper"])
@pooled
def test_a_model_under_other_names_does_not_replace_its_base(tmp_path, names):
    model = nn.Module()
    for name in names:
        parent = model
        for part in name.split(".")[:-1]:
            parent.add_module(part, parent := getattr(parent, part, nn.Module()))
        model.set_submodule(name, nn.Linear(2, 2))
    truezero.initialize(model=model, optimizer=sgd(model), config=config(2))[0].save_checkpoint(tmp_path / "run")
    (base := tmp_path / f"base{dist.get_rank()}").mkdir()
    save_file({"head.weight": torch.ones(2, 2), "q.weight": torch.ones(2, 2)}, base / "model.safetensors")
    (base / "config.json").write_text('{"model_type": "llama"}')
    before = contents(base)
    with pytest.raises(CheckpointError, match="would be lost"):
        export(tmp_path / "run", base)
    assert contents(base) == before
