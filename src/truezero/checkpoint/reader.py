"""Reads any range of any tensor of a truezero checkpoint, checking each block against the manifest."""

import bisect
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError

from truezero.checkpoint import codec, disk, manifest
from truezero.checkpoint.contents import Checkpoint, RunRecord, rank_key
from truezero.checkpoint.folder import manifest_in
from truezero.checkpoint.manifest import BLOCK_BYTES, CHECKSUM_CHARS
from truezero.checkpoint.tensor_file import byte_view
from truezero.errors import CheckpointError

RUN = "run"
CLIENT_STATE = "client_state"
RANDOM_STATE = "random_state"

_MAX_OPEN_FILES = 64
_ADVICE = "Restore the file or load another checkpoint."


class _Block(NamedTuple):
    file: int
    offset: int  # in the file
    position: int  # in the tensor's bytes
    size: int
    checksum: str


class NativeCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest = manifest.read(manifest_in(folder) or folder / manifest.NAME)
        self._descriptors: dict[int, int] = {}
        weakref.finalize(self, _close_all, self._descriptors)
        self._scratch = memoryview(bytearray(BLOCK_BYTES))
        self.identity = self._manifest.files[0].name
        self.ranks = len(self._manifest.files)
        self.tensors = {key: entry.info for key, entry in self._manifest.tensors.items()}
        self.ties = self._manifest.ties
        try:
            self.run = RunRecord.model_validate(self._value(RUN))
        except ValidationError as error:
            raise CheckpointError(f"The record of the run in {folder} is invalid: {error}") from None

    def check_files(self, rank: int = 0, ranks: int = 1) -> None:
        for index in range(rank, self.ranks, ranks):
            self._descriptor(index)

    def verify(self, ranges: Sequence[tuple[str, int, int]]) -> None:
        blocks = [(block, key) for key, start, stop in ranges for block in self._blocks(key, start, stop)]
        for block, key in sorted(blocks):  # in the files' order, so that the kernel reads ahead
            self._read_block(key, block, self._scratch[: block.size])

    def read(self, key: str, start: int, stop: int) -> torch.Tensor:
        for piece in self._pieces(key, start, stop):
            self._descriptor(piece.file)  # allocate only what the files can fill
        return super().read(key, start, stop)

    def read_into(self, key: str, start: int, out: torch.Tensor) -> None:
        target, first = byte_view(out), start * out.dtype.itemsize
        for block in self._blocks(key, start, start + out.numel()):
            at = block.position - first
            if at >= 0 and at + block.size <= len(target):
                self._read_block(key, block, target[at : at + block.size])
            else:
                self._read_block(key, block, self._scratch[: block.size])
                low, high = max(at, 0), min(at + block.size, len(target))
                target[low:high] = self._scratch[low - at : high - at]

    def client_state(self, rank: int = 0) -> dict[str, Any]:
        own = rank_key(rank, CLIENT_STATE)
        return self._value(own if own in self.tensors else CLIENT_STATE) or {}

    def random_state(self, rank: int) -> dict[str, Any] | None:
        return self._value(rank_key(rank, RANDOM_STATE))

    def close(self) -> None:
        _close_all(self._descriptors)

    def _value(self, key: str) -> Any:
        if key not in self.tensors:
            return None
        return codec.decode(byte_view(self.read_whole(key)).tobytes(), f"{key} in {self.folder}")

    def _pieces(self, key: str, start: int, stop: int) -> list[manifest.PieceEntry]:
        if not 0 <= start <= stop <= self.tensors[key].numel:
            raise CheckpointError(f"{key} in {self.folder} has no elements {start} to {stop}.")
        pieces = self._manifest.tensors[key].pieces
        first = bisect.bisect_right(pieces, start, key=lambda piece: piece.stop)
        return pieces[first : bisect.bisect_left(pieces, stop, key=lambda piece: piece.start)] if start < stop else []

    def _blocks(self, key: str, start: int, stop: int) -> Iterator[_Block]:
        width = self.tensors[key].dtype.itemsize
        for piece in self._pieces(key, start, stop):
            size = (piece.stop - piece.start) * width
            low, high = max(start - piece.start, 0) * width, min((stop - piece.start) * width, size)
            for index in range(low // BLOCK_BYTES, -(-high // BLOCK_BYTES)):
                at = index * BLOCK_BYTES
                checksum = piece.checksums[index * CHECKSUM_CHARS : (index + 1) * CHECKSUM_CHARS]
                yield _Block(
                    piece.file, piece.offset + at, piece.start * width + at, min(BLOCK_BYTES, size - at), checksum
                )

    def _read_block(self, key: str, block: _Block, out: memoryview) -> None:
        descriptor, done = self._descriptor(block.file), 0
        try:
            while done < block.size and (count := os.preadv(descriptor, [out[done:]], block.offset + done)):
                done += count
        except OSError as error:
            raise CheckpointError(f"Cannot read {self._path(block.file)}: {error.strerror}. {_ADVICE}") from error
        if done < block.size or manifest.checksum(out) != block.checksum:
            raise CheckpointError(f"{self._path(block.file)} is damaged: the checksum of {key} is wrong. {_ADVICE}")

    def _path(self, index: int) -> Path:
        return self.folder / self._manifest.files[index].name

    def _descriptor(self, index: int) -> int:
        if index not in self._descriptors:
            if len(self._descriptors) == _MAX_OPEN_FILES:
                os.close(self._descriptors.pop(next(iter(self._descriptors))))
            self._descriptors[index] = self._open(index)
        return self._descriptors[index]

    def _open(self, index: int) -> int:
        entry, path = self._manifest.files[index], self._path(index)
        descriptor = disk.open_regular(path)
        try:
            with disk.explained("read", path):
                if (size := os.fstat(descriptor).st_size) != entry.size:
                    raise CheckpointError(f"{path} has {size:,} bytes, but {entry.size:,} were saved. {_ADVICE}")
                if manifest.checksum(os.pread(descriptor, entry.header_size, 0)) != entry.header_checksum:
                    raise CheckpointError(f"{path} is damaged or belongs to another checkpoint. {_ADVICE}")
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor


def _close_all(descriptors: dict[int, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])
