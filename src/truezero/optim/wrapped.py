"""Finds the optimizers that an optimizer wraps, as Lookahead and chains of optimizers do."""

import contextlib
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def family(optimizer: Optimizer) -> dict[str, Optimizer]:
    """The optimizer under "", and each that it refers to under its attribute path and a dot, such as "inner."."""
    found: dict[str, Optimizer] = {}

    def visit(value: Optimizer, path: str) -> None:
        if any(value is known for known in found.values()):
            return
        found[path] = value
        for name, attribute in vars(value).items():
            if isinstance(attribute, Optimizer):
                visit(attribute, f"{path}{name}.")
            elif name not in ("state", "param_groups") and isinstance(attribute, Mapping | list | tuple):
                entries = attribute.items() if isinstance(attribute, Mapping) else enumerate(attribute)
                for at, (key, item) in enumerate(entries):
                    if isinstance(item, Optimizer):  # A key may be a parameter, which has no lasting name.
                        visit(item, f"{path}{name}.{key if isinstance(key, str) else at}.")

    visit(optimizer, "")
    return found


def all_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The parameter groups of the whole family, each once. The optimizer's own come first."""
    return list({id(group): group for each in family(optimizer).values() for group in each.param_groups}.values())


@contextlib.contextmanager
def seeing_only(optimizer: Optimizer, params: Container[Tensor]) -> Iterator[None]:
    """Inside, the groups of `optimizer`, and of those that it wraps, hold only `params`."""
    groups = [(group, group["params"]) for group in all_groups(optimizer)]
    # bitsandbytes' manager finds a parameter's settings by its position. It passes over one without a gradient.
    keeps_positions = any(hasattr(vars(each).get("mng"), "index2config") for each in family(optimizer).values())
    for group, listed in groups:
        if keeps_positions:
            group["params"] = [param if param in params else torch.empty(0) for param in listed]
        else:
            group["params"] = [param for param in listed if param in params]
    try:
        yield
    finally:
        for group, listed in groups:
            group["params"] = listed
