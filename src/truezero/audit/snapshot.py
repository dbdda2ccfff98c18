"""The state that a call can reach, so that the call can be run again from the same start and leave no trace.

It is found by walking from the modules and the arguments through containers, attributes, closures and the globals that
functions name. That covers buffers, key-value caches, counters, lists that hooks append to, and private generators.
"""

import collections
import contextvars
import copy
import functools
import pickle
import random
import sys
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truezero.audit.sketch import has_values

# How many objects and functions the walk passes through on its way from a module or an argument.
_REACH = 4
_LARGEST_CONTAINER = 4096
# A larger tensor that is neither an argument nor a module's own is taken to be data that the call only reads.
_LARGEST_FAR_TENSOR = 1 << 24
_LIBRARIES = sys.stdlib_module_names | {"torch", "truezero", "numpy"}
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})

Read = Callable[[], Any]
Write = Callable[[Any], object]


def _is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def _write_dict(target: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    if list(target) != [key for key, _ in items]:
        target.clear()
    for key, value in items:
        if key not in target or target[key] is not value:
            target[key] = value


def _refill(target: Any, items: list[Any]) -> None:
    target.clear()
    (target.update if isinstance(target, set) else target.extend)(items)


def _same(first: Any, second: Any) -> bool:
    if type(first) is tuple and type(second) is tuple:
        return len(first) == len(second) and all(map(_same, first, second))
    return first is second


def _comparable(generator_state: Any) -> bytes:
    return pickle.dumps(generator_state.tolist() if isinstance(generator_state, Tensor) else generator_state)


class Snapshot:
    def __init__(self, modules: Collection[nn.Module], arguments: Any) -> None:
        self._modules = modules
        self._seen: dict[int, object] = {}
        # Each container as a way to read its items, a way to write them, and what they were.
        self._containers: list[tuple[Read, Write, list[Any]]] = []
        self._generators: list[tuple[Read, Write, Any]] = []
        self.tensors: list[Tensor] = []
        self._queue = collections.deque((root, 0) for root in (arguments, *modules))
        while self._queue:
            self._visit(*self._queue.popleft())
        self._generators += _default_generators()

    def retaken(self) -> "Snapshot":
        """A new snapshot of the same containers and generators, with their current contents."""
        later = copy.copy(self)
        later._containers = [(read, write, read()) for read, write, _ in self._containers]
        later._generators = [(read, write, read()) for read, write, _ in self._generators]
        return later

    def has_changed(self) -> bool:
        """Whether any container has other items now."""
        return not all(_same(tuple(read()), tuple(items)) for read, _, items in self._containers)

    def has_drawn(self) -> bool:
        return any(_comparable(read()) != _comparable(state) for read, _, state in self._generators)

    def restore(self, stand_ins: dict[int, Tensor]) -> None:
        """Put everything back, with the `stand_ins` in the places of the tensors that have those ids."""
        for read, write, items in self._containers:
            wanted, found = [substituted(item, stand_ins) for item in items] if stand_ins else items, read()
            if len(found) != len(wanted) or not all(map(_same, found, wanted)):
                write(wanted)
        for _, write, state in self._generators:
            write(state)

    def _visit(self, value: Any, distance: int) -> None:
        if isinstance(value, Tensor):
            is_near = distance <= 1 or value.numel() <= _LARGEST_FAR_TENSOR
            if isinstance(value, nn.Parameter) or (has_values(value) and is_near):
                self.tensors.append(value)
        elif isinstance(value, tuple):
            self._follow(value, distance)
        elif type(value) in (dict, collections.OrderedDict, collections.defaultdict):
            self._keep(lambda: list(value.items()), functools.partial(_write_dict, value))
            self._follow(value.values() if len(value) <= _LARGEST_CONTAINER else (), distance)
        elif isinstance(value, list | set | collections.deque):
            self._keep(functools.partial(list, value), functools.partial(_refill, value))
            self._follow(value if len(value) <= _LARGEST_CONTAINER else (), distance)
        elif access := _generator_access(value):
            self._generators.append((*access, access[0]()))
        elif isinstance(value, nn.Module):
            if value in self._modules:
                self._follow([vars(value), type(value), type(value).forward], 1)
        elif isinstance(value, types.MethodType):
            self._follow([value.__self__, value.__func__], distance)
        elif isinstance(value, functools.partial):
            self._follow([value.func, value.args, value.keywords], distance)
        elif isinstance(value, contextvars.ContextVar):
            self._follow([value.get(None)], distance)
        elif distance < _REACH:
            self._visit_object(value, distance + 1)

    def _visit_object(self, value: Any, distance: int) -> None:
        if isinstance(value, types.FunctionType):
            self._follow([vars(value).get("__wrapped__")], distance - 1)
            if not _is_library(value.__globals__.get("__name__")):
                for cell in value.__closure__ or ():
                    self._keep_variable(cell, "cell_contents", distance)
                scope = value.__globals__
                for name in scope.keys() & set(value.__code__.co_names):
                    self._keep(lambda name=name: [scope[name]], lambda items, name=name: scope.update({name: items[0]}))  # type: ignore[misc]
                    self._follow([scope[name]], distance)
        elif isinstance(value, type):
            for name, item in () if _is_library(value.__module__) else list(vars(value).items()):
                if isinstance(item, types.FunctionType | staticmethod):
                    self._follow([getattr(value, name)], distance)
                elif isinstance(item, int | float | list | dict) and not name.startswith("__"):
                    self._keep_variable(value, name, distance)
        elif isinstance(value, types.SimpleNamespace) or not _is_library(type(value).__module__):
            self._follow([getattr(value, "__dict__", None)], distance)

    def _keep_variable(self, holder: object, name: str, distance: int) -> None:
        try:
            value = getattr(holder, name)
        except ValueError:  # An empty cell.
            return
        self._keep(lambda: [getattr(holder, name)], lambda items: setattr(holder, name, items[0]))
        self._follow([value], distance)

    def _keep(self, read: Read, write: Write) -> None:
        self._containers.append((read, write, read()))

    def _follow(self, values: Iterable[Any], distance: int) -> None:
        for value in values:
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._queue.append((value, distance))


def substituted(value: Any, stand_ins: dict[int, Tensor]) -> Any:
    """Replace the tensors in `value` by their stand-ins. Tuples are immutable, so they are rebuilt."""
    if not isinstance(value, tuple):
        return stand_ins.get(id(value), value)
    items = [substituted(item, stand_ins) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _generator_access(value: Any) -> tuple[Read, Write] | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state")
    return None


def torch_generators() -> list[tuple[Read, Write]]:
    found: list[tuple[Read, Write]] = [(torch.get_rng_state, torch.set_rng_state)]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        backend = torch.get_device_module(accelerator)
        found.append((backend.get_rng_state, backend.set_rng_state))
    return found


def _default_generators() -> list[tuple[Read, Write, Any]]:
    others = [(random.getstate, random.setstate), (np.random.get_state, np.random.set_state)]
    return [(read, write, read()) for read, write in (*torch_generators(), *others)]  # type: ignore[operator, misc]
