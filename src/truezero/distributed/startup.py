"""Finds this process's device, and starts torch's default process group."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from truezero.errors import ConfigError

# Set by the launcher when it starts more ranks than there are devices.
SHARED_DEVICES_VARIABLE = "TRUEZERO_SHARED_DEVICES"
# Where Open MPI and Slurm keep RANK, WORLD_SIZE and LOCAL_RANK.
_FOREIGN_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


def current_device() -> torch.device:
    """The device that this rank trains on. `DS_ACCELERATOR=cpu` keeps it off the accelerator."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps" or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return torch.device(accelerator.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())


def _adopt_foreign_launcher() -> None:
    """Under Open MPI or Slurm, set the variables that torchrun would have set."""
    for names in _FOREIGN_LAUNCHERS:
        if all(name in os.environ for name in names) and int(os.environ[names[1]]) > 1:
            if "MASTER_ADDR" not in os.environ:
                raise ConfigError(f"{names[1]} says that there are several ranks. Set MASTER_ADDR to rank 0's host.")
            for ours, theirs in zip(("RANK", "WORLD_SIZE", "LOCAL_RANK"), names, strict=True):
                os.environ[ours] = os.environ[theirs]
            return


def start_default_group(
    backend: str | None = None,
    port: int = 29500,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    rank: int = -1,
    world_size: int = -1,
    discover_launcher: bool = True,
) -> None:
    if discover_launcher and "RANK" not in os.environ:
        _adopt_foreign_launcher()
    device = current_device()
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    backend = backend or dist.get_default_backend_for_device(device)
    if os.environ.get(SHARED_DEVICES_VARIABLE):
        backend = "gloo"  # NCCL refuses two ranks on one card.
    if init_method is None and world_size <= 1 and int(os.environ.get("WORLD_SIZE", "1")) == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        return
    os.environ.setdefault("MASTER_PORT", str(port))
    dist.init_process_group(backend, init_method=init_method, rank=rank, world_size=world_size, timeout=timeout)
