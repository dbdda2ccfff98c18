"""Activation checkpointing under DeepSpeed's names.

Both functions are thin calls of torch's non-reentrant checkpoint. The compiler knows that one, so a compiled
recomputation draws the dropout mask of its forward.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint

from truezero.config import load_settings
from truezero.core.storage import Storage
from truezero.distributed.startup import current_device
from truezero.features.memory.offload import ActivationOffload
from truezero.sharding.model import ShardedModel

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]


@dataclass
class _Configuration:
    """What the script has given to `configure`."""

    is_given: bool = False
    checkpoint_in_cpu: bool | None = None


_configuration = _Configuration()


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, keeping only its arguments for backward, which calls it again."""
    if torch.compiler.is_compiling():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)
    device = current_device()
    if device.type != "cpu" and not any(torch.is_tensor(arg) and arg.device == device for arg in args):
        # torch restores the generators only of devices that it finds among the positional arguments.
        function, args = functools.partial(_without_first, function), (torch.empty(0, device=device), *args)
    hooks = _offload(device).saved_hooks() if device.type != "cpu" and _offloads_arguments() else None
    with torch.autograd.graph.saved_tensors_hooks(*hooks) if hooks else contextlib.nullcontext():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


def _without_first(function: Callable[..., Any], first: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _offloads_arguments() -> bool:
    """The script's word holds for the process, and a config's for as long as its engine is open."""
    if _configuration.checkpoint_in_cpu is not None:
        return _configuration.checkpoint_in_cpu
    open_models = (model for model in ShardedModel.instances if not model.closed)
    return any(model.settings.activation_checkpointing.cpu_checkpointing for model in open_models)


@functools.cache
def _offload(device: torch.device) -> ActivationOffload:
    return ActivationOffload(Storage(device, ()))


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
    _configuration.is_given, _configuration.checkpoint_in_cpu = True, checkpoint_in_cpu


def is_configured() -> bool:
    return _configuration.is_given or _offloads_arguments()


def reset() -> None:
    """DeepSpeed frees its buffers here. There are none."""


def __getattr__(name: str) -> Any:
    """For `import truezero as deepspeed`: says why the rest of `deepspeed.checkpointing` is missing."""
    return importlib.import_module("truezero.compat.modules").look_up("checkpointing", name)
