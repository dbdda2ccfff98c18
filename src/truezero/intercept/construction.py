"""Tells `zero.Init` of the parameters and modules that are being built, and has them built on the device."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode

from truezero import torch_private
from truezero.intercept.patching import patched


@contextlib.contextmanager
def watching_construction(on_parameter: Callable[..., None], on_module: Callable[..., None]) -> Iterator[None]:
    """Both get the parent module, the name and the new member, from the calling thread only. A copy has no parent."""
    thread, set_state = threading.get_ident(), nn.Module.__setstate__

    def on_this_thread(action: Callable[..., None]) -> Callable[..., None]:
        return lambda *args: action(*args) if threading.get_ident() == thread else None

    # `deepcopy` and unpickling call no hooks, and a list of copied layers would be whole until it joins a parent.
    def note_copy(module: nn.Module, state: Any) -> None:
        set_state(module, state)
        on_this_thread(on_module)(None, "", module)

    with (
        register_module_parameter_registration_hook(on_this_thread(on_parameter)),
        register_module_module_registration_hook(on_this_thread(on_module)),
        patched(nn.Module, "__setstate__", note_copy),
    ):
        yield


class OnDevice(TorchFunctionMode):
    """Like `with device:`, but only while `is_on()`, and a call that brings a generator stays on the host with it."""

    def __init__(self, device: torch.device, is_on: Callable[[], bool]) -> None:
        self._device, self._is_on = device, is_on

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_open = kwargs.get("device") is None and kwargs.get("generator") is None and not kwargs.get("pin_memory")
        if is_open and torch_private.takes_default_device(func) and self._is_on():
            kwargs = kwargs | {"device": self._device}
        return func(*args, **kwargs)
