"""One call of an experts module, and its backward pass.

The tokens travel whenever that gives the numbers of one process. In the rare other cases the rank gathers the layer's
experts and computes for itself, as under ZeRO-3, and says so.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truezero import log, torch_private
from truezero.distributed.coordinator import Phase, RequestKind
from truezero.distributed.group import Group
from truezero.errors import UsageError
from truezero.execution.runtime import runtime
from truezero.intercept.gather_on_use import unsharded
from truezero.parallel import repeated
from truezero.parallel.experts import exchange
from truezero.parallel.experts.dispatch import Dispatcher
from truezero.parallel.experts.layer import Layer, Mode, Stripe
from truezero.parallel.experts.load import ExpertLoad
from truezero.parallel.experts.meeting import Gradients, Task, meet
from truezero.parallel.experts.routes import Routes
from truezero.parallel.randomness import RandomState
from truezero.params.flat_param import ParamInfo
from truezero.params.sharded_parameter import raw_data
from truezero.params.writes import find_writes
from truezero.plan.experts import tokens_in_a_wave
from truezero.sharding.wrapping import Wrapper

_DOING = "sending tokens to their experts"


class SpreadForward(Wrapper):
    """Replaces `forward` of an experts module, or of peft's outermost wrapper around one."""

    as_method = breaks_graphs = True

    def __init__(self, dispatcher: Dispatcher, layer: Layer, module: nn.Module, load: ExpertLoad) -> None:
        self.dispatcher, self.layer, self.module, self.load = dispatcher, layer, module, load

    @torch_private.never_compiled
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        if layer.has_its_parameters and not (_is_gathered(layer) and not torch.is_grad_enabled()):
            if (obstacle := self._obstacle(args, kwargs)) is None:
                return repeated.apply(_Call(self, args[0].device), args)
            _tell(obstacle)
        with repeated.weights_of(self.module, spread_too=True):
            return self.inner(*args, **kwargs)

    def _obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        is_usual = len(args) == 3 and not kwargs and all(type(each) is Tensor and each.ndim == 2 for each in args)
        if not is_usual or args[1].shape != args[2].shape or len(args[0]) != len(args[1]):
            return "the experts are not called with just hidden states, expert indexes and routing weights"
        if repeated.has_foreign_hooks(self.module):
            return "a module inside the experts has a hook, which would see other ranks' tokens"
        if not torch_private.saved_hooks_allowed():
            return "the experts run inside a torch.func transform"
        if any(wrapper.disable_adapters and wrapper.merged for wrapper in self.layer.wrappers):
            return "peft is about to take a merged adapter out of the weights"
        return None


class _Call:
    """The `Repeated` work of one call. Its inputs are the hidden states, the chosen experts and the routing weights."""

    def __init__(self, entry: SpreadForward, device: torch.device) -> None:
        self._entry, self._layer, self._dispatcher, self.module = entry, entry.layer, entry.dispatcher, entry.module
        self._mode: Mode = self._layer.present_mode(device, with_adapters=self.module is not self._layer.module)
        with torch_private.subclasses_off():
            self.params = [param for param in self._layer.used_in(self._mode) if param.requires_grad]
        if self.params or torch.is_grad_enabled():
            runtime.backward.note_gathering_graph(self)

    def compute(self, inputs: Sequence[Tensor]) -> Tensor:
        layer, random = self._layer, RandomState(inputs[0].device)
        with self._working(inputs, layer.shared.values()) as results:
            self._routes = self._route(inputs[0], inputs[1], self._dispatcher.owners)
            if self._mode.training and not torch_private.in_backward():
                self._entry.load.add(layer, self._routes.load)
            results.append(self._forward([inputs[0].detach(), self._routes.chosen, inputs[2].detach()]))
        if self._mode.training and RandomState(inputs[0].device).digest != random.digest:
            raise UsageError(
                f"{layer.path} draws random numbers, which expert_parallel cannot repeat in backward. Turn the dropout "
                "inside the experts off, or remove the expert_parallel block."
            )
        return results[0]

    def _forward(self, inputs: list[Tensor]) -> Tensor:
        if _is_gathered(self._layer):
            return self._alone(inputs, [])[0][0]
        _commit_writes(self._layer.spread.values())
        meeting, is_complete = meet(self._task(inputs, None), self._routes.chunks)
        if is_complete:
            with runtime.world.watchdog.fatal_on_error():
                return self._dispatcher.run(meeting, self._routes, inputs)[0][0]
        _commit_writes(info for info in self._layer.shared.values() if not info.flat.placement.persistent)
        return self._dispatcher.ask(meeting, self._routes, inputs)

    def gradients(self, inputs: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor) -> list[Tensor | None]:
        if torch.is_grad_enabled():
            raise UsageError(
                "expert_parallel has no second derivatives, which create_graph=True asks for. Remove the block, and "
                "train the model with ZeRO stage 3."
            )
        fates = {param: torch_private.fate_of_gradient(param) for param in self.params}
        trained = [param for param in self.params if fates[param] != "unused"]
        with self._working([*inputs, gradient], self._layer.shared.values()) as results:
            given = [inputs[0].detach(), self._routes.chosen, inputs[2].detach(), gradient.to(inputs[0].dtype)]
            found, of_params = self._backward(given, trained, is_returned="returned" in fates.values())
            results += [*found, *of_params.values()]
        return [
            found[0] if wanted[0] else None,
            None,
            found[1] if wanted[2] else None,
            *map(of_params.get, self.params),
        ]

    def _backward(
        self, inputs: list[Tensor], trained: list[nn.Parameter], *, is_returned: bool
    ) -> tuple[list[Tensor], dict[Any, Tensor]]:
        layer = self._layer
        if _is_gathered(layer) or not layer.has_its_parameters or (trained and not layer.flats[0].takes_grads):
            return self._alone(inputs, trained)
        if is_returned or any(
            not repeated.is_ours(hook) for p in trained for hook in torch_private.gradient_hooks_of(p)
        ):
            _tell("torch.autograd.grad or a parameter's hook wants the whole gradient of this rank's batch")
            return self._alone(inputs, trained)
        factor, is_provisional = self._dispatcher.collector.admit() if trained else (1.0, False)
        if is_provisional:
            _tell("backward runs inside the loss, before its share of the update is known")
            return self._alone(inputs, trained)
        _commit_writes(layer.spread.values())
        wanted = Gradients(tuple(at for at, param in enumerate(layer.params) if param in set(trained)), factor)
        meeting, is_complete = meet(self._task(inputs, wanted), self._routes.chunks)
        if not is_complete:
            _tell("not all ranks run this layer's backward at the same time")
            return self._alone(inputs, trained)
        with runtime.world.watchdog.fatal_on_error():
            return self._dispatcher.run(meeting, self._routes, inputs)

    def _alone(self, inputs: list[Tensor], trained: list[nn.Parameter]) -> tuple[list[Tensor], dict[Any, Tensor]]:
        """Gather all experts of the layer. Their gradients then take autograd's usual way."""
        layer, world = self._layer, runtime.world
        alone, routes = Group(None, [world.rank], world.rank, world.watchdog), self._route(inputs[0], inputs[1], 1)
        with repeated.weights_of(layer.outermost, spread_too=True):
            values = {param: raw_data.__get__(param) for param in layer.params}
            stripe = Stripe(layer, range(layer.count), values, self._mode, trained)
            run = exchange.forward if len(inputs) == 3 else exchange.backward
            results, gradients = (
                run(alone, routes.waves(alone, routes.chunks), stripe, inputs),
                stripe.weight_gradients(),
            )
            del stripe, values  # An alias that outlived the block would be watched for writes.
        return results, gradients

    def _route(self, hidden: Tensor, chosen: Tensor, owners: int) -> Routes:
        most = tokens_in_a_wave(self._dispatcher.settings, hidden.shape[1], chosen.shape[1])
        return Routes(chosen, self._layer.count, owners, most)

    def _task(self, inputs: list[Tensor], gradients: Gradients | None) -> Task:
        forms = (inputs[0].shape[1], inputs[0].dtype), (inputs[2].shape[1], inputs[2].dtype)
        return Task(self._layer.number, self._mode, forms, torch_private.in_backward(), gradients)

    @contextlib.contextmanager
    def _working(self, inputs: Sequence[Tensor], shared: Iterable[ParamInfo]) -> Iterator[list[Tensor]]:
        """The block adds its results to the list, so that another stream of the model's may use them."""
        home, results = runtime.executor.home_stream, list[Tensor]()
        with runtime.calls.scope(Phase.AFTER_FORWARD, _DOING), unsharded(list(shared)):
            with home.entered(), torch_private.unobserved():
                yield results
            home.share([*inputs, *results])


def _is_gathered(layer: Layer) -> bool:
    """Inside `GatheredParameters` a rank must need no other, and must see its own edits."""
    return any(flat.open_blocks for flat in layer.flats)


def _commit_writes(infos: Iterable[ParamInfo]) -> None:
    """Owners compute from the masters, which a script's latest writes have yet to reach."""
    if written := [flat for flat in dict.fromkeys(info.flat for info in infos) if find_writes(flat)]:
        for flat in written:
            runtime.executor.request(RequestKind.COMMIT_WRITES, flat)
        runtime.executor.flush()


def _tell(reason: str) -> None:
    log.warn_once(
        f"expert_parallel gathers whole layers of experts, since {reason}. The numbers are right, but it takes the "
        "time and memory of plain ZeRO-3.",
        any_rank=True,
    )
