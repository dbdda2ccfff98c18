"""The CPU cores that this process may use."""

import os
import re
from pathlib import Path


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Threads beyond a container's CPU quota only get in each other's way."""
    cores = len(allowed_cores())
    quota = Path("/sys/fs/cgroup/cpu.max")
    if quota.exists() and (limit := re.match(r"(\d+) (\d+)", quota.read_text())):
        cores = min(cores, max(1, int(limit[1]) // int(limit[2])))
    return cores
