"""Finds the script's hooks, which must not see tiles, slices, trial runs or other ranks' tokens.

A script can add or change a hook at any step, so no trial clears one. Ask again at each call.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from truezero import torch_private

_DECLARED = "_truezero_tokenwise"
# transformers' own hooks only record outputs, which the transforms make whole.
_KNOWN_PACKAGES = ("truezero.", "transformers.")
# Hooks that compute a weight, as `weight_norm` does. The model cannot run without them.
_PARTS_OF_THE_MODEL = "torch.nn.utils."


def tokenwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declare that a module hook or a `loss_function` treats each token alone, so that it may get part of a batch.

    A hook may then run on tiles and slices, more than once for a token, and inside experts on other ranks' tokens.
    A loss must take `shift_labels`, and return a sum over the tokens divided by `num_items_in_batch`.
    """
    declared = function if inspect.isfunction(function) else functools.partial(function)
    setattr(declared, _DECLARED, declared)
    return declared


def is_declared_tokenwise(function: Callable[..., Any]) -> bool:
    """A wrapper that has copied the declaration with `functools.wraps` does not count."""
    return getattr(function, _DECLARED, None) is getattr(function, "__func__", function)


def has_own_hooks(module: nn.Module) -> bool:
    """Whether a hook of the script's runs around `module`."""
    return _has_script_hooks([*torch_private.global_module_hooks(), *torch_private.hooks_of(module)])


def has_inner_hooks(module: nn.Module) -> bool:
    """Whether a hook of the script's runs around a module inside this one."""
    tables = [table for inner in module.modules() if inner is not module for table in torch_private.hooks_of(inner)]
    return bool(tables) and _has_script_hooks([*torch_private.global_module_hooks(), *tables])


def has_gradient_hooks(param: nn.Parameter) -> bool:
    tables = torch_private.gradient_hooks_of(param)
    return any(not comes_from(hook, _KNOWN_PACKAGES) for table in tables for hook in table.values())


def _has_script_hooks(tables: Iterable[dict[int, Callable[..., Any]]]) -> bool:
    hooks = (hook for table in tables if table for hook in table.values())
    return any(not (comes_from(hook, _KNOWN_PACKAGES) or is_declared_tokenwise(hook)) for hook in hooks)


def comes_from(hook: Callable[..., Any], packages: tuple[str, ...]) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(packages)


def script_hooks_off(model: nn.Module, *, declared_too: bool = True) -> contextlib.AbstractContextManager[None]:
    """Inside, none of the script's module hooks runs, global ones included."""
    tables = [table for module in model.modules() for table in torch_private.hooks_of(module)]
    kept = (*_KNOWN_PACKAGES, _PARTS_OF_THE_MODEL)
    return hooks_off(
        [*torch_private.global_module_hooks(), *tables],
        keep=lambda hook: comes_from(hook, kept) or (not declared_too and is_declared_tokenwise(hook)),
    )


@contextlib.contextmanager
def hooks_off(tables: Iterable[dict[int, Any]], keep: Callable[[Any], bool] = lambda hook: False) -> Iterator[None]:
    """Take hooks out of their tables, and put them back in their order."""
    before = [(table, dict(table)) for table in tables if table]
    for table, entries in before:
        for key in [key for key, hook in entries.items() if not keep(hook)]:
            del table[key]
    try:
        yield
    finally:
        for table, entries in before:
            in_order = entries | table
            table.clear()
            table.update(in_order)
