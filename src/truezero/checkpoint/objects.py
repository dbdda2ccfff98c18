"""Which objects of an optimizer's state a checkpoint may hold, and how they come back without running its files.

An object is stored as the name of its class and its attributes. Loading imports nothing and calls no constructor,
apart from `__tensor_unflatten__` for a tensor subclass. It finds the class among those that the script has imported,
and only if that class is trusted.
"""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

import torch

from truezero.params.subclasses import is_wrapper


def find_class(module: str, qualified_name: str) -> Any:
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)  # not getattr: a lazy module would import something
    return found


class Trusted:
    """The classes of the optimizers' own packages, dataclasses, named tuples and torch's safe globals."""

    def __init__(self, optimizers: Iterable[object], device: torch.device) -> None:
        """Tensors that were on an accelerator come back on `device`."""
        self.device = device
        kinds = (kind for optimizer in optimizers for kind in type(optimizer).__mro__)
        self._packages = {_package(kind) for kind in kinds} - {"torch"} - sys.stdlib_module_names | {"__main__"}

    def admits(self, kind: Any) -> bool:
        if not isinstance(kind, type) or hasattr(kind, "__del__") or issubclass(kind, torch.optim.Optimizer):
            return False
        is_data = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields") or hasattr(kind, "__tensor_unflatten__")
        is_foreign = _package(kind) not in sys.stdlib_module_names
        return (
            (is_data and is_foreign)
            or _package(kind) in self._packages
            or kind in torch.serialization.get_safe_globals()
        )

    def take_apart(self, value: Any) -> list[Any] | None:
        """The class's module and name, and plain values that `put_together` takes. None if it cannot be stored."""
        kind = type(value)
        if not self.admits(kind) or find_class(kind.__module__, kind.__qualname__) is not kind:
            return None
        if is_wrapper(value) and hasattr(value, "__tensor_flatten__"):
            names, context = value.__tensor_flatten__()
            parts: Any = [{name: getattr(value, name) for name in names}, context, value.shape, value.stride()]
        elif isinstance(value, tuple):
            parts = list(value)
        elif _is_pure_python(kind):
            state = object.__getstate__(value)  # The attributes, or a pair of those and the slots.
            parts = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
        else:
            return None
        is_other_tensor = isinstance(value, torch.Tensor) and not hasattr(value, "__tensor_flatten__")
        return None if is_other_tensor else [kind.__module__, kind.__qualname__, parts]

    def put_together(self, module: str, qualified_name: str, parts: Any) -> Any:
        kind = find_class(module, qualified_name)
        if not self.admits(kind):
            raise TypeError(
                f"it holds a {module}.{qualified_name}. Import that class, and if it is not of the optimizer's own "
                "package, pass it to torch.serialization.add_safe_globals"
            )
        if issubclass(kind, torch.Tensor):
            return kind.__tensor_unflatten__(*parts)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, parts)
        value = object.__new__(kind)
        for name, item in parts.items():
            if hasattr(value, "__dict__") and name not in getattr(kind, "__slots__", ()):
                vars(value)[name] = item
            else:
                object.__setattr__(value, name, item)
        return value


def _is_pure_python(kind: type) -> bool:
    """A subclass of a C type, such as `deque`, has contents that its attributes do not show."""
    try:
        object.__new__(kind)
    except TypeError:
        return False
    return True


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
