"""Ties units to modules. The hooks are plain functions that look the module up, so on a copy of it they do nothing."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from truezero.core.extension import Extension, nested
from truezero.core.runtime import runtime
from truezero.core.unit_calls import Unit
from truezero.distributed.coordinator import Phase
from truezero.sharding.chain import Link, Order
from truezero.torch_private import calls_under_way, hooks_of, never_compiled


def attach(module: nn.Module, unit: Unit) -> None:
    detach(module)
    # Through the class, since TorchScript modules hide these methods, though a call from Python runs their hooks.
    before = nn.Module.register_forward_pre_hook(module, _enter, prepend=True)
    runtime.units[module] = unit, [before, nn.Module.register_forward_hook(module, _leave, always_call=True)]


def detach(module: nn.Module) -> None:
    for handle in runtime.units.pop(module, (None, []))[1]:
        handle.remove()


def unit_of(module: nn.Module) -> Unit | None:
    return runtime.units.get(module, (None,))[0]


@never_compiled
def _enter(module: nn.Module, args: Any) -> None:
    if unit := unit_of(module):
        # Ctrl-C skips forward hooks. A unit with more runs open than its module has calls on the stack has a stale one.
        if unit.flats_below and (runs := runtime.calls.runs_of(unit)) and runs >= calls_under_way(module):
            runtime.calls.leave(unit, KeyboardInterrupt())
        runtime.calls.enter(unit)


@never_compiled
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    if unit := unit_of(module):
        runtime.calls.leave(unit, sys.exc_info()[1] if output is None else None)


def follow(module: nn.Module, extension: Extension, *, compute: bool = False) -> None:
    """Run the extension's `before_module` and `after_module` around each call of `module`, until its engine closes.

    With `compute`, also run `before_compute` and `after_compute`, inside a unit's own hooks.
    """
    if module not in runtime.followers:
        runtime.followers[module] = (
            {},
            [
                nn.Module.register_forward_pre_hook(module, _before_module, prepend=True, with_kwargs=True),
                nn.Module.register_forward_hook(module, _after_module, always_call=True),
            ],
        )
    extensions, handles = runtime.followers[module]
    if compute and len(handles) == 2:
        handles.append(nn.Module.register_forward_pre_hook(module, _before_compute))
        handles.append(nn.Module.register_forward_hook(module, _after_compute, prepend=True))
    extensions[extension] = compute or extensions.get(extension, False)


def unfollow(extension: Extension) -> None:
    for module, (extensions, handles) in list(runtime.followers.items()):
        extensions.pop(extension, None)
        if not extensions:
            del runtime.followers[module]
            for handle in handles:
                handle.remove()


def _followers(module: nn.Module, *, compute: bool = False) -> list[Extension]:
    extensions, _ = runtime.followers.get(module, ({}, None))
    return [each for each, wants_compute in extensions.items() if wants_compute or not compute]


@never_compiled
def _before_module(module: nn.Module, args: Any, kwargs: Any) -> None:
    for extension in runtime.each_extension(_followers(module)):
        extension.before_module(module, args, kwargs)


@never_compiled
def _before_compute(module: nn.Module, args: Any) -> None:
    for extension in runtime.each_extension(_followers(module, compute=True)):
        extension.before_compute(module)


@never_compiled
def _after_compute(module: nn.Module, args: Any, output: Any) -> None:
    for extension in runtime.each_extension(reversed(_followers(module, compute=True))):
        extension.after_compute(module)


@never_compiled
def _after_module(module: nn.Module, args: Any, output: Any) -> None:
    for extension in runtime.each_extension(reversed(_followers(module))):
        extension.after_module(module)


def lift(module: nn.Module) -> Callable[[], None]:
    """Take the hooks above off a module that is not running. Returns a function that puts them back in their places."""
    tables = [(table, dict(table)) for table in hooks_of(module) if table]
    ours = {key for _, old in tables for key, hook in old.items() if getattr(hook, "__module__", None) == __name__}
    for table, old in tables:
        for key in ours & old.keys():
            del table[key]

    def put_back() -> None:
        for table, old in tables:
            hooks = {key: hook for key, hook in old.items() if key in ours or key in table} | table
            table.clear()
            table.update(hooks)

    return put_back


@contextlib.contextmanager
def running(module: nn.Module | None) -> Iterator[None]:
    """Enter the module's unit for code that bypasses its hooks, such as a direct call of its compiled `forward`."""
    unit = None if module is None else unit_of(module)
    if unit is None or runtime.calls.is_running(unit):
        yield
        return
    try:
        runtime.calls.enter(unit)
        yield
    except BaseException as error:
        runtime.calls.leave(unit, error)
        raise
    runtime.calls.leave(unit)


@contextlib.contextmanager
def unwinding(module: nn.Module) -> Iterator[None]:
    """Leave the module's unit on an interrupt such as Ctrl-C, when torch skips the module's closing hooks."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and (unit := unit_of(module)):
            runtime.calls.leave(unit, error)
        raise


class _Cycle:
    """Refers to itself, so that only the garbage collector frees it."""

    def __init__(self, params: list[nn.Parameter]) -> None:
        self.params, self.itself = params, self


def outlive(model: nn.Module) -> None:
    """Keep a deleted model's shards until the garbage collector next runs.

    A rank whose `main()` has returned must still serve one that is saving the model in its own.
    """
    runtime.outliving[model] = cycle = _Cycle(list(model.parameters()))
    runtime.shard_keepers.add(cycle)


def collect_outliving() -> None:
    if len(runtime.shard_keepers) > len(runtime.outliving):
        gc.collect()


def scope_generation(model: nn.Module) -> None:
    """A rank that has finished generating goes on helping with all-gathers until the others have finished too."""
    for module in model.modules():
        if callable(getattr(type(module), "generate", None)) and "generate" not in vars(module):
            _ScopedGenerate().install(None, module, "generate")


class _ScopedGenerate(Link):
    order = Order.OBSERVER

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        extensions = () if runtime.executor.in_scope else runtime.each_extension()
        with (
            nested(extension.around_generation(self.module) for extension in extensions),
            runtime.calls.scope(Phase.AFTER_FORWARD, "generating"),
        ):
            return self.inner(*args, **kwargs)
