"""Marks modules that are gathered as one unit and never split. Call these before `initialize`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from truezero.core.runtime import runtime
from truezero.errors import ArgumentError
from truezero.plan.units import is_of_class

__all__ = [
    *("apply_zero_leaf_module_config", "get_z3_leaf_modules", "set_z3_leaf_module"),
    *("set_z3_leaf_modules", "set_z3_leaf_modules_by_name", "set_z3_leaf_modules_by_suffix"),
    *("unset_z3_leaf_modules", "z3_leaf_module", "z3_leaf_parameter"),
]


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


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    """Returns the modules that were found, and the names that match none."""
    return _mark_matches(model, module_names, str.__eq__, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module, module_name_suffixes: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    return _mark_matches(model, module_name_suffixes, str.endswith, flag, raise_if_not_found)


def apply_zero_leaf_module_config(model: nn.Module, leaf_cfg: Any) -> list[nn.Module]:
    """Mark what the config's `leaf_module` block names."""
    found = set_z3_leaf_modules(model, leaf_cfg.classes, False)
    found += set_z3_leaf_modules_by_name(model, leaf_cfg.names, True, False)[0]
    found += set_z3_leaf_modules_by_suffix(model, leaf_cfg.name_suffixes, True, False)[0]
    return list(dict.fromkeys(found))


def z3_leaf_parameter(model: nn.Parameter) -> bool:
    """Whether a parameter belongs to a marked module. DeepSpeed gave the argument this name."""
    return any(param is model for module in runtime.leaf_modules for param in module.parameters())


def _mark_matches(
    model: nn.Module, patterns: Sequence[str], matches: Callable[[str, str], bool], flag: bool, required: bool
) -> tuple[list[nn.Module], list[str]]:
    named = dict(model.named_modules())
    found = {pattern: [module for name, module in named.items() if matches(name, pattern)] for pattern in patterns}
    if (missing := [pattern for pattern in patterns if not found[pattern]]) and required:
        raise ArgumentError(f"No module's name matches {missing}. Compare them with model.named_modules().")
    modules = list(dict.fromkeys(module for each in found.values() for module in each))
    for module in modules:
        set_z3_leaf_module(module, flag)
    return modules, missing


def _instances(model: nn.Module, classes: Sequence[type | str], required: bool) -> list[nn.Module]:
    found = [module for module in model.modules() if is_of_class(module, classes)]
    if required and not found:
        raise ArgumentError(f"The model has no module of the classes {list(classes)}. Check their names.")
    return found
