"""Runs the exchanges of one model's experts. Every rank takes part in each, with tokens of its own or without."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truezero import torch_private
from truezero.distributed.coordinator import RequestKind
from truezero.distributed.mesh import SHARD
from truezero.execution.runtime import runtime
from truezero.parallel.experts import exchange
from truezero.parallel.experts.layer import Layer, Stripe
from truezero.parallel.experts.meeting import Meeting
from truezero.parallel.experts.own_experts import OwnExperts
from truezero.parallel.experts.routes import Routes
from truezero.params.pieces import whole_master
from truezero.params.sharded_parameter import raw_data
from truezero.sharding.model import ShardedModel


@dataclass
class _Request:
    """This rank's tokens, while it asks the others to serve them."""

    meeting: Meeting
    routes: Routes
    inputs: Sequence[Tensor]
    result: Tensor | None = None


class Dispatcher:
    """The executor's `Service` for the experts' flats. It lives as long as the model, like stage 3's hooks."""

    def __init__(self, model: ShardedModel, layers: list[Layer]) -> None:
        """All ranks call this."""
        self.layers, self.collector, self.settings = layers, model.grads, model.settings
        self.owners = model.settings.expert_ranks
        self._group = model.mesh.inner_group((SHARD,), self.owners, "experts")
        self._hosts = model.mesh.inner_group((SHARD,), self.owners, "control")
        self._group.connect_pairs(model.world.device)
        self._own = {flat: OwnExperts(flat) for flat in dict.fromkeys(flat for each in layers for flat in each.flats)}
        # Below stage 3, a rank's own experts stay gathered.
        self._keeps = not model.is_stage3
        self._request: _Request | None = None
        for flat in self._own:
            runtime.executor.services[flat.number] = self

    def run(self, meeting: Meeting, routes: Routes, inputs: Sequence[Tensor]) -> tuple[list[Tensor], dict[Any, Tensor]]:
        """All ranks have met. Returns the exchange's results, and the shared parameters' gradients."""
        layer = self.layers[meeting.task.layer]
        return self._exchange(meeting, routes, inputs, {param: raw_data.__get__(param) for param in layer.shared})

    def ask(self, meeting: Meeting, routes: Routes, inputs: Sequence[Tensor]) -> Tensor:
        """Forward for some ranks only. The others lend their experts from wherever they wait."""
        self._request = request = _Request(meeting, routes, inputs)
        try:
            runtime.executor.request(RequestKind.SERVE, self.layers[meeting.task.layer].flats[0], meeting)
            runtime.executor.flush()
        finally:
            self._request = None
        assert request.result is not None
        return request.result

    @torch_private.never_compiled
    def serve(self, details: list[Meeting]) -> None:
        for meeting in dict.fromkeys(details):
            layer, request = self.layers[meeting.task.layer], self._request
            if request is None or request.meeting != meeting:
                request = self._without_tokens(meeting)
            shared = {
                param: info.flat.bound_buffer.views[info.index]
                if info.flat.placement.persistent
                else whole_master(info).to(info.flat.dtype)
                for param, info in layer.shared.items()
            }
            request.result = self._exchange(meeting, request.routes, request.inputs, shared)[0][0]

    def _without_tokens(self, meeting: Meeting) -> _Request:
        device = runtime.world.device
        hidden, routing = (torch.empty(0, size, dtype=dtype, device=device) for size, dtype in meeting.task.forms)
        routes = Routes(routing.long(), self.layers[meeting.task.layer].count, self.owners, 1)
        return _Request(meeting, routes, [hidden, routes.chosen, routing])

    def _exchange(
        self, meeting: Meeting, routes: Routes, inputs: Sequence[Tensor], shared: Mapping[Any, Tensor]
    ) -> tuple[list[Tensor], dict[Any, Tensor]]:
        task = meeting.task
        layer, wanted = self.layers[task.layer], task.gradients
        # A recomputation is followed by the same layer's backward.
        self._prefetch(layer, step=-1 if wanted else 0 if task.in_backward else 1)
        own = {param: self._own[info.flat].values(info) for param, info in layer.spread.items()}
        for param, info in layer.spread.items():
            info.flat.observer.stripe_in_use(info, own[param])
        size, trained = layer.count // self.owners, [layer.params[at] for at in wanted.trained] if wanted else []
        experts = range(self._group.index * size, (self._group.index + 1) * size)
        stripe = Stripe(layer, experts, {**own, **shared}, task.mode, trained)
        waves = routes.waves(self._hosts, meeting.chunks)
        if wanted is None:
            return exchange.forward(self._group, waves, stripe, inputs), {}
        results, gradients = exchange.backward(self._group, waves, stripe, inputs), stripe.weight_gradients()
        del stripe, own
        for flat in layer.flats:
            if not self._keeps:
                self._own[flat].drop()
            infos = {param: info for param, info in layer.spread.items() if info.flat is flat and param in gradients}
            if infos:
                stripes = {info.index: gradients.pop(param) for param, info in infos.items()}
                self.collector.reduce_stripes(flat, stripes, wanted.factor)
        return results, gradients

    def _prefetch(self, layer: Layer, step: int) -> None:
        """At stage 3, only this layer's experts and the next one's are gathered."""
        following = [self.layers[at] for at in [layer.number + step] if 0 <= at < len(self.layers)]
        flats = [flat for each in (layer, *following) if each.is_managed for flat in each.flats]
        for flat in () if self._keeps else self._own.keys() - flats:
            self._own[flat].drop()
        for flat in flats:
            self._own[flat].prefetch()
