"""Which objects a checkpoint may hold, and how they come back without running its files.

An object is stored as the name of its class and its attributes. Loading imports nothing and calls no constructor,
apart from `__tensor_unflatten__` for a tensor subclass. It finds the class among those that the script has imported,
and only if that class is trusted: a record anywhere, and in an optimizer's state all that `Trusted` admits.
"""

import copy
import dataclasses
import inspect
import numbers
import sys
from collections.abc import Iterable, Mapping
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch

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


# What a pickle would keep of an object. A class drops secrets and handles in these hooks. Loading runs no code of a
# class, so the object makes its round trip when it is saved, and the result is stored.
_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")


def attributes_of(value: object) -> dict[str, Any]:
    """The attributes of `value` that a checkpoint may store."""
    if not _has_hooks(type(value)):
        return _attributes(object.__getstate__(value))
    twin, arguments, state = _round_trip(value)
    named = _attributes(state) if _is_attributes(state) else {}
    unnamed = [*arguments, *(() if _is_attributes(state) else state if isinstance(state, list | tuple) else [state])]
    attributes = _attributes(object.__getstate__(twin))
    given = {name for name, item in attributes.items() if name in named or any(item is part for part in unnamed)}
    # The class's own code made the other attributes, and may have fetched a secret again or opened a connection. They
    # are kept if they hold only numbers, or if the pickle has other text or objects that they may be derived from.
    rest = [part for name, part in named.items() if name not in given]
    rest += [
        part for part in unnamed if part is not type(value) and all(part is not each for each in attributes.values())
    ]
    may_be_derived = not _is_inert(rest)
    return {name: item for name, item in attributes.items() if name in given or may_be_derived or _is_inert(item)}


def items_of(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    return _round_trip(mapping)[0] if _has_hooks(type(mapping)) else mapping


def _has_hooks(kind: type) -> bool:
    own = (base for base in kind.__mro__ if base.__module__.partition(".")[0] not in sys.stdlib_module_names)
    return any(hook in vars(base) for base in own for hook in _HOOKS)


def _round_trip(value: Any) -> tuple[Any, tuple[Any, ...], Any]:
    """A shallow copy made as pickle makes it, and the constructor's arguments and the state that it was made from."""
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        raise TypeError("it is pickled as a global name")
    parts: list[Any] = [*reduced, None, None, None]
    build, arguments, state, _, items = parts[:5]
    twin: Any = build(*arguments)
    if type(twin) is not type(value) and not (isinstance(twin, Mapping) and isinstance(value, Mapping)):
        raise TypeError(f"it is pickled as a {type(twin).__name__}")
    if state is not None and hasattr(twin, "__setstate__"):
        twin.__setstate__(copy.copy(state) if type(state) is dict else state)  # it may be the original's `__dict__`
    elif state is not None:
        for name, item in _attributes(state).items():
            object.__setattr__(twin, name, item)
    for key, item in items or ():
        twin[key] = item
    return twin, arguments, state


def _is_attributes(state: Any) -> bool:
    """Whether a pickled state has the default form: a dict of attributes, or a pair of that and the slots."""
    parts = state if isinstance(state, tuple) and len(state) == 2 else (state,)
    return all(part is None or isinstance(part, dict) for part in parts)


def _attributes(state: Any) -> dict[str, Any]:
    return {**(state[0] or {}), **(state[1] or {})} if isinstance(state, tuple) else state or {}


def _is_inert(value: Any) -> bool:
    """Whether `value` holds only numbers and tensors, and so no secret or handle."""
    if isinstance(value, dict | list | tuple | set):
        return all(map(_is_inert, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str | bytes):
        return not value
    return value is None or isinstance(value, numbers.Number | torch.Tensor | np.ndarray)
