"""Finds this process's device, and starts torch's default process group."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from truezero.distributed.interfaces import choose_interface, gloo_options
from truezero.distributed.launchers import adopt_launcher

# Set by the launcher when it starts more ranks than there are devices.
SHARED_DEVICES_VARIABLE = "TRUEZERO_SHARED_DEVICES"


def current_device() -> torch.device:
    """The device that this rank trains on. `DS_ACCELERATOR=cpu` keeps it off the accelerator."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps" or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return torch.device(accelerator.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())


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
        adopt_launcher()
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
    if "gloo" not in backend:
        dist.init_process_group(backend, init_method=init_method, rank=rank, world_size=world_size, timeout=timeout)
        return
    # gloo listens as soon as its group starts, and the ranks need the store to choose their interfaces.
    timeout = timeout or dist.default_pg_timeout
    store, rank, world_size = next(dist.rendezvous(init_method or "env://", rank, world_size, timeout=timeout))
    store.set_timeout(timeout)
    store = dist.PrefixStore("default_pg", store)
    with gloo_options(choose_interface(store, rank, world_size)):
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
