"""Finds this process's device, and starts torch's default process group."""

import contextlib
import os
import urllib.parse
from datetime import timedelta

import torch
import torch.distributed as dist

from truezero.distributed import loopback
from truezero.distributed.interfaces import choose_interface, gloo_options, is_one_host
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
    size = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", "1"))
    # With an `init_method`, the size may be in its URL.
    if "nccl" in backend and is_one_host(size) and (init_method is None or world_size > 0):
        loopback.confine_nccl()
    if init_method is None and world_size <= 1 and int(os.environ.get("WORLD_SIZE", "1")) == 1:
        with gloo_options(loopback.interface()):
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        return
    os.environ.setdefault("MASTER_PORT", str(port))
    # The variable keeps the server alive until torch's store has taken it over.
    _server = _loopback_server(init_method or "env://", rank, world_size)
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


def _loopback_server(url: str, rank: int, size: int) -> dist.TCPStore | None:
    """Start the store that rank 0 is about to host, if the job meets on the loopback and fits on this host."""
    parts = urllib.parse.urlparse(url)
    if parts.scheme not in ("env", "tcp") or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    with contextlib.suppress(KeyError, OSError, OverflowError, ValueError):  # torch's rendezvous names what is wrong.
        rank, size = rank if rank >= 0 else int(os.environ["RANK"]), size if size > 0 else int(os.environ["WORLD_SIZE"])
        host = loopback.address(parts.hostname or os.environ["MASTER_ADDR"])
        # Node 0 of a larger job may call itself localhost too.
        room = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.accelerator.device_count() or size)
        if rank == 0 and host and size <= room:
            return loopback.host_store(host, parts.port or int(os.environ["MASTER_PORT"]))
    return None
