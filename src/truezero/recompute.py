"""Activation checkpointing under DeepSpeed's names.

Both functions are thin calls of torch's non-reentrant checkpoint. The compiler knows that one, so a compiled
recomputation draws the dropout mask of its forward.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from truezero.config import load_settings
from truezero.distributed.startup import current_device
from truezero.execution.runtime import runtime
from truezero.torch_private import current_saved_hooks, unobserved

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, keeping only its arguments for backward, which calls it again."""
    if torch.compiler.is_compiling():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)
    device = current_device()
    if device.type != "cpu" and not any(torch.is_tensor(arg) and arg.device == device for arg in args):
        # torch restores the generators only of devices that it finds among the positional arguments.
        function, args = functools.partial(_without_first, function), (torch.empty(0, device=device), *args)
    with _saving_on_host() if runtime.checkpoint_in_cpu else contextlib.nullcontext():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


def _without_first(function: Callable[..., Any], first: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _saving_on_host() -> torch.autograd.graph.saved_tensors_hooks:
    """Unlike torch's `save_on_cpu`, this hands on to the outer hooks, which gather a unit for backward."""
    outer_pack, outer_unpack = current_saved_hooks() or (torch.Tensor.detach, torch.Tensor.detach)

    def pack(tensor: torch.Tensor) -> tuple[Any, torch.device | None]:
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
            return outer_pack(tensor), None
        with unobserved():
            # Queued like any kernel, so that neither this copy nor the one back makes the host wait.
            saved = torch.empty_like(tensor, device="cpu", pin_memory=not tensor.is_cpu)
            saved.copy_(tensor, non_blocking=True)
        return outer_pack(saved), tensor.device

    def unpack(packed: tuple[Any, torch.device | None]) -> torch.Tensor:
        saved, device = outer_unpack(packed[0]), packed[1]
        return saved if device is None else saved.to(device, non_blocking=True)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def non_reentrant_checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(function, *args, **kwargs)


def configure(
    mpu_: Any = None,
    deepspeed_config: Any = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """`checkpoint_in_cpu` keeps the arguments in host memory. The rest serve tensor parallelism and have no effect."""
    if checkpoint_in_cpu is None and deepspeed_config is not None:
        checkpoint_in_cpu = load_settings(deepspeed_config).activation_checkpointing.cpu_checkpointing
    runtime.checkpoint_in_cpu = bool(checkpoint_in_cpu)


def is_configured() -> bool:
    return runtime.checkpoint_in_cpu is not None


def reset() -> None:
    """DeepSpeed frees its buffers here. There are none."""


def __getattr__(name: str) -> Any:
    """For `import truezero as deepspeed`: says why the rest of `deepspeed.checkpointing` is missing."""
    return importlib.import_module("truezero.compat.modules").look_up("checkpointing", name)
