"""What a pickle would keep of an object. A class drops secrets and handles in `__getstate__` or `__reduce__`.

Loading runs no code of a class, so the object makes its round trip when it is saved, and the result is stored.
"""

import copy
import numbers
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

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
