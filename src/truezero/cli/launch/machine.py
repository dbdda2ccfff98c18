"""The devices and cores of the machine that the launcher runs on."""

import os
import re

import torch

from truezero.cores import allowed_cores
from truezero.errors import UsageError

_VISIBILITY_VARIABLES = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "hpu": "HABANA_VISIBLE_MODULES",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
}


def _visibility_variable() -> str | None:
    accelerator = torch.accelerator.current_accelerator()
    return _VISIBILITY_VARIABLES.get(accelerator.type) if accelerator else None


def visible_devices() -> list[str]:
    """The ids of the devices that this process may use. Empty on a machine where ranks run on the CPU."""
    count = torch.accelerator.device_count()
    listed = os.environ.get(_visibility_variable() or "", "")
    return [entry.strip() for entry in listed.split(",")][:count] if listed else [str(i) for i in range(count)]


def restrict_devices(devices: list[str]) -> None:
    """Let child processes see only `devices`. Does nothing on a machine without accelerators."""
    visible = visible_devices()
    if not visible or devices == visible[: len(devices)]:
        return
    if missing := [device for device in devices if device not in visible]:
        raise UsageError(f"There is no device {missing[0]} here; the visible ones are {','.join(visible)}.")
    if (variable := _visibility_variable()) is None:
        raise UsageError("Devices of this kind cannot be picked one by one. Use --num_gpus.")
    os.environ[variable] = ",".join(devices)


def share_out_cores(core_list: str | None, ranks: int) -> list[list[int]]:
    """An equal run of cores for each rank, out of a list such as `0-7,16-23` or out of all."""
    if not hasattr(os, "sched_setaffinity"):
        raise UsageError("This system cannot pin processes to cores. Leave out --bind_cores_to_rank.")
    cores = allowed = allowed_cores()
    if core_list:
        if not re.fullmatch(r"\d{1,5}(-\d{1,5})?(,\d{1,5}(-\d{1,5})?)*", core_list):
            raise UsageError(f"--bind_core_list {core_list!r} is not a list of cores such as 0-7,16-23.")
        spans = [span.split("-") for span in core_list.split(",")]
        cores = sorted({core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)})
        if missing := [core for core in cores if core not in allowed]:
            raise UsageError(f"--bind_core_list names core {missing[0]}, which this process may not use.")
    share = len(cores) // ranks
    if share == 0:
        raise UsageError(f"{len(cores)} cores cannot be shared out among {ranks} ranks. Use fewer ranks or more cores.")
    return [cores[rank * share : (rank + 1) * share] for rank in range(ranks)]
