"""One experts module with its adapters: which parameters it has, and which of them a call uses."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.flat_param import ParamInfo
from truezero.core.runtime import info_of
from truezero.plan.experts import Experts
from truezero.sharding.chain import own_method
from truezero.transforms.base.module_state import ModuleState
from truezero.transforms.base.snapshot import Snapshot


class Adapter(NamedTuple):
    """A LoRA adapter that is on."""

    # The index of its wrapper in `Experts.wrappers`.
    position: int
    name: str
    scaling: float


class Mode(NamedTuple):
    """All that the experts' result depends on, beside weights and tokens. An owner computes in its caller's mode."""

    # `ModuleState.plain_values` of the experts module.
    attributes: bytes
    autocast: torch.dtype | None
    adapters: tuple[Adapter, ...]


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
        self.expert_weights = {param: self._infos[param] for param in experts.stacked.values()}
        self.flats = list(dict.fromkeys(info.flat for info in self.expert_weights.values()))
        self._targets = [wrapper.get_param() for wrapper in self.wrappers]
        self.device = self.flats[0].device
        self._tables = Snapshot((), list(map(torch_private.parameter_table, self.outermost.modules())), None)
        # Its other tensors, such as buffers, as they were at the start. Owners compute with these.
        self.constants = {
            path: value.detach().clone()
            for path, value in ModuleState(self.module, self.device).values().items()
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
        }

    @property
    def is_managed(self) -> bool:
        """False once its experts have left their flats, for instance for those of a later engine."""
        return all(info.param is param for param, info in self.expert_weights.items())

    @property
    def has_stand_ins(self) -> bool:
        """Whether other tensors have replaced its parameters, as under `functional_call`."""
        return self._tables.has_changed()

    def mode_in(self, state: ModuleState, *, with_adapters: bool) -> Mode:
        adapters = (
            Adapter(position, name, wrapper.scaling[name])
            for position, wrapper in enumerate(self.wrappers)
            if with_adapters and not wrapper.disable_adapters and not wrapper.merged
            for name in wrapper.active_adapters
            if name in wrapper.lora_A
        )
        return Mode(state.plain_values(), state.autocast_dtype, tuple(adapters))

    def used_in(self, mode: Mode) -> list[nn.Parameter]:
        """The module's parameters, and those of the adapters that are on."""
        used = set(self._own_params)
        for position, name, _ in mode.adapters:
            with self.computing_with({}):
                used |= {self.wrappers[position].lora_A[name].weight, self.wrappers[position].lora_B[name].weight}
        return [param for param in self.params if param in used]

    def dense_in(self, mode: Mode) -> dict[nn.Parameter, ParamInfo]:
        """The parameters in use that every owner needs whole: adapters, or a norm that all experts share."""
        return {param: self._infos[param] for param in self.used_in(mode) if param not in self.expert_weights}

    def with_adapters(self, values: Mapping[Any, Tensor], mode: Mode, experts: range) -> dict[Any, Tensor]:
        """The weights that the module computes with. peft itself would add its factors to all experts."""
        weights, rows = {param: values[param] for param in self._own_params}, slice(experts.start, experts.stop)
        for position, name, scaling in reversed(mode.adapters):
            with self.computing_with(values):
                left, right, _ = self.wrappers[position].get_delta_factors(name)
            target = self._targets[position]
            weights[target] = torch.baddbmm(weights[target], left[rows], right[rows], alpha=scaling)
        return weights

    def computing_with(self, values: Mapping[Any, Tensor]) -> contextlib.AbstractContextManager[None]:
        """Put `values` in the place of their parameters. A rank that serves another may have stand-ins of its own."""
        return self._tables.replayed(values)
