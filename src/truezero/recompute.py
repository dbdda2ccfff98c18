"""Activation checkpointing under DeepSpeed's names.

Both functions are thin calls of torch's non-reentrant checkpoint. The compiler knows that one, so a compiled
recomputation draws the dropout mask of its forward.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from truezero.config import load_settings

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]

_configured = False
_inputs_on_cpu = False


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, keeping only its arguments for backward, which calls it again."""
    if _inputs_on_cpu and not torch.compiler.is_compiling():
        with torch.autograd.graph.save_on_cpu(pin_memory=torch.cuda.is_available()):
            return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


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
    global _configured, _inputs_on_cpu
    if checkpoint_in_cpu is None and deepspeed_config is not None:
        checkpoint_in_cpu = load_settings(deepspeed_config).activation_checkpointing.cpu_checkpointing
    _configured, _inputs_on_cpu = True, bool(checkpoint_in_cpu)


def is_configured() -> bool:
    return _configured


def reset() -> None:
    """DeepSpeed frees its buffers here. There are none."""
