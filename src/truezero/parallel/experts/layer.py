"""One experts module, and how it computes with only some of its experts."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.execution.runtime import info_of
from truezero.parallel.repeated import plain_graph, swapped
from truezero.params.flat_param import ParamInfo
from truezero.plan.experts import Experts
from truezero.sharding.wrapping import below_wrappers


class Adapter(NamedTuple):
    """A LoRA adapter that is on."""

    # Of its wrapper in `Experts.wrappers`.
    position: int
    name: str
    scaling: float


class Mode(NamedTuple):
    """All that the experts' result depends on, beside weights and tokens. An owner computes in its caller's mode."""

    training: bool
    autocast: torch.dtype | None
    adapters: tuple[Adapter, ...]


class Layer:
    def __init__(self, number: int, experts: Experts) -> None:
        # Names the layer alike on all ranks, and rises in the order of the model's modules.
        self.number = number
        self.path, self.module, self.wrappers = experts
        self.count: int = self.module.num_experts
        self.outermost: nn.Module = (*self.wrappers, self.module)[0]
        self.params = list(self.outermost.parameters())
        self.infos: dict[nn.Parameter, ParamInfo] = {param: info for param in self.params if (info := info_of(param))}
        # The weights that have a row for each expert, and the others: adapters, or a norm that all experts share.
        self.spread = {param: self.infos[param] for param in experts.stacked.values()}
        self.shared = {param: info for param, info in self.infos.items() if param not in self.spread}
        self.flats = list(dict.fromkeys(info.flat for info in self.spread.values()))
        self._targets = [wrapper.get_param() for wrapper in self.wrappers]
        self._entries = [(table, dict(table)) for table in map(torch_private.parameter_table, self.outermost.modules())]
        self.own_forward: Callable[..., Tensor] = getattr(*below_wrappers(self.module, "forward"))

    @property
    def has_its_parameters(self) -> bool:
        """False while others stand in for them, as under `functional_call`."""
        in_place = all(table.get(name) is param for table, then in self._entries for name, param in then.items())
        return in_place and self.is_managed

    @property
    def is_managed(self) -> bool:
        """False once its experts have left their flats, for instance for those of a later engine."""
        return all(info.param is param for param, info in self.spread.items())

    def present_mode(self, device: torch.device, *, with_adapters: bool) -> Mode:
        adapters = (
            Adapter(position, name, wrapper.scaling[name])
            for position, wrapper in enumerate(self.wrappers)
            if with_adapters and not wrapper.disable_adapters and not wrapper.merged
            for name in wrapper.active_adapters
            if name in wrapper.lora_A
        )
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        return Mode(self.module.training, autocast, tuple(adapters))

    def used_in(self, mode: Mode) -> list[nn.Parameter]:
        """The module's parameters, and those of the adapters that are on."""
        used = set(self.module.parameters())
        for position, name, _ in mode.adapters:
            used |= {self.wrappers[position].lora_A[name].weight, self.wrappers[position].lora_B[name].weight}
        return [param for param in self.params if param in used]

    def with_adapters(self, values: Mapping[Any, Tensor], mode: Mode, experts: range) -> dict[Any, Tensor]:
        """The weights that the module computes with. peft would add its factors to those of all experts."""
        weights = {param: values[param] for param in self.module.parameters()}
        for position, name, scaling in reversed(mode.adapters):
            with swapped(self.outermost, {param: values[param] for param in self.shared}):
                left, right, _ = self.wrappers[position].get_delta_factors(name)
            own, target = slice(experts.start, experts.stop), self._targets[position]
            weights[target] = torch.baddbmm(weights[target], left[own], right[own], alpha=scaling)
        return weights


class Stripe:
    """A run of a layer's experts, which computes the slots of one exchange and sums their weights' gradients."""

    def __init__(
        self, layer: Layer, experts: range, values: Mapping[Any, Tensor], mode: Mode, trained: list[nn.Parameter]
    ) -> None:
        """`values` has the rows of these `experts` for each spread parameter, and all of each shared one."""
        self._layer, self.experts, self._mode = layer, experts, mode
        self._device = layer.flats[0].device
        self._leaves = {param: values[param].detach().requires_grad_() for param in trained}
        with plain_graph(), torch.autocast(self._device.type, enabled=False):
            self._adapted = layer.with_adapters({**values, **self._leaves}, mode, experts)
        # Each wave's backward ends at these, so that the adapters' part runs once.
        self._weights = {at: each.detach().requires_grad_(each.requires_grad) for at, each in self._adapted.items()}
        self._sums: dict[Any, Tensor] = {}

    def compute(self, hidden: Tensor, chosen: Tensor, routing: Tensor) -> Tensor:
        """Each row is one slot, so no kernel sees an expert of another rank or a slot that is switched off."""
        with self._as_only_experts():
            chosen = chosen.long()[:, None] - self.experts.start
            return self._layer.own_forward(hidden, chosen, routing[:, None]).to(hidden.dtype)

    def gradients(self, hidden: Tensor, chosen: Tensor, routing: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Those of `hidden` and `routing`."""
        trained = {param: weight for param, weight in self._weights.items() if weight.requires_grad}
        with plain_graph():
            result = self.compute(hidden.requires_grad_(), chosen, routing.requires_grad_())
        with torch.autocast(self._device.type, enabled=False):
            found = torch.autograd.grad(result, [hidden, routing, *trained.values()], gradient, materialize_grads=True)
        for param, term in zip(trained, found[2:], strict=True):
            earlier = self._sums.get(param)
            wide = torch.promote_types(term.dtype, torch.float32)
            self._sums[param] = term if earlier is None else earlier.to(wide).add_(term)
        return found[0], found[1]

    def weight_gradients(self) -> dict[Any, Tensor]:
        """For each trained parameter. Experts that got no token have zeros, as in one process."""
        if not self._sums:
            return {param: torch.zeros_like(leaf) for param, leaf in self._leaves.items()}
        outputs = [self._adapted[param] for param in self._sums]
        sums = [self._sums.pop(param).to(self._adapted[param].dtype) for param in list(self._sums)]
        with torch.autocast(self._device.type, enabled=False):
            found = torch.autograd.grad(outputs, list(self._leaves.values()), sums, materialize_grads=True)
        return dict(zip(self._leaves, found, strict=True))

    @contextlib.contextmanager
    def _as_only_experts(self) -> Iterator[None]:
        module, mode = self._layer.module, self._mode
        training = {inner: inner.training for inner in module.modules()}
        try:
            module.num_experts = len(self.experts)
            for inner in training:
                inner.training = mode.training
            autocast = torch.autocast(self._device.type, mode.autocast, mode.autocast is not None, cache_enabled=False)
            with swapped(module, self._weights), autocast:
                yield
        finally:
            module.num_experts = self._layer.count
            for inner, was_training in training.items():
                inner.training = was_training
