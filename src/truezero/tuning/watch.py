"""Module hooks that tell the memory budget of each forward pass. On a copy of the module they do nothing."""

import contextlib
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.execution.runtime import runtime
from truezero.tuning.workload import Size


class Listener(Protocol):
    def before_unit(self, module: nn.Module, size: Size, *, has_grad: bool) -> None: ...
    def begin_block(self, module: nn.Module) -> None: ...
    def end_block(self, module: nn.Module) -> None: ...


def watch(module: nn.Module, cleanup: contextlib.ExitStack, *, times: bool) -> None:
    """With `times`, the listener also hears when the computation begins, after the all-gather, and when it ends."""
    # Through the class, since TorchScript modules hide these methods.
    handles = [nn.Module.register_forward_pre_hook(module, _before, prepend=True, with_kwargs=True)]
    if times:
        handles.append(nn.Module.register_forward_pre_hook(module, _begin))
        handles.append(nn.Module.register_forward_hook(module, _end, prepend=True))
    for handle in handles:
        cleanup.callback(handle.remove)


def _listener() -> Listener | None:
    """None for a recomputation, which belongs to a forward pass that it has heard of."""
    return None if torch_private.in_backward() else runtime.budget()


@torch_private.never_compiled
def _before(module: nn.Module, args: Any, kwargs: Any) -> None:
    if listener := _listener():
        tensors: list[Tensor] = []
        torch_private.map_instances(Tensor, tensors.append, (args, kwargs))
        listener.before_unit(module, Size.of(tensors), has_grad=torch.is_grad_enabled())


@torch_private.never_compiled
def _begin(module: nn.Module, args: Any) -> None:
    if listener := _listener():
        listener.begin_block(module)


@torch_private.never_compiled
def _end(module: nn.Module, args: Any, output: Any) -> None:
    if listener := _listener():
        listener.end_block(module)
