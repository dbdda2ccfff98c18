"""Which objects a checkpoint may hold, and how they come back without running its files.

An object is stored as the name of its class and its attributes. Loading imports nothing and calls no constructor,
apart from `__tensor_unflatten__` for a tensor subclass. It finds the class among those that the script has imported,
and only if that class is trusted: a record anywhere, and in an optimizer's state all that `Trusted` admits.
"""

import dataclasses
import inspect
import sys
from collections.abc import Iterable
from types import MemberDescriptorType
from typing import Any

import torch

from truezero.checkpoint.pickled import attributes_of
from truezero.core.subclasses import is_wrapper

# transformers 4 and 5 spell the first differently. Only from 5 on is it a dataclass.
_CONFIG_BASES = (
    ("transformers.configuration_utils", "PretrainedConfig"),
    ("transformers.configuration_utils", "PreTrainedConfig"),
    ("transformers.generation.configuration_utils", "GenerationConfig"),
)


def find_class(module: str, qualified_name: str) -> Any:
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)  # not getattr: a lazy module would import something
    return found


def is_record(kind: Any) -> bool:
    """Whether `kind` is a dataclass or a config of transformers, whose attributes are all that there is to it."""
    if not isinstance(kind, type) or hasattr(kind, "__del__") or _package(kind) in sys.stdlib_module_names:
        return False
    is_config = any(find_class(*base) in kind.__mro__ for base in _CONFIG_BASES)
    return (is_config or dataclasses.is_dataclass(kind)) and _is_pure_python(kind)


def with_attributes(kind: type, attributes: dict[str, Any]) -> Any:
    """An instance of `kind`, made without its constructor, its `__setattr__` or a property's setter."""
    value: Any = object.__new__(kind)
    for name, item in attributes.items():
        slot = inspect.getattr_static(kind, name, None)
        if isinstance(slot, MemberDescriptorType) and slot.__objclass__ in kind.__mro__:
            slot.__set__(value, item)
        else:
            object.__getattribute__(value, "__dict__")[name] = item
    return value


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
            parts = attributes_of(value)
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
        return with_attributes(kind, parts)


def _is_pure_python(kind: type) -> bool:
    """False for a subclass of a C type, such as `deque`, whose contents are not among its attributes."""
    try:
        object.__new__(kind)
    except TypeError:
        return False
    return True


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
