"""One call of an experts module, and its backward pass.

The tokens travel whenever that gives the numbers of one process. In the rare other cases the rank gathers the layer's
experts and computes for itself, as under ZeRO-3, and says so.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from truezero import log, torch_private
from truezero.core.runtime import runtime
from truezero.core.sharded_parameter import raw_data
from truezero.distributed.coordinator import Phase, RequestKind
from truezero.distributed.group import Group
from truezero.errors import UsageError
from truezero.plan.experts import tokens_in_a_wave
from truezero.semantics.fingerprint import Fingerprint
from truezero.semantics.gather_on_use import unsharded
from truezero.semantics.writes import writes_of
from truezero.sharding.chain import Link, Order
from truezero.transforms.base import recomputation
from truezero.transforms.base.model_parts import argument_names, by_name
from truezero.transforms.base.module_state import ModuleState
from truezero.transforms.base.script_hooks import has_gradient_hooks
from truezero.transforms.base.transform import Transform, is_proving
from truezero.transforms.experts import exchange
from truezero.transforms.experts.dispatch import Dispatcher
from truezero.transforms.experts.exchange import Gradients, Tokens
from truezero.transforms.experts.layer import Layer, Mode
from truezero.transforms.experts.load import ExpertLoad
from truezero.transforms.experts.local_experts import LocalExperts
from truezero.transforms.experts.obstacles import Obstacles
from truezero.transforms.experts.routes import Routes
from truezero.transforms.experts.task import GradientRequest, SharedTask, Task, share

_Result = TypeVar("_Result")


class ExpertParallel(Transform):
    """What the links of one model's experts share."""

    setting, cost = "expert_parallel", "gathers whole layers of experts there, as plain ZeRO-3 does"
    depends_on_length = False

    def __init__(self, dispatcher: Dispatcher, load: ExpertLoad) -> None:
        super().__init__()
        self.dispatcher, self.load = dispatcher, load
        self.frozen = [param for layer in dispatcher.layers for param in layer.params]


class ExpertsForward(Link):
    """Replaces `forward` of an experts module, or of peft's outermost wrapper around one."""

    order = Order.EXPERTS
    as_method = breaks_graphs = True

    def __init__(self, transform: ExpertParallel, layer: Layer) -> None:
        self.transform, self.layer, self._obstacles = transform, layer, Obstacles(layer)
        self._names = argument_names(type(layer.module).forward)[:3]

    @torch_private.never_compiled
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        is_needed = layer.is_managed and (torch.is_grad_enabled() or not _is_gathered(layer))
        if is_needed and self.transform.allows(self.module):
            named = by_name(self._names, args, kwargs)
            given: list[Any] = [named.get(name) for name in self._names] if len(args) + len(kwargs) == 3 else []
            state = ModuleState(layer.module, layer.device)
            mode = layer.mode_in(state, with_adapters=self.module is not layer.module)
            if (obstacle := self._obstacles.find(given, state, mode)) is None:
                return recomputation.apply(_ExpertsRun(self, state, mode), given)
            _warn_of_gathering(obstacle)
        return self.run_plain(*args, **kwargs)

    @torch_private.never_compiled
    def run_plain(self, /, *args: Any, **kwargs: Any) -> Any:
        with recomputation.weights_of(self.module, experts_too=True):
            return self.inner(*args, **kwargs)


class _ExpertsRun:
    """The `Recomputable` work of one call. Its inputs are those of `Tokens`."""

    def __init__(self, link: ExpertsForward, state: ModuleState, mode: Mode) -> None:
        self.module, self._layer, self._state, self._mode = link.module, link.layer, state, mode
        self._dispatcher, self._load = link.transform.dispatcher, link.transform.load
        self._dense = self._layer.dense_in(self._mode)
        self.watched = self._layer.used_in(self._mode)
        with torch_private.subclasses_off():
            self.params = [param for param in self.watched if param.requires_grad]
        if torch.is_grad_enabled():
            runtime.backward.note_gathering_graph(self)

    def compute(self, inputs: Sequence[Tensor]) -> Tensor:
        with self._as_engine_work(inputs) as results:
            self._routes = self._route(inputs[0], inputs[1], self._dispatcher.owners)
            if self.module.training and not torch_private.in_backward() and not is_proving():
                self._load.add(self._layer, self._routes.load)
            tokens = self._tokens(inputs)
            if _is_gathered(self._layer):
                results.append(self._compute_locally(exchange.forward, [], tokens))
            else:
                results.append(self._dispatcher.forward(self._share(tokens, None), self._routes, tokens))
        return results[0]

    def gradients(self, inputs: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor) -> list[Tensor | None]:
        if torch.is_grad_enabled():
            raise UsageError(
                "expert_parallel has no second derivatives, which create_graph=True asks for. Remove the block, and "
                "train the model with ZeRO stage 3."
            )
        fates = {param: torch_private.fate_of_gradient(param) for param in self.params}
        trained = [param for param in self.params if fates[param] != "unused"]
        with self._as_engine_work([*inputs, gradient]) as results, self._state.replayed():
            tokens, gradient = self._tokens(inputs), gradient.to(inputs[0].dtype)
            found: Gradients
            if shared := self._share_backward(tokens, trained, is_returned="returned" in fates.values()):
                found = self._dispatcher.backward(shared, self._routes, tokens, gradient)
            else:
                found = self._compute_locally(exchange.backward, trained, tokens, gradient)
            results += [found.hidden, found.routing, *found.weights.values()]
        of_inputs = found.hidden if wanted[0] else None, None, found.routing if wanted[2] else None
        return [*of_inputs, *map(found.weights.get, self.params)]

    def _share_backward(self, tokens: Tokens, trained: list[nn.Parameter], *, is_returned: bool) -> SharedTask | None:
        """None if this rank must compute for itself."""
        layer = self._layer
        if _is_gathered(layer) or not layer.is_managed or (trained and not layer.flats[0].takes_grads):
            return None
        if is_proving():  # Waiting in backward would let the other ranks' real passes go ahead of this rank's.
            return None
        if is_returned or any(map(has_gradient_hooks, trained)):
            _warn_of_gathering("torch.autograd.grad or a parameter's hook wants the gradient of this rank's batch")
            return None
        factor, is_provisional = self._dispatcher.collector.note_gradient() if trained else (1.0, False)
        if is_provisional:
            _warn_of_gathering("backward runs inside the loss, before its share of the update is known")
            return None
        positions = {param: at for at, param in enumerate(layer.params)}
        shared = self._share(tokens, GradientRequest(tuple(positions[param] for param in trained), factor))
        if not shared.is_complete:
            _warn_of_gathering("not all ranks run this layer's backward together, with the same settings")
            return None
        return shared

    def _share(self, tokens: Tokens, gradients: GradientRequest | None) -> SharedTask:
        # Owners compute from the masters, which a script's latest writes have yet to reach.
        if written := [flat for flat in self._layer.flats if flat.writes.find()]:
            for flat in written:
                runtime.executor.request(RequestKind.COMMIT_WRITES, flat)
            runtime.executor.flush()
        dense = self._dense.items()
        edited = ((info.name, raw_data.__get__(param)) for param, info in dense if writes_of(info.flat).has_write(info))
        task = Task(
            model=self._dispatcher.layers[0].flats[0].number,
            layer=self._layer.number,
            mode=self._mode,
            edits=tuple((name, Fingerprint(values.contiguous()).digest) for name, values in edited),
            width=tokens.hidden.shape[1],
            dtype=tokens.hidden.dtype,
            top_k=tokens.routing.shape[1],
            routing_dtype=tokens.routing.dtype,
            in_backward=torch_private.in_backward(),
            gradients=gradients,
        )
        return share(task, self._routes.chunks)

    def _compute_locally(
        self, direction: Callable[..., _Result], trained: list[nn.Parameter], tokens: Tokens, *gradient: Tensor
    ) -> _Result:
        """The exchange in a group of one, with all experts gathered. Their gradients then take autograd's usual way."""
        layer, world = self._layer, runtime.world
        alone, routes = Group(None, [world.rank], world.rank, world.watchdog), self._route(*tokens[:2], owners=1)
        with recomputation.weights_of(layer.outermost, experts_too=True):
            values = {param: raw_data.__get__(param) for param in self.watched}
            experts = LocalExperts(layer, range(layer.count), values, self._mode, trained)
            result = direction(alone, routes.waves(alone, routes.chunks), experts, tokens, *gradient)
            del experts, values  # An alias that outlived the block would be watched for writes.
        return result

    def _tokens(self, inputs: Sequence[Tensor]) -> Tokens:
        return Tokens(inputs[0].detach(), self._routes.chosen, inputs[2].detach())

    def _route(self, hidden: Tensor, chosen: Tensor, owners: int) -> Routes:
        most = tokens_in_a_wave(self._dispatcher.settings, hidden.shape[1], chosen.shape[1])
        return Routes(chosen, self._layer.count, owners, most)

    @contextlib.contextmanager
    def _as_engine_work(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """On the home stream, with the dense weights unsharded. Append the results to the list, for `record_stream`."""
        home, results = runtime.executor.home_stream, list[Tensor]()
        scope = runtime.calls.scope(Phase.AFTER_FORWARD, "sending tokens to their experts")
        with scope, unsharded(list(self._dense.values())):
            # `unobserved` turns autograd's threads back on, and the owner's backward would wait for a busy one.
            with home.entered(), torch_private.unobserved(), torch.autograd.set_multithreading_enabled(False):
                yield results
            home.share([*inputs, *results])


def _is_gathered(layer: Layer) -> bool:
    """Inside `GatheredParameters` a rank must need no other, and must see its own edits."""
    return any(flat.open_blocks for flat in layer.flats)


def _warn_of_gathering(reason: str) -> None:
    if is_proving():
        return
    log.warn_once(
        f"expert_parallel gathers whole layers of experts, since {reason}. The numbers are right, but it takes the "
        "time and memory of plain ZeRO-3.",
        any_rank=True,
    )
