"""One experts module with its adapters: which parameters it has, and which of them a call uses."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.execution.runtime import info_of
from truezero.params.flat_param import ParamInfo
from truezero.plan.experts import Experts
from truezero.sharding.chain import own_method


class Adapter(NamedTuple):
    """A LoRA adapter that is on."""

    # Of its wrapper in `Experts.wrappers`.
    position: int
    name: str
    scaling: float


class Mode(NamedTuple):
    """All that the experts' result depends on, beside weights and tokens. An owner computes in its caller's mode."""

    # `training` and all other numbers and flags of the modules in `Layer.modules`: position, name and value.
    attributes: tuple[tuple[int, str, Any], ...]
    autocast: torch.dtype | None
    adapters: tuple[Adapter, ...]

    @property
    def training(self) -> bool:
        return (0, "training", True) in self.attributes


class Layer:
    def __init__(self, number: int, experts: Experts) -> None:
        # Its place among the model's layers of experts.
        self.number = number
        self.path, self.module, self.wrappers = experts
        self.count: int = self.module.num_experts
        self.outermost: nn.Module = (*self.wrappers, self.module)[0]
        self.own_forward: Callable[..., Tensor] = own_method(self.module)
        self.params, self._own_params = list(self.outermost.parameters()), list(self.module.parameters())
        self._infos = {param: info for param in self.params if (info := info_of(param))}
        # The weights that have a row for each expert.
        self.spread = {param: self._infos[param] for param in experts.stacked.values()}
        self.flats = list(dict.fromkeys(info.flat for info in self.spread.values()))
        self._targets = [wrapper.get_param() for wrapper in self.wrappers]
        self._entries = [(table, dict(table)) for table in map(torch_private.parameter_table, self.outermost.modules())]
        self.modules = list(self.module.modules())
        # The last `Mode.attributes` in training with which a trial has drawn no random numbers.
        self.repeatable_with: object = None

    @property
    def is_managed(self) -> bool:
        """False once its experts have left their flats, for instance for those of a later engine."""
        return all(info.param is param for param, info in self.spread.items())

    @property
    def has_stand_ins(self) -> bool:
        """Whether other tensors have replaced its parameters, as under `functional_call`."""
        return any(table.get(name) is not param for table, then in self._entries for name, param in then.items())

    def present_mode(self, device: torch.device, *, with_adapters: bool) -> Mode:
        adapters = (
            Adapter(position, name, wrapper.scaling[name])
            for position, wrapper in enumerate(self.wrappers)
            if with_adapters and not wrapper.disable_adapters and not wrapper.merged
            for name in wrapper.active_adapters
            if name in wrapper.lora_A
        )
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        attributes = (
            (position, name, value)
            for position, module in enumerate(self.modules)
            for name, value in vars(module).items()
            if isinstance(value, int | float | str) and not name.startswith("_")
        )
        return Mode(tuple(attributes), autocast, tuple(adapters))

    def used_in(self, mode: Mode) -> list[nn.Parameter]:
        """The module's parameters, and those of the adapters that are on."""
        used = set(self._own_params)
        with self.computing_with({}):
            for position, name, _ in mode.adapters:
                used |= {self.wrappers[position].lora_A[name].weight, self.wrappers[position].lora_B[name].weight}
        return [param for param in self.params if param in used]

    def dense_in(self, mode: Mode) -> dict[nn.Parameter, ParamInfo]:
        """Of those, the ones that every owner needs whole: adapters, or a norm that all experts share."""
        return {param: self._infos[param] for param in self.used_in(mode) if param not in self.spread}

    def with_adapters(self, values: Mapping[Any, Tensor], mode: Mode, experts: range) -> dict[Any, Tensor]:
        """The weights that the module computes with. peft itself would add its factors to all experts."""
        weights, rows = {param: values[param] for param in self._own_params}, slice(experts.start, experts.stop)
        for position, name, scaling in reversed(mode.adapters):
            with self.computing_with(values):
                left, right, _ = self.wrappers[position].get_delta_factors(name)
            target = self._targets[position]
            weights[target] = torch.baddbmm(weights[target], left[rows], right[rows], alpha=scaling)
        return weights

    @contextlib.contextmanager
    def computing_with(self, values: Mapping[Any, Tensor]) -> Iterator[None]:
        """Put `values` in the place of their parameters. A rank that serves another may have stand-ins of its own."""
        present = [dict(table) for table, _ in self._entries]
        for table, params in self._entries:
            table.update({name: values.get(param, param) for name, param in params.items()})
        try:
            yield
        finally:
            for (table, _), entries in zip(self._entries, present, strict=True):
                table.clear()
                table.update(entries)
