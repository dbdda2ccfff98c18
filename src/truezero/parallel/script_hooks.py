"""Tells the script's hooks from truezero's, since they must not see tiles, trial runs or other ranks' tokens."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from truezero import torch_private


def has_inner_hooks(module: nn.Module) -> bool:
    """Whether the script has hooked a module inside this one."""
    tables = (table for inner in module.modules() if inner is not module for table in torch_private.hooks_of(inner))
    return any(not _is_ours(hook) for table in tables for hook in table.values())


def has_gradient_hooks(param: nn.Parameter) -> bool:
    return not all(map(_is_ours, torch_private.gradient_hooks_of(param)))


def _is_ours(hook: Callable[..., Any]) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("truezero.")


@contextlib.contextmanager
def script_hooks_off(model: nn.Module) -> Iterator[None]:
    tables = [table for module in model.modules() for table in torch_private.hooks_of(module) if table]
    before = [dict(table) for table in tables]
    for table in tables:
        for key in [key for key, hook in table.items() if not _is_ours(hook)]:
            del table[key]
    try:
        yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            in_order = entries | table
            table.clear()
            table.update(in_order)
