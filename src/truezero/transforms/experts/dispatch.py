"""Runs the exchanges of one model's experts. Every rank takes part in each, with tokens of its own or without."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truezero import torch_private
from truezero.core.runtime import runtime
from truezero.core.sharded_parameter import raw_data
from truezero.distributed.mesh import SHARD
from truezero.semantics.writes import writes_of
from truezero.sharding.model import ShardedModel
from truezero.transforms.experts import exchange
from truezero.transforms.experts.exchange import Gradients, Tokens
from truezero.transforms.experts.layer import Layer
from truezero.transforms.experts.local_experts import LocalExperts
from truezero.transforms.experts.routes import Routes, Wave
from truezero.transforms.experts.shard_cache import ExpertShardCache
from truezero.transforms.experts.task import SharedTask, Task


@dataclass
class _Request:
    """This rank's tokens, while it asks the others to serve them."""

    shared: SharedTask
    routes: Routes
    tokens: Tokens
    result: Tensor | None = None


class Dispatcher:
    """The executor's `Service` for the experts. It lives as long as the model, like stage 3's hooks."""

    def __init__(self, model: ShardedModel, layers: list[Layer]) -> None:
        """All ranks call this."""
        self.layers, self.collector, self.settings = layers, model.grads, model.settings
        self.owners, self._mesh = model.settings.expert_ranks, model.mesh
        self._group = model.mesh.inner_group((SHARD,), self.owners, "experts")
        self._cpu_group = model.mesh.inner_group((SHARD,), self.owners, "control")
        self._group.connect_pairs(model.world.device)
        flats = dict.fromkeys(flat for layer in layers for flat in layer.flats)
        self._caches = {flat: ExpertShardCache(flat) for flat in flats}
        self._keeps_expert_shards = not model.is_stage3
        self._request: _Request | None = None
        self._service = runtime.executor.add_service(self)

    def forward(self, shared: SharedTask, routes: Routes, tokens: Tokens) -> Tensor:
        """If some ranks have not come, they lend their experts from wherever they wait."""
        if shared.is_complete:
            with runtime.world.watchdog.fatal_on_error():
                return self._forward(shared, routes, tokens, self._own_dense(shared.task))
        self._request = request = _Request(shared, routes, tokens)
        try:
            runtime.executor.run_on_all_ranks(self._service, shared)
        finally:
            self._request = None
        assert request.result is not None
        return request.result

    def backward(self, shared: SharedTask, routes: Routes, tokens: Tokens, gradient: Tensor) -> Gradients:
        """All ranks have come. The expert weights' gradients go to their reductions, and the others' are returned."""
        task, layer = shared.task, self.layers[shared.task.layer]
        assert shared.is_complete and task.gradients
        with runtime.world.watchdog.fatal_on_error():
            waves, experts = self._waves(shared, routes), self._local(task, self._own_dense(task))
            found = exchange.backward(self._group, waves, experts, tokens, gradient)
            del experts
            for flat in layer.flats:
                if not self._keeps_expert_shards:
                    self._caches[flat].drop()
                own = [(info.index, info.param) for info in flat.infos if info.param in found.weights]
                if expert_shards := {index: found.weights.pop(param) for index, param in own}:
                    self.collector.reduce_expert_shards(flat, expert_shards, task.gradients.factor)
        return found

    @torch_private.never_compiled
    def serve(self, details: list[SharedTask]) -> None:
        for shared in dict.fromkeys(details):
            request = self._request
            if request is None or request.shared != shared:
                request = self._without_tokens(shared)
            request.result = self._forward(shared, request.routes, request.tokens, self._callers_dense(shared))

    def _forward(self, shared: SharedTask, routes: Routes, tokens: Tokens, dense: Mapping[Any, Tensor]) -> Tensor:
        return exchange.forward(self._group, self._waves(shared, routes), self._local(shared.task, dense), tokens)

    def _waves(self, shared: SharedTask, routes: Routes) -> Iterator[Wave]:
        """A wave's size follows the other ranks' batches, which this rank's extensions cannot see."""
        for wave in routes.waves(self._cpu_group, shared.chunks):
            for extension in runtime.each_extension():
                extension.before_serving("experts", wave.slots)
            yield wave

    def _without_tokens(self, shared: SharedTask) -> _Request:
        task, device = shared.task, runtime.world.device
        hidden = torch.empty(0, task.width, dtype=task.dtype, device=device)
        routing = torch.empty(0, task.top_k, dtype=task.routing_dtype, device=device)
        routes = Routes(routing.long(), self.layers[task.layer].count, self.owners, 1)
        return _Request(shared, routes, Tokens(hidden, routes.chosen, routing))

    def _own_dense(self, task: Task) -> dict[Any, Tensor]:
        return {param: raw_data.__get__(param) for param in self.layers[task.layer].dense_in(task.mode)}

    def _callers_dense(self, shared: SharedTask) -> dict[Any, Tensor]:
        """A rank that only serves may not have gathered the adapters, or its script may have put others there."""
        infos, world = self.layers[shared.task.layer].dense_in(shared.task.mode), runtime.world
        is_clean = all(
            info.flat.placement.persistent and not writes_of(info.flat).has_write(info) for info in infos.values()
        )
        if not infos or all(world.coordinator.all_gather_in_step(is_clean)):
            return self._own_dense(shared.task)
        values = {}
        for param, info in infos.items():
            values[param] = torch.empty(info.shape, dtype=info.flat.dtype, device=world.device)
            if world.rank == shared.first_rank:
                values[param].copy_(raw_data.__get__(param))
            self._mesh.all_ranks.broadcast(values[param], shared.first_rank)()
        return values

    def _local(self, task: Task, dense: Mapping[Any, Tensor]) -> LocalExperts:
        layer = self.layers[task.layer]
        self._prefetch(task)
        expert_shards = {param: self._caches[info.flat].values(info) for param, info in layer.expert_weights.items()}
        for param, info in layer.expert_weights.items():
            for observer in info.flat.observers:
                observer.expert_shard_in_use(info, expert_shards[param])
        trained = [layer.params[at] for at in task.gradients.trained] if task.gradients else []
        size, index = layer.count // self.owners, self._group.index
        return LocalExperts(
            layer, range(index * size, (index + 1) * size), {**expert_shards, **dense}, task.mode, trained
        )

    def _prefetch(self, task: Task) -> None:
        """At stage 3, only this layer's expert shards and the next one's stay gathered."""
        wanted = [self.layers[task.layer]]
        if 0 <= task.next_layer < len(self.layers) and self.layers[task.next_layer].is_managed:
            wanted.append(self.layers[task.next_layer])
        flats = [flat for layer in wanted for flat in layer.flats]
        for flat in () if self._keeps_expert_shards else self._caches.keys() - flats:
            self._caches[flat].drop()
        for flat in flats:
            self._caches[flat].prefetch()
