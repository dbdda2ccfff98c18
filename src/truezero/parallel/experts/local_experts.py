"""Runs the model's own experts module with only some of its experts."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.errors import UsageError
from truezero.parallel.experts.layer import Layer, Mode
from truezero.parallel.repeated import plain_graph
from truezero.parallel.script_hooks import script_hooks_off


class LocalExperts:
    """Computes the slots of one exchange, wave by wave, and sums the gradients of the `trained` parameters."""

    def __init__(
        self, layer: Layer, experts: range, values: Mapping[Any, Tensor], mode: Mode, trained: Sequence[nn.Parameter]
    ) -> None:
        """`values` has the rows of these `experts` for each spread parameter, and all of each other one."""
        self._layer, self.indexes, self._mode = layer, experts, mode
        self._device = layer.flats[0].device
        self._leaves = {param: values[param].detach().requires_grad_() for param in trained}
        with plain_graph(), torch.autocast(self._device.type, enabled=False):
            self._adapted = layer.with_adapters({**values, **self._leaves}, mode, experts)
        # Detached, so that the waves only sum these gradients, and the adapters' backward runs once.
        self._weights = {at: each.detach().requires_grad_(each.requires_grad) for at, each in self._adapted.items()}
        self._sums: dict[Any, Tensor] = {}

    def check_repeatable(self, hidden: Tensor, routing: Tensor) -> None:
        """Try one slot in the layer's first training call. Backward could not draw the same random numbers again."""

        def run(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if torch.Tag.nondeterministic_seeded in operator.tags:
                raise UsageError(
                    f"{self._layer.path} draws random numbers, which expert_parallel cannot repeat in backward. Turn "
                    "the dropout inside the experts off, or remove the expert_parallel block."
                )
            return operator(*args, **kwargs)

        if self._mode.training and self._mode.attributes != self._layer.repeatable_with:
            first = torch.full((1,), self.indexes.start, device=self._device)
            with torch_private.as_in_a_script(), torch_private.dispatch_mode(run), self._as_only_experts():
                self._forward(hidden.new_zeros(1, hidden.shape[1]), first, routing.new_zeros(1))
            self._layer.repeatable_with = self._mode.attributes

    def compute(self, hidden: Tensor, chosen: Tensor, routing: Tensor) -> Tensor:
        """Each row is one slot, so no kernel sees an expert of another rank or a slot that is switched off."""
        with self._as_only_experts():
            return self._forward(hidden, chosen, routing)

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

    def _forward(self, hidden: Tensor, chosen: Tensor, routing: Tensor) -> Tensor:
        chosen = chosen.long()[:, None] - self.indexes.start
        return self._layer.own_forward(hidden, chosen, routing[:, None]).to(hidden.dtype)

    @contextlib.contextmanager
    def _as_only_experts(self) -> Iterator[None]:
        module, mode, tables = self._layer.module, self._mode, [each.__dict__ for each in self._layer.modules]
        present = [(at, name, tables[at][name]) for at, name, _ in mode.attributes if name in tables[at]]
        try:
            for at, name, value in mode.attributes:
                tables[at][name] = value
            module.num_experts = len(self.indexes)
            autocast = torch.autocast(self._device.type, mode.autocast, mode.autocast is not None, cache_enabled=False)
            # A rank with hooks computes its own tokens whole, but still serves the others.
            with self._layer.computing_with(self._weights), script_hooks_off(module), autocast:
                yield
        finally:
            for at, name, value in present:
                tables[at][name] = value
