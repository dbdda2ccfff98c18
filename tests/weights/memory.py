"""A hard limit on what a rank may allocate."""

import contextlib
import ctypes
import re
import resource
import sys
from pathlib import Path

import pytest
import torch

MIB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's limit on a process's data")


def cap_memory(nbytes):
    """From now on this process can allocate only `nbytes` more. Returns tensors that must be kept."""
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, MIB // 4)  # Freed tensors go back to the system.
    used = 1024 * int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (used + MIB, used + nbytes))
    free_heap = []
    with contextlib.suppress(RuntimeError):
        while True:
            free_heap.append(torch.empty(2 * MIB, dtype=torch.uint8))
    resource.setrlimit(resource.RLIMIT_DATA, (used + nbytes, used + nbytes))
    return free_heap
