"""How much host memory this job may use: the machine's, or less under a container's or a scheduler's cgroup."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which is empty in version 2: the files with the limit and the use, and the prefix of `memory.stat`.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class HostMemory(NamedTuple):
    total: int
    available: int


def host_memory() -> HostMemory:
    machine = psutil.virtual_memory()
    return HostMemory(*map(min, zip((machine.total, machine.available), *_cgroup_limits(), strict=True)))


def _cgroup_limits() -> Iterator[HostMemory]:
    """The limits of this process's cgroup and of those above it, where Slurm puts a job's."""
    for line in _lines(_MEMBERSHIPS):
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        limit_file, use_file, prefix = _FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controller / each for each in (own, *own.parents)):
            # A container sees only some of the folders, and "max" is no limit.
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                stats = dict(map(str.split, _lines(folder / "memory.stat")))
                cached = sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield HostMemory(limit, max(limit - used + cached, 0))


def _lines(file: Path) -> list[str]:
    return file.read_text().splitlines() if file.exists() else []
