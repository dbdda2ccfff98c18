"""Memory that the CPU ranks of one host share.

A segment is a file with no name, which peers open through the owner's entry in /proc. So only the same user can reach
it, and it vanishes with the last process that maps it, however that ends.
"""

import contextlib
import mmap
import os
import sys
import tempfile
from typing import IO

import numpy as np
import torch
from torch import Tensor

from truezero import log
from truezero.errors import ConfigError
from truezero.transport.world import World

FOLDER = "/dev/shm"
PAGE_BYTES = mmap.PAGESIZE
_TRANSPORTS = ("auto", "gloo")


class Segment:
    """Mapped twice: for the engine to write, and copy-on-write, so that a script's writes stay with its own rank."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self._shared = mmap.mmap(descriptor, nbytes)
        self._private = mmap.mmap(descriptor, nbytes, flags=mmap.MAP_PRIVATE)
        self._used = 0

    def take(self, numel: int, dtype: torch.dtype) -> "Region":
        """The next whole pages. All ranks take the same regions in the same order."""
        start, self._used = self._used, self._used + whole_pages(numel * dtype.itemsize)
        return Region(self._shared, self._private, start, numel, dtype)


class Region:
    def __init__(self, shared: mmap.mmap, private: mmap.mmap, start: int, numel: int, dtype: torch.dtype) -> None:
        self._private, self._start = private, start
        self.shared: Tensor = torch.frombuffer(shared, dtype=dtype, count=numel, offset=start)
        self.private: Tensor = torch.frombuffer(private, dtype=dtype, count=numel, offset=start)

    def privately_written_pages(self) -> np.ndarray:
        """The pages that this process has written by whatever means, as the kernel knows."""
        first, count = self.private.data_ptr() // PAGE_BYTES, whole_pages(self.private.nbytes) // PAGE_BYTES
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            flags = np.frombuffer(os.pread(pagemap.fileno(), 8 * count, 8 * first), np.uint64) >> np.uint64(61)
        # The three bits say: in memory, swapped out, belongs to the file.
        return np.flatnonzero((flags == 0b100) | (flags == 0b010))

    def forget_private_writes(self) -> None:
        self._private.madvise(mmap.MADV_DONTNEED, self._start, whole_pages(self.private.nbytes))


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE_BYTES) * PAGE_BYTES


def can_share(world: World) -> bool:
    choice = os.environ.get("TRUEZERO_TRANSPORT") or "auto"
    if choice not in _TRANSPORTS:
        raise ConfigError(f"TRUEZERO_TRANSPORT is {choice!r}. Set it to {' or '.join(_TRANSPORTS)}, or unset it.")
    one_host = world.node_size == world.size > 1
    return choice == "auto" and one_host and world.device.type == "cpu" and sys.platform == "linux"


def open_segment(world: World, nbytes: int) -> Segment | None:
    """A segment of `nbytes` on all ranks, or None on all, with a message."""
    nbytes += PAGE_BYTES
    with contextlib.ExitStack() as files:
        segment, problem, address = None, None, None
        try:
            if world.rank == 0:
                file = files.enter_context(_create(nbytes))
                address = f"/proc/{os.getpid()}/fd/{file.fileno()}", os.fstat(file.fileno()).st_ino
        except OSError as error:
            problem = f"{FOLDER} cannot hold {nbytes / 2**20:,.0f} MiB ({error.strerror}; in Docker, raise --shm-size)"
        address = world.exchange("setting up shared memory", address)[0]
        try:
            segment = _attach(address[0], address[1], nbytes) if address else None
        except OSError as error:
            problem = f"rank {world.rank} cannot map rank 0's memory ({error})"
        problems = [found for found in world.exchange("setting up shared memory", problem) if found]
    if segment and not problems and not _kernel_cooperates(world, segment.take(1, torch.uint8)):
        problems = ["this kernel cannot keep a rank's own writes apart from the shared weights"]
    if problems:
        log.warn(f"Not using shared memory, and so slower: {problems[0]}.")
        return None
    return segment


def _create(nbytes: int) -> IO[bytes]:
    file = tempfile.TemporaryFile(dir=FOLDER)  # noqa: SIM115
    try:
        # Without this, running out of room later would be a bus error.
        os.posix_fallocate(file.fileno(), 0, nbytes)
    except OSError:
        file.close()
        raise
    return file


def _attach(path: str, inode: int, nbytes: int) -> Segment:
    found = os.stat(path)
    if (found.st_ino, found.st_size) != (inode, nbytes):
        raise OSError("it lives in another container")
    with open(path, "r+b") as file:
        return Segment(file.fileno(), nbytes)


def _kernel_cooperates(world: World, probe: Region) -> bool:
    """Linux shows shared writes in a private mapping, and tells which pages are private. Some sandboxes do neither."""
    world.exchange("setting up shared memory", int(probe.private[0]))  # Maps the page before it is written.
    if world.rank == 0:
        probe.shared[0] = 1
    world.exchange("setting up shared memory")
    try:
        works = int(probe.private[0]) == 1 and not probe.privately_written_pages().size
        probe.private[0] = 2
        works = works and probe.privately_written_pages().size == 1
    except OSError:
        works = False
    return all(world.exchange("setting up shared memory", works))
