import json
import os
import random

import pytest
import safetensors.torch
import torch

from support.checkpoints import assert_same, flip_byte, read_tensors, sample_tensors, write_tensors
from support.ranks import run_ranks
from truezero.checkpoint import folder, manifest
from truezero.checkpoint.formats import open_checkpoint
from truezero.errors import CheckpointError

LARGE = {"weight/large": torch.arange(2_000_003, dtype=torch.float32)}  # each of three pieces spans three blocks


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")

    def save():
        write_tensors(root, "large", LARGE)
        write_tensors(root, "other", sample_tensors(2))
        write_tensors(root, "small", sample_tensors(1))

    run_ranks(save, 3)
    return root


def copy_of(originals, tag, tmp_path):
    (tmp_path / tag).mkdir()
    for path in (originals / tag).iterdir():
        (tmp_path / tag / path.name).write_bytes(path.read_bytes())
    return tmp_path / tag


@pytest.fixture
def saved(originals, tmp_path):
    (tmp_path / "latest").write_text("small")
    return copy_of(originals, "small", tmp_path)


def data_file(tag_folder, rank):
    return next(tag_folder.glob(f"rank{rank:05}-*"))


def test_what_three_ranks_wrote_reads_back_whole(originals):
    assert_same(read_tensors(originals), sample_tensors(1))
    assert_same(read_tensors(originals / "other"), sample_tensors(2))
    assert len(list((originals / "small").iterdir())) == 4


def test_the_data_files_are_ordinary_safetensors(saved):
    parts = [safetensors.torch.load_file(data_file(saved, rank))["weight/matrix"] for rank in range(3)]
    assert_same(torch.cat(parts), sample_tensors(1)["weight/matrix"].flatten())


def test_any_range_can_be_read(originals):
    edges = [0, 1, 262_143, 262_144, 262_145, 666_667, 666_668, 928_811, 2_000_003]
    ranges = [(a, b) for a in edges for b in edges if a <= b]
    ranges += [sorted(random.Random(seed).sample(range(2_000_003), 2)) for seed in range(10)]
    with open_checkpoint(originals, "large") as checkpoint:
        for start, stop in ranges:
            assert torch.equal(checkpoint.read("weight/large", start, stop), LARGE["weight/large"][start:stop])


def test_a_range_is_verified_without_reading_the_rest(originals, tmp_path):
    path = copy_of(originals, "large", tmp_path)
    flip_byte(data_file(path, 1), -5)
    with open_checkpoint(path) as checkpoint:
        checkpoint.verify([("weight/large", 0, 1_000_000)])
        with pytest.raises(CheckpointError, match=rf"{data_file(path, 1).name} is damaged.*weight/large"):
            checkpoint.verify([("weight/large", 1_300_000, 1_300_001)])


def test_a_change_to_any_byte_is_noticed(saved):
    for path in (data_file(saved, 2), saved / manifest.NAME):
        for position in range(0, path.stat().st_size, 7):
            flip_byte(path, position)
            with pytest.raises(CheckpointError, match=path.name):
                read_tensors(saved)
            flip_byte(path, position)


@pytest.mark.parametrize("damage", ["missing", "cut", "grown", "foreign", "pipe"])
@pytest.mark.parametrize("victim", ["rank00001*", manifest.NAME])
def test_a_bad_file_is_refused_by_name(originals, saved, victim, damage):
    path = next(saved.glob(victim))
    data = path.read_bytes()
    path.unlink()
    if damage == "pipe":
        os.mkfifo(path)
    elif damage != "missing":
        other = next((originals / "other").glob(victim)).read_bytes()
        path.write_bytes({"cut": data[:-1], "grown": data + b"x", "foreign": other}[damage])
    with pytest.raises(CheckpointError, match="rank0000" if damage == "foreign" else path.name):
        read_tensors(saved.parent)


def rewrite(tag_folder, change):
    """Edit the manifest as a forger would, with a checksum to match."""
    document = json.loads((tag_folder / manifest.NAME).read_text())
    change(document["body"])
    document["checksum"] = manifest.checksum(json.dumps(document["body"], separators=(",", ":")).encode())
    (tag_folder / manifest.NAME).write_text(json.dumps(document))


def matrix(body):
    return body["tensors"]["weight/matrix"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda body: body["files"][0].update(name="../" + body["files"][0]["name"]), r"files\.0\.name.*\.\./"),
        (lambda body: body["files"][0].update(name="/" + body["files"][0]["name"]), r"files\.0\.name"),
        (lambda body: body["files"][0].update(header_size=10**12), "header_size"),
        (lambda body: body["files"].append(body["files"][0]), "twice"),
        (lambda body: matrix(body).update(shape=[2**40, 2**20]), "weight/matrix"),
        (lambda body: matrix(body).update(shape=[-50, -7]), "weight/matrix"),
        (lambda body: matrix(body).update(shape=[1] * 40), "weight/matrix"),
        (lambda body: matrix(body).update(dtype="object"), "weight/matrix"),
        (lambda body: matrix(body)["pieces"].pop(1), "weight/matrix"),
        (lambda body: matrix(body)["pieces"][0].__setitem__(2, 9), "weight/matrix"),
        (lambda body: body["tensors"].update(again=matrix(body)), "do not make up its size"),
        (lambda body: body.pop("tensors"), "tensors"),
    ],
)
def test_a_forged_manifest_is_refused_before_anything_is_read(saved, change, words):
    rewrite(saved, change)
    with pytest.raises(CheckpointError, match=f"manifest.json is invalid.*{words}"):
        manifest.read(saved / manifest.NAME)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"format": "truezero-checkpoint", "version": 3}', "format 3.*Upgrade"),
        ('{"name": "a web app"}', "not the manifest"),
        ("[" * 100_000, "damaged"),
    ],
    ids=["newer", "foreign", "deep"],
)
def test_other_manifests_are_refused(saved, text, words):
    (saved / manifest.NAME).write_text(text)
    with pytest.raises(CheckpointError, match=words):
        read_tensors(saved)


def test_an_oversized_manifest_is_refused_unread(saved):
    os.truncate(saved / manifest.NAME, manifest.MAX_BYTES + 1)
    with pytest.raises(CheckpointError, match="the limit is"):
        read_tensors(saved)


def test_a_reformatted_manifest_still_loads(saved):
    text = json.dumps(json.loads((saved / manifest.NAME).read_text()), indent=2)
    (saved / manifest.NAME).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_same(read_tensors(saved), sample_tensors(1))


@pytest.mark.parametrize("data", [b"small\n", b"small/\r\n", "small".encode("utf-8-sig"), "small\r\n".encode("utf-16")])
def test_latest_may_be_written_by_hand(saved, data):
    (saved.parent / "latest").write_bytes(data)
    assert folder.find(saved.parent) == saved


@pytest.mark.parametrize("tag", ["../small", "/tmp", "..", "a/b", "", "latest", "a\0"])
def test_a_tag_may_not_leave_the_folder(saved, tag):
    with pytest.raises(CheckpointError, match="directly inside"):
        folder.find(saved.parent, tag)
    (saved.parent / "latest").write_text(tag)
    with pytest.raises(CheckpointError, match=r"latest.*directly inside"):
        folder.find(saved.parent)


def test_a_missing_tag_is_refused_with_the_choices(saved):
    with pytest.raises(CheckpointError, match=r"no checkpoint .*smal\. Choose one of these tags: small"):
        folder.find(saved.parent, "smal")
