"""Divides a model into units: the modules whose weights are gathered together, like those given to `fully_shard`."""

from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from truezero.config import Settings

# Limits in elements. A block, or the rest of the model, is split above its limit, but never below `_SMALLEST_SPLIT`.
_LARGEST_BLOCK, _LARGEST_REST, _SMALLEST_SPLIT = 10**9, 2 * 10**8, 1 << 16


@dataclass(eq=False)
class UnitPlan:
    # As in `named_modules()`, so the root's is empty.
    path: str
    parent: "UnitPlan | None"
    # By name: the parameters that must be unsharded while the unit runs, and those of them that its flats hold.
    # They differ by tied weights, which the nearest unit above all their users holds.
    uses: list[str] = field(default_factory=list)
    owns: list[str] = field(default_factory=list)
    has_children: bool = False

    @property
    def name(self) -> str:
        return self.path or "model"

    def lineage(self) -> list["UnitPlan"]:
        """The units from the root down to this one."""
        return [*(self.parent.lineage() if self.parent else []), self]


def plan_units(
    model: nn.Module, settings: Settings, leaves: Container[nn.Module] = (), experts: Collection[nn.Parameter] = ()
) -> list[UnitPlan]:
    """The root first, then the rest in the order of the model's modules.

    `leaves` are never split. `experts` are weights that belong to a unit, but that it does not gather.
    """
    ignored = set(experts)
    chosen = _Chooser(model, settings, leaves, ignored).choose()
    names = {param: name for name, param in model.named_parameters()}
    units = {model: UnitPlan("", None)}

    def walk(module: nn.Module, path: str, unit: UnitPlan) -> None:
        unit.uses += [names[param] for param in module.parameters(recurse=False)]
        for name, child in module.named_children():
            if child not in chosen:
                walk(child, f"{path}{name}.", unit)
            elif child not in units:
                units[child], unit.has_children = UnitPlan(path + name, unit), True
                walk(child, f"{path}{name}.", units[child])

    walk(model, "", units[model])
    _assign_owners(list(units.values()))
    not_gathered = {names[param] for param in ignored}
    for unit in units.values():
        unit.uses = [name for name in unit.uses if name not in not_gathered]
    return list(units.values())


def _assign_owners(units: list[UnitPlan]) -> None:
    owners: dict[str, UnitPlan] = {}
    for unit in units:
        for name in unit.uses:
            pairs = zip(owners.get(name, unit).lineage(), unit.lineage(), strict=False)
            owners[name] = [mine for mine, theirs in pairs if mine is theirs][-1]
    for name, owner in owners.items():
        owner.uses.append(name)
    for unit in units:
        unit.uses = list(dict.fromkeys(unit.uses))
        unit.owns = [name for name in unit.uses if owners[name] is unit]


def is_of_class(module: nn.Module, classes: Sequence[type | str]) -> bool:
    """Classes may be given by name, with or without their module."""
    spellings = ((cls, cls.__name__, f"{cls.__module__}.{cls.__qualname__}") for cls in type(module).__mro__)
    return any(spelling in classes for three in spellings for spelling in three)


class _Chooser:
    """Picks the modules below the root that become units."""

    def __init__(
        self, model: nn.Module, settings: Settings, leaves: Container[nn.Module], ignored: Container[nn.Parameter]
    ) -> None:
        self._model = model
        params = (param for _, param in model.named_parameters(remove_duplicate=False))
        self._uses = Counter(param for param in params if param not in ignored)
        self._total = sum(param.numel() for param in self._uses)
        self._chosen: set[nn.Module] = set()
        rule = settings.zero.leaf_module
        self._leaves = {
            module
            for name, module in model.named_modules()
            if module in leaves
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
        """If `module` holds more than `limit` elements itself, make units of its larger children."""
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
        """The number of elements that splitting the module could move: neither tied nor in a unit below."""
        direct = sum(param.numel() for param in module.parameters(recurse=False) if self._uses[param] == 1)
        return direct + sum(self._own_size(child) for child in module.children() if child not in self._chosen)


def _is_called(module: nn.Module) -> bool:
    """Whether the module's hooks are sure to run. They are not for containers, or in TorchScript."""
    return not isinstance(module, torch.jit.ScriptModule) and type(module).forward is not nn.Module.forward
