"""Where a shard is kept between uses: on the device, in host memory, or on disk."""

import contextlib
import ctypes
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeGuard

import torch
from torch import Tensor

from truezero.core.disk import DiskTensor, DiskTier
from truezero.core.subclasses import is_wrapper
from truezero.plan.placement import TierSpec

StoredTensor = Tensor | DiskTensor


@dataclass(frozen=True)
class MemoryTier:
    device: torch.device
    pinned: bool = False

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device, pin_memory=self.pinned)

    def holds(self, stored: StoredTensor) -> bool:
        return isinstance(stored, Tensor) and stored.device == self.device


StorageTier = MemoryTier | DiskTier


def fetch(stored: StoredTensor) -> Tensor:
    """The tensor itself, so that writes to it are kept. One on disk takes memory for as long as the result lives."""
    return stored if isinstance(stored, Tensor) else stored.map()


def prefetch(stored: object) -> None:
    if isinstance(stored, DiskTensor):
        stored.read_ahead()


def is_bulky(value: object) -> bool:
    """Whether an entry of an optimizer's state belongs in a storage tier. Counters and subclasses do not."""
    return isinstance(value, DiskTensor) or (is_plain(value) and value.ndim > 0)


def is_plain(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not is_wrapper(value) and value.layout == torch.strided


def copy_to(tier: StorageTier, values: Tensor, dtype: torch.dtype | None = None) -> StoredTensor:
    stored = tier.empty(values.shape, dtype or values.dtype)
    fetch(stored).copy_(values)
    return stored


def move_to(tier: StorageTier, stored: StoredTensor) -> StoredTensor:
    return stored if tier.holds(stored) else copy_to(tier, fetch(stored))


class SideCopy:
    """Marks the end of work on a side stream. On CPU that work has already happened."""

    def __init__(self) -> None:
        self.event: torch.Event | None = None

    def wait_on_device(self) -> None:
        if self.event is not None:
            self.event.wait()

    def wait_on_host(self) -> None:
        if self.event is not None:
            self.event.synchronize()


class Storage:
    """The open tiers of one engine, and the streams that copy between its device and the host."""

    def __init__(self, device: torch.device, specs: Iterable[TierSpec]) -> None:
        self.device = device
        self.on_device = MemoryTier(device)
        # For downloads. torch caches pinned blocks, so only the first step pays for locking them.
        self.staging = MemoryTier(torch.device("cpu"), pinned=device.type != "cpu")
        self.tiers = {spec: self._open(spec) for spec in dict.fromkeys(specs)}
        self.disks = [tier for tier in self.tiers.values() if isinstance(tier, DiskTier)]
        self._streams: dict[str, torch.Stream] = {}

    def _open(self, spec: TierSpec) -> StorageTier:
        if spec.folder is not None:
            if self.device.type == "cpu":
                return_freed_memory()
            return DiskTier(spec.folder)
        if spec.medium == "device":
            return self.on_device
        return self.staging if spec.pinned else MemoryTier(torch.device("cpu"))

    @contextlib.contextmanager
    def side_stream(self, direction: Literal["upload", "download"]) -> Iterator[SideCopy]:
        """Run the block beside the computation, after all that is queued so far. Each direction has its own stream.

        Allocate buffers before the block, and keep them until the copy has been waited for.
        """
        copy = SideCopy()
        if self.device.type == "cpu":
            yield copy
            return
        if direction not in self._streams:
            self._streams[direction] = torch.Stream(self.device)
        stream = self._streams[direction]
        stream.wait_stream(torch.accelerator.current_stream(self.device))
        with stream:
            yield copy
        copy.event = stream.record_event()


def return_freed_memory() -> None:
    """glibc keeps the holes that aligned buffers of up to 32 MiB leave, until they add up to many gigabytes."""
    mmap_threshold = -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 256 * 1024)
