"""How much memory this rank holds."""

import mmap
import resource
import sys
from pathlib import Path

import torch

__all__ = ["memory_in_use"]


def memory_in_use(device: torch.device) -> int:
    """Bytes in tensors on an accelerator. On CPU, the process's resident bytes, or their peak outside Linux."""
    if device.type != "cpu":
        return torch.accelerator.memory_allocated(device)
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
