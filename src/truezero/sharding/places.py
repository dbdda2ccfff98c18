"""Where a shard is kept between uses: on the device, in host memory, or in a file."""

import contextlib
import functools
import mmap
import os
import resource
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

import torch
from torch import Tensor

from truezero.errors import OffloadError
from truezero.sharding.halves import Halves
from truezero.transport.shared import whole_pages

_OPEN_FILES = 1 << 16


class _Mapping(mmap.mmap):
    # Keeps its part of the file from being given to another tensor.
    filed: "Filed"


class Filed:
    """A tensor in a file. It takes memory only while mapped, and the kernel reads ahead and writes behind."""

    def __init__(self, descriptor: int, start: int, shape: torch.Size, dtype: torch.dtype) -> None:
        self._descriptor, self._start = descriptor, start
        self.shape, self.dtype = shape, dtype
        self.nbytes = shape.numel() * dtype.itemsize

    def map(self) -> Tensor:
        mapping = _Mapping(self._descriptor, self.nbytes, offset=self._start)
        mapping.filed = self
        return torch.frombuffer(mapping, dtype=self.dtype).view(self.shape)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"This tensor is offloaded to disk, and has no {name!r}. "
            "Use truezero.utils.safe_get_full_optimizer_state and safe_set_full_optimizer_state."
        )

    def read_ahead(self) -> None:
        os.posix_fadvise(self._descriptor, self._start, self.nbytes, os.POSIX_FADV_WILLNEED)


Kept = Tensor | Filed | Halves


def fetch(kept: Kept) -> Tensor:
    """The tensor itself, so that writes to it are kept, except for a master in halves. Let go of it soon."""
    if isinstance(kept, Tensor):
        return kept
    return kept.map() if isinstance(kept, Filed) else kept.read()


def is_bulky(value: object) -> bool:
    """Whether an entry of an optimizer's state is kept in a place, unlike a counter."""
    return isinstance(value, Filed) or (isinstance(value, Tensor) and value.ndim > 0)


def prefetch(kept: object) -> None:
    if isinstance(kept, Filed):
        kept.read_ahead()


@dataclass(frozen=True)
class Memory:
    device: torch.device
    pinned: bool = False

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Kept:
        return torch.empty(shape, dtype=dtype, device=self.device, pin_memory=self.pinned)

    def holds(self, kept: Kept) -> bool:
        return isinstance(kept, Tensor) and kept.device == self.device


class Disk:
    """One file with no name, so that nothing is left behind however the process ends.

    `reserve` claims what is known to be needed. Beyond that, a tensor that finds the disk full stays in host memory
    until `check_room` is called: an error in the middle of a collective or an update would tear the ranks apart.
    """

    device = torch.device("cpu")

    def __init__(self, folder: str | os.PathLike[str]) -> None:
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

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Kept:
        size = torch.Size(shape)
        if not size.numel():
            return torch.empty(shape, dtype=dtype, device=self.device)
        nbytes = whole_pages(size.numel() * dtype.itemsize)
        try:
            start = self._free[nbytes].pop() if self._free.get(nbytes) else self._grow(nbytes)
        except OffloadError as error:
            self._shortage = str(error)
            return torch.empty(shape, dtype=dtype, device=self.device)
        filed = Filed(self._file.fileno(), start, size, dtype)
        weakref.finalize(filed, self._take_back, start, nbytes)
        return filed

    def holds(self, kept: Kept) -> bool:
        return isinstance(kept, Filed)

    def reserve(self, sizes: Sequence[int]) -> None:
        """Claim room for tensors of these sizes in bytes: for all of them, or for none."""
        if extents := [whole_pages(nbytes) for nbytes in sizes if nbytes]:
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


Place = Memory | Disk


def copy_to(place: Place, values: Tensor, dtype: torch.dtype | None = None) -> Kept:
    kept = place.empty(values.shape, dtype or values.dtype)
    fetch(kept).copy_(values)
    return kept


def move_to(place: Place, kept: Kept) -> Kept:
    return kept if place.holds(kept) else copy_to(place, fetch(kept))


def staging(device: torch.device) -> Memory:
    """For what `device` sends to the host. torch caches pinned blocks, so only the first step pays for locking them."""
    return Memory(torch.device("cpu"), pinned=device.type != "cpu")


class SideWork:
    """Marks the end of work on the side stream. On CPU that work has already happened."""

    def __init__(self) -> None:
        self.event: torch.Event | None = None

    def wait_on_device(self) -> None:
        if self.event is not None:
            self.event.wait()

    def wait_on_host(self) -> None:
        if self.event is not None:
            self.event.synchronize()


@functools.cache
def side_stream(device: torch.device, direction: Literal["upload", "download"]) -> torch.Stream:
    """One for each direction, since the bus carries both at once."""
    return torch.Stream(device)


@contextlib.contextmanager
def beside_compute(
    device: torch.device, direction: Literal["upload", "download"], *, enabled: bool = True
) -> Iterator[SideWork]:
    """Run copies to or from the host on a side stream, after all that is queued so far.

    Allocate their buffers before the block, and keep them until the work has been waited for.
    """
    work = SideWork()
    if device.type == "cpu" or not enabled:
        yield work
        return
    stream = side_stream(device, direction)
    stream.wait_stream(torch.accelerator.current_stream(device))
    with stream:
        yield work
    work.event = stream.record_event()
