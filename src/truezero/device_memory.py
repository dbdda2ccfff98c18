"""How much memory this rank holds, and the allocation of the engine's large buffers."""

import mmap
import resource
import sys
from collections.abc import Callable
from pathlib import Path

import torch

__all__ = ["memory_in_use", "new_buffer", "peak_memory", "when_full"]

# Each of these frees a cache with no help from other ranks. It may be called in the middle of a round.
when_full: list[Callable[[], None]] = []


def new_buffer(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An uninitialised tensor. If the device is full, caches are freed and the allocation is tried again.

    torch has no such hook for its own allocations: it calls its out-of-memory observers, and then raises regardless.
    """
    try:
        return torch.empty(numel, dtype=dtype, device=device)
    except torch.OutOfMemoryError:
        if not when_full:
            raise
    for free in tuple(when_full):
        free()
    return torch.empty(numel, dtype=dtype, device=device)


def memory_in_use(device: torch.device) -> int:
    """Bytes in tensors on an accelerator. On CPU, the process's resident bytes, or their peak outside Linux."""
    if device.type != "cpu":
        return torch.accelerator.memory_allocated(device)
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def peak_memory(device: torch.device) -> int:
    """The most that `memory_in_use` has been since the start, or since a memory budget last began to measure."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform != "linux":
        return memory_in_use(device)
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
