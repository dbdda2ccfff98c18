"""Marks modules that are gathered as one unit and never split. Call these before `initialize`."""

from collections.abc import Sequence

from torch import nn

from truezero.errors import UsageError
from truezero.execution.runtime import runtime
from truezero.plan.units import is_of_class


def z3_leaf_module(model: nn.Module) -> bool:
    return model in runtime.leaf_modules


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if module in runtime.leaf_modules]


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    (runtime.leaf_modules.add if flag else runtime.leaf_modules.discard)(model)


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Mark every module of the given classes, or class names, and return them."""
    found = _instances(model, leaf_module_classes, raise_if_not_found)
    runtime.leaf_modules.update(found)
    return found


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    found = _instances(model, leaf_module_classes, raise_if_not_found)
    runtime.leaf_modules.difference_update(found)
    return found


def _instances(model: nn.Module, classes: Sequence[type | str], required: bool) -> list[nn.Module]:
    found = [module for module in model.modules() if is_of_class(module, classes)]
    if required and not found:
        raise UsageError(f"The model has no module of the classes {list(classes)}. Check their names.")
    return found
