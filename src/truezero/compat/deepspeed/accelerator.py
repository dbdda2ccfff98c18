"""`deepspeed.get_accelerator()`: the device's torch module, plus the names that DeepSpeed adds to it."""

import os
import resource
import sys
from typing import Any

import torch
import torch.distributed as dist

from truezero.device_memory import memory_in_use
from truezero.distributed.startup import current_device


class DeviceAccelerator:
    """Whatever is not defined here comes from `torch.cuda` or its counterpart: streams, events, memory, seeds."""

    def __init__(self, device_type: str) -> None:
        self._name = device_type

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(torch.get_device_module(self._name), name)

    def device_name(self, device_index: int | str | None = None) -> str:
        return self._name if device_index is None else f"{self._name}:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return dist.get_default_backend_for_device(self._name)

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._name

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16] + [torch.bfloat16] * self.is_bf16_supported()

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        return tensor.pin_memory()

    def total_memory(self, device_index: int | None = None) -> int:
        return self.mem_get_info(device_index)[1]

    def available_memory(self, device_index: int | None = None) -> int:
        return self.mem_get_info(device_index)[0]


class CpuAccelerator(DeviceAccelerator):
    """Each rank of a node counts as a device, and its memory is the process's resident set."""

    def device_name(self, device_index: int | str | None = None) -> str:
        return "cpu"

    def current_device(self) -> str:
        # Scripts pass this to `.to()` and `device=`, where a number would mean a GPU.
        return "cpu"

    def device_count(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def is_bf16_supported(self) -> bool:
        return True

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def initial_seed(self) -> int:
        return torch.initial_seed()

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        torch.set_rng_state(new_state)

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        return tensor

    def empty_cache(self) -> None:
        """Do nothing: torch caches no CPU memory."""

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        """Do nothing: the peak is that of the process's whole life, and other code reads it too."""

    reset_max_memory_allocated = reset_peak_memory_stats

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def memory_allocated(self, device_index: int | None = None) -> int:
        return memory_in_use(torch.device("cpu"))

    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated

    def total_memory(self, device_index: int | None = None) -> int:
        return os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()

    def available_memory(self, device_index: int | None = None) -> int:
        return os.sysconf("SC_AVPHYS_PAGES") * resource.getpagesize()


def get_accelerator() -> DeviceAccelerator:
    device_type = current_device().type
    return CpuAccelerator(device_type) if device_type == "cpu" else DeviceAccelerator(device_type)
