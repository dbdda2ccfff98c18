"""Reads what MPI and Slurm tell a process, and sets the variables that torchrun would have set."""

import importlib
import importlib.util
import os
import re
import socket
from typing import NamedTuple

from truezero.errors import ConfigError


class _Variables(NamedTuple):
    rank: str
    size: str
    # The first of these that is set counts.
    local_ranks: tuple[str, ...]
    local_sizes: tuple[str, ...] = ()


_SLURM = _Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_LOCALID",))
# Slurm comes last: `mpirun` uses `srun` to start one helper on each node, whose variables the ranks inherit.
_LAUNCHERS = (
    _Variables(
        "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("OMPI_COMM_WORLD_LOCAL_RANK",), ("OMPI_COMM_WORLD_LOCAL_SIZE",)
    ),
    _Variables(
        "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", ("MV2_COMM_WORLD_LOCAL_RANK",), ("MV2_COMM_WORLD_LOCAL_SIZE",)
    ),
    # MPICH, Intel MPI, Cray's launchers, and `srun --mpi=pmi2`.
    _Variables(
        "PMI_RANK",
        "PMI_SIZE",
        ("MPI_LOCALRANKID", "PMI_LOCAL_RANK", "PALS_LOCAL_RANKID", "SLURM_LOCALID"),
        ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE"),
    ),
    _SLURM,
)
# Below Linux's range for outgoing connections.
_SLURM_PORTS = range(15000, 29000)


def adopt_launcher() -> None:
    """Call this where RANK is not set. It does nothing for a process that is the only one."""
    names = next((each for each in _LAUNCHERS if each.rank in os.environ and each.size in os.environ), None)
    if names is None or _number(names.size) <= 1:
        return
    rank, size = _number(names.rank), _number(names.size)
    local_rank = _first_set(("LOCAL_RANK", *names.local_ranks) if names.rank == "PMI_RANK" else names.local_ranks)
    if local_rank is None:
        raise ConfigError(
            f"{names.size} says that there are {size} ranks, but nothing says which GPU is this one's. "
            "Set LOCAL_RANK to the rank's position on its node."
        )
    if is_one_host := _is_one_host(names, rank, size):
        os.environ["LOCAL_WORLD_SIZE"] = str(size)
    if not os.environ.get("MASTER_ADDR"):
        os.environ["MASTER_ADDR"] = "127.0.0.1" if is_one_host else _master(names, rank, size)
        if _is_slurm_task(rank, size) and not os.environ.get("MASTER_PORT"):
            os.environ["MASTER_PORT"] = str(slurm_port())
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(local_rank))


def _is_one_host(names: _Variables, rank: int, size: int) -> bool:
    if _is_slurm_task(rank, size) and _first_set(("SLURM_STEP_NUM_NODES",)) == 1:
        return True
    return _first_set(names.local_sizes) == size


def _master(names: _Variables, rank: int, size: int) -> str:
    if _is_slurm_task(rank, size) and (host := slurm_master()):
        return host
    if names is not _SLURM and importlib.util.find_spec("mpi4py"):
        return importlib.import_module("mpi4py.MPI").COMM_WORLD.bcast(socket.gethostname(), root=0)
    raise ConfigError(
        f"{names.size} says that there are {size} ranks, but nothing says where rank 0 is. "
        "Set MASTER_ADDR to its host, or under MPI install mpi4py."
    )


def _is_slurm_task(rank: int, size: int) -> bool:
    return slurm_task(size) == rank


def slurm_task(tasks: int) -> int | None:
    """This process's number, if `srun` has started it as one of so many `tasks`."""
    return _number(_SLURM.rank) if _SLURM.rank in os.environ and _first_set((_SLURM.size,)) == tasks else None


def slurm_master() -> str | None:
    """The step's first node, where Slurm puts task 0. That of `gpu[007-009,012],cpu3` is `gpu007`."""
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0] or None


def slurm_port() -> int:
    """One for each job and step, since several may share a node."""
    job, step = _first_set(("SLURM_JOB_ID",)) or 0, _first_set(("SLURM_STEP_ID",)) or 0
    return _SLURM_PORTS[(job * 31 + step) % len(_SLURM_PORTS)]


def _first_set(names: tuple[str, ...]) -> int | None:
    return next((_number(name) for name in names if name in os.environ), None)


def _number(name: str) -> int:
    if not os.environ[name].strip().isdecimal():
        raise ConfigError(f"{name} is {os.environ[name]!r:.60}. It should be a whole number; unset it if it is stale.")
    return int(os.environ[name])
