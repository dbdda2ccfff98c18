"""Unusable paths, junk manifests, and writers that share a folder."""

import errno
import fcntl
import json
import os
import signal
import threading
import tracemalloc

import pytest
import safetensors.torch
import torch

from support.checkpoints import DEEPSPEED_FIXTURES, tiny_engine
from support.ranks import run_ranks
from support.training import config
from truezero.checkpoint import disk, manifest
from truezero.checkpoint.export import ModelView, write_model
from truezero.checkpoint.formats import open_checkpoint
from truezero.cli.export import export
from truezero.core.disk import DiskTier
from truezero.errors import CheckpointError, OffloadError
from truezero.utils import zero_to_fp32

SOURCE = DEEPSPEED_FIXTURES[0]
PIECE = '[0,0,0,0,"0123456789abcdef"]'
BAD_NAMES = {"nul": "a\0b", "surrogate": "a\ud800", "long": "a" * 300, "deep": "a/" * 3000 + "a"}
bad_names = pytest.mark.parametrize("name", BAD_NAMES.values(), ids=BAD_NAMES)


@pytest.mark.parametrize("method", ["save_checkpoint", "load_checkpoint", "save_16bit_model"])
def test_every_rank_refuses_an_unusable_folder_tag_or_file_name(tmp_path, method):
    def main():
        engine = tiny_engine(config(3, stage3_gather_16bit_weights_on_model_save=True))
        for name in BAD_NAMES.values():
            for arguments in [(tmp_path / name,), (tmp_path, name)]:
                with pytest.raises(CheckpointError, match=r"path.* (has a|is longer)|Use a plain name"):
                    getattr(engine, method)(*arguments)

    run_ranks(main)
    assert not os.listdir(tmp_path)


@bad_names
@pytest.mark.parametrize(
    "use",
    [
        lambda path: export(SOURCE, path),
        lambda path: export(path, path.parent),
        lambda path: zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(SOURCE, path),
        zero_to_fp32.get_optim_files,
    ],
    ids=["export_to", "export_from", "convert_to", "optim_files"],
)
def test_exports_refuse_an_unusable_path(tmp_path, name, use):
    with pytest.raises(CheckpointError, match=r"the path (has a|is longer)"):
        use(tmp_path / name)


@bad_names
def test_offload_refuses_an_unusable_path(tmp_path, name):
    with pytest.raises(OffloadError, match="Set nvme_path"):
        DiskTier(str(tmp_path / name))


def large_manifest():
    """Every field is filled, so that this fails if `Manifest` gains one that the check of the layout refuses."""
    names = [f'weight/"é\\{index}]' for index in range(2000)] + ["pieces"]
    tensors = {
        name: manifest.TensorEntry(dtype="U8", shape=[1], pieces=[(0, 1, 0, 8 + index, "0" * 16)])
        for index, name in enumerate(names)
    }
    tensors["empty"] = manifest.TensorEntry(dtype="F32", shape=[0, 3], pieces=[])
    end = 8 + len(names)
    pieces = [(start, stop, 0, end + start, "0" * 16) for start, stop in [(0, 1), (1, 10), (10, 11)]]
    tensors["split"] = manifest.TensorEntry(dtype="U8", shape=[11], pieces=pieces)
    name = "rank00000-0123456789ab.safetensors"
    file = manifest.FileEntry(name=name, size=end + 11, header_size=8, header_checksum="0" * 16)
    return manifest.Manifest(created_ns=2**61, files=[file], tensors=tensors, ties={"pieces": names[0]})


def signed(body):
    checksum = manifest.checksum(body.encode())
    return f'{{"format":"{manifest.FORMAT}","version":{manifest.VERSION},"checksum":"{checksum}","body":{body}}}'


def test_a_large_manifest_opens(tmp_path):
    path = tmp_path / manifest.NAME
    path.write_bytes(manifest.dump(large_manifest(), path))
    assert manifest.read(path) == large_manifest()


def test_a_large_manifest_opens_in_another_order_spacing_and_encoding(tmp_path):
    body = large_manifest().model_dump(mode="json") | {"note": {"by": ["me", 1.5, None]}}
    document = json.loads(signed(json.dumps(body, sort_keys=True, separators=(",", ":"))))
    text = json.dumps(document, sort_keys=True, indent=2, ensure_ascii=False)
    (tmp_path / manifest.NAME).write_text(text, encoding="utf-16")
    assert manifest.read(tmp_path / manifest.NAME) == large_manifest()


def test_a_large_manifest_of_a_newer_format_says_so(tmp_path):
    (tmp_path / manifest.NAME).write_text(json.dumps({"format": manifest.FORMAT, "version": 99, "new": [0] * 50_000}))
    with pytest.raises(CheckpointError, match=r"format 99.*Upgrade"):
        manifest.read(tmp_path / manifest.NAME)


@pytest.mark.parametrize(
    ("opening", "item", "closing"),
    [
        ("[", "[],", "[]]"),
        ("", "[", ""),
        ('{"files":[', "0,", "0]}"),
        ('{"unknown":[', "{},", "{}]}"),
        ('{"tensors":{', '"#":{},', '"":{}}}'),
        ('{"tensors":{', '"#":{"dtype":"F32","shape":[1],"pieces":[]},', '"":{"dtype":"U8","shape":[],"pieces":[]}}}'),
        ('{"tensors":{"a":{"dtype":"F32","shape":[1],"pieces":[', '[0,0,0,0,""],', "[]]}}}"),
        ('{"tensors":{"a":{"dtype":"F32","shape":[1],"pieces":[', PIECE + ",", PIECE + "]}}}"),
    ],
    ids=["arrays", "nesting", "files", "unknown", "tensors", "untiled", "pieces", "repeated_piece"],
)
def test_a_junk_manifest_is_refused_in_little_more_memory_than_its_size(tmp_path, opening, item, closing):
    path = tmp_path / manifest.NAME
    items = (item.replace("#", str(index)) for index in range(1_000_000 // len(item)))
    path.write_text(signed(opening + "".join(items) + closing))
    manifest._layout()
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=r"manifest\.json is damaged"):
            manifest.read(path)
        assert tracemalloc.get_traced_memory()[1] < 3 * path.stat().st_size
    finally:
        tracemalloc.stop()


def test_two_writers_of_one_file_keep_their_own_staged_files(tmp_path):
    with disk.replacing(tmp_path / "latest") as file:
        file.write(b"slow")
        disk.write_durably(tmp_path / "latest", b"quick")
    assert (os.listdir(tmp_path), (tmp_path / "latest").read_text()) == (["latest"], "slow")


def test_the_next_writer_removes_what_a_killed_one_staged(tmp_path):
    def die():
        with disk.replacing(tmp_path / "model.bin"):
            os.kill(os.getpid(), signal.SIGKILL)

    run_ranks(die, 1, may_die=True)
    assert os.listdir(tmp_path)
    disk.write_durably(tmp_path / "latest", b"a")
    assert os.listdir(tmp_path) == ["latest"]


@pytest.mark.parametrize("old", [False, True])
def test_without_locks_only_old_staged_files_are_removed(tmp_path, monkeypatch, old):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with disk.staging(tmp_path) as staged:
        with staged.create("latest"):
            pass
        for path in tmp_path.iterdir() if old else []:
            os.utime(path, (0, 0))
        disk.sweep_staged(tmp_path)
        assert staged.paths["latest"].exists() != old


def test_the_longest_file_name_can_be_staged(tmp_path):
    disk.write_durably(tmp_path / ("a" * 255), b"")
    assert os.listdir(tmp_path) == ["a" * 255]


def test_two_exports_to_one_folder_do_not_mix_their_shards(tmp_path, monkeypatch):
    """The second export runs while the first is between two of its renames."""
    replace, flock, renamed, waits = os.replace, fcntl.flock, [], threading.Event()

    def write(dtype):
        with open_checkpoint(SOURCE) as checkpoint:
            write_model(ModelView(checkpoint, dtype), tmp_path, max_file_bytes=1000, config=str(dtype).encode())

    second = threading.Thread(target=lambda: (write(torch.bfloat16), waits.set()))

    def interrupted_replace(old, new):
        replace(old, new)
        renamed.append(new)
        if len(renamed) == 1:
            second.start()
            assert waits.wait(120)

    def observed_flock(descriptor, operation):
        try:
            flock(descriptor, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            if not operation & fcntl.LOCK_NB:
                waits.set()
            flock(descriptor, operation)

    monkeypatch.setattr(os, "replace", interrupted_replace)
    monkeypatch.setattr(fcntl, "flock", observed_flock)
    write(torch.float16)
    second.join()
    shards = [safetensors.torch.load_file(path) for path in tmp_path.glob("*.safetensors")]
    assert len(shards) > 1 and not list(tmp_path.glob(".*"))
    assert torch.float16 not in {tensor.dtype for shard in shards for tensor in shard.values()}
    assert (tmp_path / "config.json").read_text() == "torch.bfloat16"
