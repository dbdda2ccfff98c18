"""Divides a model into units, whose weights are gathered together, and its parameters into flats. Allocates nothing."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from truezero import torch_private
from truezero.config import Settings

# Modules that a script has declared indivisible.
leaf_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()

# In elements. A block is split when it is most of the model or huge, and what is outside the blocks sooner.
_LARGEST_BLOCK, _LARGEST_REST, _SMALLEST_SPLIT = 10**9, 2 * 10**8, 1 << 16
# Resident weights of neighbouring units share a flat up to this size, which merges their messages.
_RESIDENT_FLAT = 1 << 20
CAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(eq=False)
class UnitPlan:
    name: str
    module: nn.Module
    parent: UnitPlan | None
    # What the unit's own code uses, and the tied weights of units below it.
    params: dict[nn.Parameter, None] = field(default_factory=dict)
    has_children: bool = False

    def lineage(self) -> list[UnitPlan]:
        return [*(self.parent.lineage() if self.parent else []), self]


@dataclass(eq=False)
class FlatPlan:
    name: str
    dtype: torch.dtype
    trainable: bool
    # Whole on every rank all the time.
    resident: bool
    params: list[tuple[str, nn.Parameter]] = field(default_factory=list)

    @property
    def numel(self) -> int:
        return sum(param.numel() for _, param in self.params)


def is_quantized(param: nn.Parameter) -> bool:
    """Quantised weights carry state that we cannot see, so they are left whole and as they are."""
    own_dispatch = type(param).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return own_dispatch or hasattr(param, "quant_state") or hasattr(param, "SCB") or param.layout != torch.strided


def is_of_class(module: nn.Module, classes: Sequence[type | str]) -> bool:
    """Classes may be given by name, with or without their module."""
    spellings = ((cls, cls.__name__, f"{cls.__module__}.{cls.__qualname__}") for cls in type(module).__mro__)
    return any(spelling in classes for three in spellings for spelling in three)


def plan_units(model: nn.Module, settings: Settings) -> list[UnitPlan]:
    """The root first, then the rest in the order of the model's modules."""
    chosen = _Chooser(model, settings).choose()
    units = {model: UnitPlan("model", model, None)}

    def walk(module: nn.Module, path: str, unit: UnitPlan) -> None:
        unit.params.update(dict.fromkeys(module.parameters(recurse=False)))
        for name, child in module.named_children():
            if child not in chosen:
                walk(child, f"{path}{name}.", unit)
            elif child not in units:
                units[child], unit.has_children = UnitPlan(path + name, child, unit), True
                walk(child, f"{path}{name}.", units[child])

    walk(model, "", units[model])
    return list(units.values())


def plan_flats(model: nn.Module, units: list[UnitPlan], settings: Settings) -> list[FlatPlan]:
    """A tied weight goes to the nearest unit above all of its users, and is added to that unit's parameters."""
    names = {param: name for name, param in model.named_parameters()}
    owners: dict[nn.Parameter, UnitPlan] = {}
    for unit in units:
        for param in unit.params:
            pairs = zip(owners.get(param, unit).lineage(), unit.lineage(), strict=False)
            owners[param] = [mine for mine, theirs in pairs if mine is theirs][-1]
    for param, owner in owners.items():
        owner.params[param] = None

    # torch's batch norm wants its weights in the dtype of its statistics, and buffers keep theirs.
    norms = filter(torch_private.keeps_running_statistics, model.modules())
    uncast = {param for norm in norms for param in norm.parameters(recurse=False)}
    zero, flats, persistent = settings.zero, [], 0
    filling: dict[tuple[torch.dtype, bool, bool], FlatPlan] = {}
    for unit in units:
        for param in (param for param in unit.params if owners[param] is unit and not is_quantized(param)):
            cast = settings.dtype != torch.float32 and param.dtype in CAST_DTYPES and param not in uncast
            small = param.numel() < zero.param_persistence_threshold
            resident = zero.stage < 3 or (small and persistent + param.numel() <= zero.model_persistence_threshold)
            persistent += param.numel() * resident
            kind = (settings.dtype if cast else param.dtype, param.requires_grad, resident)
            if kind not in filling:
                flats.append(filling.setdefault(kind, FlatPlan(unit.name, *kind)))
            filling[kind].params.append((names[param], param))
        filling = {kind: flat for kind, flat in filling.items() if flat.resident and flat.numel < _RESIDENT_FLAT}
    return flats


class _Chooser:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model = model
        self._uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
        self._total = sum(param.numel() for param in self._uses)
        self._chosen: set[nn.Module] = set()
        rule = settings.zero.leaf_module
        self._leaves = {
            module
            for name, module in model.named_modules()
            if module in leaf_modules
            or name in rule.names
            or any(name.endswith(suffix) for suffix in rule.name_suffixes)
            or is_of_class(module, rule.classes)
        }

    def choose(self) -> set[nn.Module]:
        blocks = list(self._blocks(self._model))
        self._chosen.update(blocks)
        self._split(self._model, min(self._total // 4, _LARGEST_REST))
        for block in blocks:
            self._split(block, min(self._total // 2, _LARGEST_BLOCK))
        return self._chosen

    def _blocks(self, module: nn.Module) -> Iterator[nn.Module]:
        """The items of the outermost lists, and leaves outside them."""
        for child in () if module in self._leaves else module.children():
            if next(child.parameters(), None) is not None:
                is_item = isinstance(module, nn.ModuleList | nn.Sequential)
                if _is_called(child) and (is_item or child in self._leaves):
                    yield child
                else:
                    yield from self._blocks(child)

    def _split(self, module: nn.Module, limit: int) -> None:
        size = self._own_size(module)
        if size > max(limit, _SMALLEST_SPLIT) and module not in self._leaves:
            for part in list(self._parts(module)):
                if self._own_size(part) > min(size // 1000, _SMALLEST_SPLIT):
                    self._chosen.add(part)
                    self._split(part, limit)

    def _parts(self, module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if child not in self._chosen:
                if _is_called(child) and self._chosen.isdisjoint(child.modules()):
                    yield child
                else:
                    yield from self._parts(child)

    def _own_size(self, module: nn.Module) -> int:
        """Elements that are in no unit below, nor tied, so that splitting could move them."""
        direct = sum(param.numel() for param in module.parameters(recurse=False) if self._uses[param] == 1)
        return direct + sum(self._own_size(child) for child in module.children() if child not in self._chosen)


def _is_called(module: nn.Module) -> bool:
    """False where hooks may never run: for containers, and in TorchScript."""
    return not isinstance(module, torch.jit.ScriptModule) and type(module).forward is not nn.Module.forward
