"""Reading single tensors from a model's safetensors file."""

import json

import pytest
import safetensors.torch
import torch

from truezero.checkpoint.merge.sources import in_file
from truezero.errors import CheckpointError

TENSORS = {
    "matrix": torch.arange(6.0).view(2, 3),
    "narrow": torch.arange(5, dtype=torch.bfloat16),
    "flags": torch.tensor([True, False, True]),
    "scalar": torch.tensor(7),
    "empty": torch.empty(0, 4),
}


@pytest.fixture
def path(tmp_path):
    safetensors.torch.save_file(TENSORS, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


def read_all(path):
    return {name: stored.read() for name, stored in in_file(path).items()}


def test_every_kind_of_tensor_is_read_exactly(path):
    torch.testing.assert_close(read_all(path), TENSORS, rtol=0, atol=0)


def test_a_header_without_padding_leaves_tensors_unaligned_but_readable(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8:end])).encode()
    header += b" " * (1 - len(header) % 2)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    torch.testing.assert_close(read_all(path), TENSORS, rtol=0, atol=0)


def test_a_write_to_a_tensor_reaches_neither_the_file_nor_the_next_read(path):
    before, stored = path.read_bytes(), in_file(path)["matrix"]
    stored.read().zero_()
    assert torch.equal(stored.read(), TENSORS["matrix"])
    assert path.read_bytes() == before


def test_a_cut_file_is_refused(path):
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="Restore it from a copy"):
        in_file(path)
