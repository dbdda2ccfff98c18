"""What `zero.Init` does to constructors: it hears of new parameters and modules, and has tensors made on the device."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode

from truezero import torch_private
from truezero.semantics.patching import patched


@contextlib.contextmanager
def watching_construction(on_parameter: Callable[..., None], on_module: Callable[..., None]) -> Iterator[None]:
    """Inside, report each new parameter and module of this thread, with its parent and name. A copy has no parent."""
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


_DRAWS_IN_PLACE = {
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "kaiming_uniform_", "log_normal_", "normal_"),
    *("random_", "uniform_"),
}
_DRAWS = {
    *("bernoulli", "multinomial", "normal", "poisson", "rand", "rand_like", "randint", "randint_like", "randn"),
    *("randn_like", "randperm"),
}


@contextlib.contextmanager
def building_on(device: torch.device, is_on: Callable[[], bool]) -> Iterator[None]:
    """Make this thread's new tensors on the device, while `is_on()` and the script has set no default device.

    Random values are still drawn on the host, so that a seed gives the weights of a plain build.
    """
    thread, plain_new = threading.get_ident(), Tensor.__new__

    def applies() -> bool:
        return threading.get_ident() == thread and is_on() and not torch_private.has_default_device()

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        """`torch.Tensor(3)` passes by every mode."""
        tensor = plain_new(cls, *args, **kwargs)
        return tensor.to(device) if cls is Tensor and not any(map(torch.is_tensor, args)) and applies() else tensor

    with _OnDevice(device, applies), patched(Tensor, "__new__", staticmethod(new)):
        yield


class _OnDevice(TorchFunctionMode):
    def __init__(self, device: torch.device, applies: Callable[[], bool]) -> None:
        self._device, self._applies = device, applies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        generator = kwargs.get("generator")
        is_placed = kwargs.get("device") is not None or kwargs.get("out") is not None or kwargs.get("pin_memory")
        if is_placed or (generator is not None and generator.device.type != "cpu") or not self._applies():
            return func(*args, **kwargs)
        if name in _DRAWS_IN_PLACE:
            return self._draw_in_place(func, args, dict(kwargs))
        if name in _DRAWS:
            values = func(*_on_host(args), **_on_host(kwargs))
            return values if values.is_meta else values.detach().to(self._device).requires_grad_(values.requires_grad)
        if torch_private.takes_default_device(func):
            return func(*args, **kwargs | {"device": self._device})
        if name in ("numpy", "__array__") and args[0].device == self._device:
            array = func(args[0].cpu(), *args[1:], **kwargs)
            array.flags.writeable = False  # A write would be lost.
            return array
        return func(*args, **kwargs)

    def _draw_in_place(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        target, *rest = args or (kwargs.pop("tensor"),)  # `nn.init` passes it by name.
        if target.device != self._device:
            return func(target, *rest, **kwargs)
        values = func(torch.empty_like(target, device="cpu"), *_on_host(rest), **_on_host(kwargs))
        with torch.no_grad():
            return target.copy_(values)


def _on_host(arguments: Any) -> Any:
    return torch_private.map_instances(Tensor, lambda tensor: tensor if tensor.is_meta else tensor.cpu(), arguments)
