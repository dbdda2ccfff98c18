"""The storage tier for NVMe offload: tensors in a file, mapped into memory while they are used."""

import mmap
import os
import resource
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from truezero.config.limits import path_fault
from truezero.errors import OffloadError

_OPEN_FILES = 1 << 16


def _whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.ALLOCATIONGRANULARITY


class _Mapping(mmap.mmap):
    # Keeps its part of the file from being given to another tensor.
    owner: "DiskTensor"


class DiskTensor:
    """A tensor in a file. It takes memory only while mapped, and the kernel reads ahead and writes behind."""

    def __init__(self, descriptor: int, start: int, shape: torch.Size, dtype: torch.dtype) -> None:
        self._descriptor, self._start = descriptor, start
        self.shape, self.dtype = shape, dtype
        self.nbytes = shape.numel() * dtype.itemsize

    def map(self) -> Tensor:
        mapping = _Mapping(self._descriptor, self.nbytes, offset=self._start)
        mapping.owner = self
        return torch.frombuffer(mapping, dtype=self.dtype).view(self.shape)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"This tensor is offloaded to disk, and has no {name!r}. "
            "Use truezero.utils.safe_get_full_optimizer_state and safe_set_full_optimizer_state."
        )

    def read_ahead(self) -> None:
        os.posix_fadvise(self._descriptor, self._start, self.nbytes, os.POSIX_FADV_WILLNEED)


class DiskTier:
    """One file with no name, so that nothing is left behind however the process ends.

    `reserve` claims what is known to be needed. Beyond that, a tensor that finds the disk full stays in host memory
    until `check_room` is called: an error in the middle of a collective or an update would put the ranks out of step.
    """

    device = torch.device("cpu")

    def __init__(self, folder: str) -> None:
        if fault := path_fault(folder):
            raise OffloadError(f"The path {folder!r:.200} {fault}. Set nvme_path to a folder on a fast disk.")
        self._folder = Path(folder)
        self._end = 0
        self._free: dict[int, list[int]] = {}
        self._shortage: str | None = None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise OffloadError(
                f"Cannot write to {self._folder} ({error.strerror}). Set nvme_path to a folder on a fast disk."
            ) from error
        weakref.finalize(self, self._file.close)
        # Python keeps a descriptor for each mapping, and a block of experts has thousands of tensors.
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= allowed < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _OPEN_FILES) if most > 0 else _OPEN_FILES, most))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | DiskTensor:
        size = torch.Size(shape)
        if not size.numel():
            return torch.empty(shape, dtype=dtype, device=self.device)
        nbytes = _whole_pages(size.numel() * dtype.itemsize)
        try:
            start = self._free[nbytes].pop() if self._free.get(nbytes) else self._grow(nbytes)
        except OffloadError as error:
            self._shortage = str(error)
            return torch.empty(shape, dtype=dtype, device=self.device)
        stored = DiskTensor(self._file.fileno(), start, size, dtype)
        weakref.finalize(stored, self._take_back, start, nbytes)
        return stored

    def holds(self, stored: Tensor | DiskTensor) -> bool:
        return isinstance(stored, DiskTensor)

    def reserve(self, sizes: Sequence[int]) -> None:
        """Claim room for tensors of these sizes in bytes: for all of them, or for none."""
        if extents := [_whole_pages(nbytes) for nbytes in sizes if nbytes]:
            start = self._grow(sum(extents))
            for nbytes in extents:
                self._take_back(start, nbytes)
                start += nbytes

    def check_room(self) -> None:
        shortage, self._shortage = self._shortage, None
        if shortage:
            raise OffloadError(shortage)

    def _take_back(self, start: int, nbytes: int) -> None:
        self._free.setdefault(nbytes, []).append(start)

    def _grow(self, nbytes: int) -> int:
        try:
            # Without this, a full disk would show only as a bus error when the mapping is written.
            os.posix_fallocate(self._file.fileno(), self._end, nbytes)
        except OSError as error:
            self._file.truncate(self._end)  # A failed call keeps the blocks that it did get.
            raise OffloadError(
                f"Cannot offload {nbytes / 2**20:,.1f} MiB more to {self._folder}, where this rank has "
                f"{self._end / 2**20:,.1f} MiB ({error.strerror}). No weights or state were lost. "
                "Free some room, or set nvme_path to a larger disk."
            ) from error
        self._end += nbytes
        return self._end - nbytes
