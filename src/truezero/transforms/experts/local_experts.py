"""Runs the model's own experts module with only some of its experts."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truezero.transforms.base.module_state import ModuleState, autocast_to
from truezero.transforms.base.recomputation import plain_graph
from truezero.transforms.base.script_hooks import script_hooks_off
from truezero.transforms.experts.layer import Layer, Mode


class LocalExperts:
    """Computes the slots of one exchange, wave by wave, and sums the gradients of the `trained` parameters."""

    def __init__(
        self, layer: Layer, experts: range, values: Mapping[Any, Tensor], mode: Mode, trained: Sequence[nn.Parameter]
    ) -> None:
        """`values` has the rows of these `experts` for each expert weight, and all of each other one."""
        self._layer, self.indexes, self._mode = layer, experts, mode
        self._device, self._state = layer.device, ModuleState(layer.module, layer.device)
        self._leaves = {param: values[param].detach().requires_grad_() for param in trained}
        with plain_graph(), torch.autocast(self._device.type, enabled=False):
            self._adapted = layer.with_adapters({**values, **self._leaves}, mode, experts)
        # Detached, so that the waves only sum these gradients, and the adapters' backward runs once.
        self._weights = {at: each.detach().requires_grad_(each.requires_grad) for at, each in self._adapted.items()}
        self._sums: dict[Any, Tensor] = {}

    def compute(self, hidden: Tensor, chosen: Tensor, routing: Tensor) -> Tensor:
        """Each row is one slot, so no kernel sees an expert of another rank or a slot that is switched off."""
        with self.as_only_experts():
            return self.forward(hidden, chosen, routing)

    def gradients(self, hidden: Tensor, chosen: Tensor, routing: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `hidden` and `routing`."""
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

    def forward(self, hidden: Tensor, chosen: Tensor, routing: Tensor) -> Tensor:
        """Call this inside `as_only_experts`."""
        chosen = chosen.long()[:, None] - self.indexes.start
        return self._layer.own_forward(hidden, chosen, routing[:, None]).to(hidden.dtype)

    @contextlib.contextmanager
    def as_only_experts(self) -> Iterator[None]:
        """Make the module one that has only these experts, and its caller's attributes."""
        layer, state = self._layer, self._state
        present = state.values() if layer.constants else {}
        constants = {
            present[path]: value for path, value in layer.constants.items() if torch.is_tensor(present.get(path))
        }
        with state.replayed(constants), layer.computing_with(self._weights):
            if self._mode.attributes != state.plain_values():
                state.assign(self._mode.attributes)
            layer.module.num_experts = len(self.indexes)
            # A rank with hooks computes its own tokens whole, but still serves the others.
            with script_hooks_off(layer.module, declared_too=False), autocast_to(self._mode.autocast, self._device):
                yield
