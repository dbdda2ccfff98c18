"""`truezero report`: what a bug report needs to know about this machine."""

import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from truezero.compat import alias
from truezero.cores import usable_cores
from truezero.errors import UsageError
from truezero.version import __version__

_LIBRARIES = ("transformers", "accelerate", "peft", "trl", "bitsandbytes", "lightning", "triton", "deepspeed")
_SETTINGS = ("TRUEZERO_", "NCCL_", "GLOO_", "TORCH_NCCL_", "PYTORCH_", "OMP_", "CUDA_VISIBLE_DEVICES")


def _software() -> Iterator[tuple[str, str]]:
    from importlib import metadata

    import torch

    yield "truezero", __version__
    yield "python", platform.python_version()
    yield "torch", torch.__version__
    for name in _LIBRARIES:
        versions = [found.version for found in metadata.distributions(name=name) if found.version != alias.__version__]
        yield name, versions[0] if versions else "not installed"
    yield "alias", "on for this environment" if alias.is_enabled() else "on under `truezero run` only"


def _machine() -> Iterator[tuple[str, str]]:
    import torch
    import torch.distributed as dist

    yield "system", platform.platform()
    yield "cpu", f"{usable_cores()} usable cores, {torch.backends.cpu.get_cpu_capability()}"
    yield "memory", f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 2**30:.1f} GiB"
    if os.path.isdir("/dev/shm"):
        yield "shared memory", f"{shutil.disk_usage('/dev/shm').free / 2**30:.1f} GiB free"
    yield "c++ compiler", shutil.which(os.environ.get("CXX", "g++")) or "none (torch.compile on CPU needs one)"
    yield "backends", ", ".join(name for name in ("gloo", "nccl", "xccl", "mpi") if dist.is_backend_available(name))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        yield "devices", "none; ranks run on the CPU"
        return
    if accelerator.type == "cuda":
        yield "runtime", f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    module = torch.get_device_module(accelerator)
    for index in range(torch.accelerator.device_count()):
        description = "present"
        if hasattr(module, "get_device_properties"):
            properties = module.get_device_properties(index)
            description = f"{properties.name}, {properties.total_memory / 2**30:.1f} GiB"
        yield f"{accelerator.type}:{index}", description


def report(
    check: Annotated[bool, typer.Option("--check", help="Test the cluster. Start this as you start a job.")] = False,
    folder: Annotated[Path | None, typer.Option(help="With --check: a checkpoint folder to test.")] = None,
) -> None:
    """Print versions and devices, to paste into a bug report."""
    if check:
        from truezero.cli import cluster

        cluster.check(folder)
        return
    if folder is not None:
        raise UsageError("--folder is tested only with --check. Add that.")
    settings = sorted((name, value) for name, value in os.environ.items() if name.startswith(_SETTINGS))
    rows = [*_software(), *_machine(), *settings]
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        print(f"{name:{width}}  {value}")
