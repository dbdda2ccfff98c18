"""The state that a call can reach, so that the call can be run again from the same start and leave no trace.

It is found by walking from the modules through containers, attributes, closures and the globals that functions name.
That covers parameter and hook tables, peft's scales, key-value caches, counters and private generators. A tensor is
kept by reference: its values are not copied.
"""

import argparse
import collections
import contextlib
import contextvars
import copy
import functools
import random
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from truezero import generators, torch_private
from truezero.sharding.chain import Link

# How many objects and functions the walk passes through on its way from a module or an argument.
_REACH = 4
_LARGEST_CONTAINER = 4096
# bitsandbytes' first call moves the scales from a weight into the layer's state, so restoring that would lose them.
_NEVER_ENTERED = sys.stdlib_module_names | {"torch", "truezero", "numpy", "bitsandbytes"}
ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})

# The names and positions that lead from a root to a value.
Path = tuple[str | int, ...]


class Table(NamedTuple):
    """Anything with entries that can change, seen as a dict: a container, a global, a closure's cell."""

    path: Path
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], object]


class Snapshot:
    """The contents of all tables, and the states of all generators, that `modules` and `roots` lead to."""

    def __init__(
        self, modules: Collection[nn.Module], roots: Any, device: torch.device | None, *, exhaustive: bool = False
    ) -> None:
        """torch's default generators are kept for `device`, if one is given.

        Unless it is `exhaustive`, the walk enters only the script's own code and objects, and of an installed package's
        objects, such as a config, only the attributes that this code names. That is fast enough for every call.
        """
        self._modules, self._is_exhaustive = modules, exhaustive
        self._seen: dict[int, object] = {}
        self.tables: list[tuple[Table, dict[Any, Any]]] = []
        # Each value that is no atom, with the number of objects and functions before it.
        self.reached: list[tuple[Any, Path, int]] = []
        # What the code that was entered has as names and strings.
        self.names: set[str] = set()
        self._generators: list[tuple[Callable[[], Any], Callable[[Any], object], Any]] = []
        self._unentered: list[tuple[Any, Path, int]] = []
        self._walk([roots, *modules])
        if device is not None:
            capture = generators.capture if exhaustive else generators.capture_torch
            self._keep_generator(lambda: capture(device), lambda states: generators.restore(states, device))

    def retaken(self) -> Self:
        """A new snapshot of the same tables and generators, with their present contents."""
        later = copy.copy(self)
        later.tables = [(table, table.read()) for table, _ in self.tables]
        later._generators = [(read, write, read()) for read, write, _ in self._generators]
        return later

    def has_changed(self) -> bool:
        """Whether any table has other entries now."""
        return not all(_same(table.read(), entries) for table, entries in self.tables)

    def has_drawn(self) -> bool:
        return not all(generators.are_equal(read(), state) for read, _, state in self._generators)

    def restore(self, stand_ins: Mapping[int, Tensor] | None = None) -> None:
        """Put everything back, with the `stand_ins` in the places of the tensors that have those ids."""
        for table, entries in self.tables:
            wanted = dict(substituted(entry, stand_ins) for entry in entries.items()) if stand_ins else entries
            if not _same(table.read(), wanted):
                table.write(wanted)
        for _, write, state in self._generators:
            write(state)

    @contextlib.contextmanager
    def replayed(self, stand_ins: Mapping[Any, Tensor] | None = None) -> Iterator[None]:
        """Inside, all is as it was, with `stand_ins` in the places of some tensors. Nothing done inside remains."""
        present = self.retaken()
        try:
            self.restore({id(tensor): stand_in for tensor, stand_in in (stand_ins or {}).items()})
            yield
        finally:
            present.restore()

    def _walk(self, roots: list[Any]) -> None:
        self._follow(enumerate(roots), (), 0)
        visited = 0
        while visited < len(self.reached):
            self._visit(*self.reached[visited])
            visited += 1
            while visited == len(self.reached) and self._unentered:  # By now `names` is known.
                value, path, distance = self._unentered.pop(0)
                self._keep_entries(vars(value), self.names, path, distance)

    def _follow(self, entries: Iterable[tuple[Any, Any]], path: Path, distance: int) -> None:
        for position, (key, value) in enumerate(entries):
            if type(value) not in ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self.reached.append((value, (*path, key if type(key) is str else position), distance))

    def _visit(self, value: Any, path: Path, distance: int) -> None:
        if type(value) in (dict, collections.OrderedDict, collections.defaultdict):
            self._keep(Table(path, value.copy, functools.partial(_write_dict, value)), distance)
        elif isinstance(value, list | set | collections.deque):
            self._keep(Table(path, lambda: dict(enumerate(value)), functools.partial(_refill, value)), distance)
        elif isinstance(value, tuple):
            self._follow(enumerate(value), path, distance)
        elif isinstance(value, nn.Module):
            if value in self._modules:
                self._keep(Table(path, vars(value).copy, functools.partial(_write_attributes, value)), 1)
                classes = [type(value), *(each for each in type(value).__mro__ if not _is_installed(each.__module__))]
                self._follow(enumerate([type(value).forward, *classes]), path, 1)
        elif isinstance(value, types.MethodType):
            self._follow(enumerate([value.__self__, value.__func__]), path, distance)
        elif isinstance(value, functools.partial):
            self._follow(enumerate([value.func, value.args, value.keywords]), path, distance)
        elif isinstance(value, Link):
            self._follow([("inner", value.inner)], path, distance)
        elif isinstance(value, contextvars.ContextVar):
            self._follow([("value", value.get(None))], path, distance)
        elif access := _generator_access(value):
            self._keep_generator(*access)
        elif distance < _REACH and not isinstance(value, Tensor):
            self._visit_object(value, path, distance + 1)

    def _visit_object(self, value: Any, path: Path, distance: int) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value, path, distance)
        elif isinstance(value, type):
            for name, item in () if _is_never_entered(value.__module__) else list(vars(value).items()):
                if isinstance(item, types.FunctionType | staticmethod):
                    self._follow([(name, getattr(value, name))], path, distance)
                elif isinstance(item, int | float | list | dict) and not name.startswith("__"):
                    self._keep_attribute(value, name, (*path, name), distance)
        elif isinstance(value, types.SimpleNamespace | argparse.Namespace) or self._enters(type(value).__module__):
            self._follow([("__dict__", getattr(value, "__dict__", None))], path, distance)
        elif not _is_never_entered(type(value).__module__) and hasattr(value, "__dict__"):
            self._unentered.append((value, path, distance))

    def _visit_function(self, function: types.FunctionType, path: Path, distance: int) -> None:
        self._follow([("__wrapped__", vars(function).get("__wrapped__"))], path, distance - 1)
        if self._enters(function.__globals__.get("__name__")):
            self.names |= (names := _names_in(function.__code__))
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self._keep_attribute(cell, "cell_contents", (*path, name), distance)
            self._keep_entries(function.__globals__, names, path, distance)

    def _enters(self, module_name: str | None) -> bool:
        return not (_is_never_entered if self._is_exhaustive else _is_installed)(module_name)

    def _keep_entries(self, scope: dict[str, Any], names: set[str], path: Path, distance: int) -> None:
        if known := sorted(names & scope.keys()):

            def write(entries: dict[str, Any]) -> None:
                scope.update({name: entries[name] for name in known if name in entries})

            self._keep(Table(path, lambda: {name: scope[name] for name in known if name in scope}, write), distance)

    def _keep_attribute(self, owner: object, name: str, path: Path, distance: int) -> None:
        try:
            getattr(owner, name)
        except ValueError:  # An empty cell.
            return

        def write(entries: dict[str, Any]) -> None:
            if name in entries:
                setattr(owner, name, entries[name])

        self._keep(Table(path, lambda: {name: getattr(owner, name)}, write), distance)

    def _keep(self, table: Table, distance: int) -> None:
        self.tables.append((table, entries := table.read()))
        if 0 < len(entries) <= _LARGEST_CONTAINER and (self._is_exhaustive or not _holds_hooks(table)):
            self._follow(entries.items(), table.path, distance)

    def _keep_generator(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self._generators.append((read, write, read()))


def substituted(value: Any, stand_ins: Mapping[int, Tensor]) -> Any:
    """Replace the tensors in `value` by their stand-ins. Tuples are immutable, so they are rebuilt."""
    if not isinstance(value, tuple):
        return stand_ins.get(id(value), value)
    items = [substituted(item, stand_ins) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _is_never_entered(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _NEVER_ENTERED


@functools.cache
def _is_installed(module_name: str | None) -> bool:
    """Whether a Python module is a package's and not the script's. Restoring a package's caches would undo its work."""
    file = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    is_known = _is_never_entered(module_name) or (module_name or "").partition(".")[0] in ("transformers", "peft")
    return is_known or "site-packages" in file or "dist-packages" in file


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}.union(*inner)


def _same(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return len(first) == len(second) and all(
        value is other and (key is other_key or (type(key) is int and key == other_key))
        for (key, value), (other_key, other) in zip(first.items(), second.items(), strict=True)
    )


def _write_dict(target: dict[Any, Any], entries: dict[Any, Any]) -> None:
    if list(target) != list(entries):
        target.clear()
    for key, value in entries.items():
        if key not in target or target[key] is not value:
            target[key] = value


def _write_attributes(module: nn.Module, entries: dict[str, Any]) -> None:
    through = torch_private.calls_through(module)  # The audit's route must not come back after its step.
    _write_dict(vars(module), entries)
    torch_private.route_calls(module, through)


def _holds_hooks(table: Table) -> bool:
    """What a hook collects must stay, so its own state is not kept."""
    return str(table.path[-1]).endswith("_hooks")


def _refill(target: Any, entries: dict[int, Any]) -> None:
    target.clear()
    (target.update if isinstance(target, set) else target.extend)(entries.values())


def _generator_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state")
    return None
