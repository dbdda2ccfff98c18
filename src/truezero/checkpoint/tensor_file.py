"""Writes a safetensors file as a stream. The safetensors library wants all of a file's tensors in memory at once."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import torch

from truezero.checkpoint.contents import TensorInfo
from truezero.errors import CheckpointError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_WRITEBACK_BYTES = 16 << 20


def byte_view(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous host tensor."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def host_chunks(tensor: torch.Tensor, chunk_bytes: int) -> Iterator[memoryview]:
    """The bytes of any tensor in row-major order. A tensor on a device comes over one chunk at a time."""
    for chunk in tensor.detach().reshape(-1).split(chunk_bytes // tensor.dtype.itemsize):
        yield byte_view(chunk.cpu().contiguous())


class TensorFile:
    """Fills an empty file. Give `write` the bytes of each tensor in the order of `offsets`, then call `finish`."""

    def __init__(self, file: BinaryIO, tensors: Mapping[str, TensorInfo]) -> None:
        self.header, self.offsets, self.size = _lay_out(tensors)
        self._path, self._descriptor = file.name, file.fileno()
        self._written = self._handed_over = 0
        self.write(memoryview(self.header))

    def write(self, data: memoryview) -> None:
        while data:
            count = os.write(self._descriptor, data)
            self._written += count
            data = data[count:]
        if self._written - self._handed_over >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # Linux answers by starting to write these pages out, so the disk works while we copy the next ones.
            length = self._written - self._handed_over
            os.posix_fadvise(self._descriptor, self._handed_over, length, os.POSIX_FADV_DONTNEED)
            self._handed_over = self._written

    def finish(self) -> None:
        if self._written != self.size:
            raise CheckpointError(f"{self._path} was given {self._written} bytes, not the {self.size} it declares.")
        os.fsync(self._descriptor)


def write_tensors(target: BinaryIO, tensors: Mapping[str, torch.Tensor]) -> None:
    """Write a safetensors file. Unlike that library, this takes tensors that share memory, and writes each in full."""
    if others := [name for name, value in tensors.items() if not isinstance(value, torch.Tensor)]:
        raise CheckpointError(f"{others[0]} is not a tensor, so safetensors cannot hold it. Save to a .bin file.")
    file = TensorFile(target, {name: TensorInfo(tuple(t.shape), t.dtype) for name, t in tensors.items()})
    for name in file.offsets:
        for chunk in host_chunks(tensors[name], _WRITEBACK_BYTES):
            file.write(chunk)
    file.finish()


def _lay_out(tensors: Mapping[str, TensorInfo]) -> tuple[bytes, dict[str, int], int]:
    """The header, where in the file each tensor starts, and the file's size."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # Widest elements first, which aligns every tensor with no gaps between them.
    for name, info in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        if info.dtype not in DTYPE_NAMES:
            raise CheckpointError(f"{name} is of dtype {info.dtype}, which safetensors cannot hold. Convert it first.")
        starts[name], end = end, end + info.nbytes
        entries[name] = {"dtype": DTYPE_NAMES[info.dtype], "shape": info.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}, len(header) + end
