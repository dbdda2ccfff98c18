"""Runs a call again, on copies of everything that it uses, and leaves no trace of having done so."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from truezero import generators, torch_private
from truezero.core.runtime import info_of, runtime
from truezero.core.sharded_parameter import plain_class, raw_data
from truezero.features.audit.findings import Uncheckable
from truezero.features.audit.sketch import rounding_bound, tensors_in, tensors_of
from truezero.semantics.gather_on_use import unsharded
from truezero.sharding import hooks
from truezero.transforms.base.graph import nodes_of, reachable
from truezero.transforms.base.snapshot import Snapshot, substituted
from truezero.transforms.base.transform import is_proving

# The kinds of nodes in a piece of autograd's graph. The compiler makes a new kind for each graph that it compiles.
Signature = frozenset[tuple[type, int]]
_depth = 0


def under_way() -> bool:
    """Whether the caller is in a replay or in a proof, neither of which the audit must take for the real pass."""
    return _depth > 0 or is_proving()


def forbid(reason: str) -> None:
    """Raise `Uncheckable` during a replay, before a side effect that would change the real run."""
    if under_way():
        raise Uncheckable(reason)


def draws() -> tuple[int, ...]:
    """Digests of the states of torch's default RNGs. They change when random numbers are drawn."""
    return (generators.torch_digest(runtime.world.device),)


@dataclass
class Outcome:
    outputs: list[Tensor]
    signature: Signature = frozenset()
    draws: tuple[int, ...] = ()
    # By the name of the parameter or input.
    gradients: dict[str, Tensor] = field(default_factory=dict)


class RecordedCall:
    """Records a call's inputs and reachable state just before it runs, so that it can be replayed afterwards."""

    def __init__(self, module: nn.Module | None, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """`target` is the function being called, where that is not `module` itself."""
        self._module, self._arguments = module, (args, dict(kwargs))
        modules = () if module is None else dict.fromkeys(module.modules())
        self._before = Snapshot(modules, (self._arguments, target), runtime.world.device, exhaustive=True)
        self._tensors = tensors_of(self._before)
        self._names = {} if module is None else {id(param): name for name, param in module.named_parameters()}
        others = [tensor for tensor in self._tensors if not isinstance(tensor, nn.Parameter)]
        # A tensor that the real call changes in place gets another node.
        self._boundary = {tensor.grad_fn for tensor in others}
        self._wanted = {id(tensor): tensor.requires_grad for tensor in self._tensors}
        with torch_private.unobserved():
            self._values = {id(tensor): _Copy(tensor) for tensor in others}
        self._given = {id(tensor) for tensor in tensors_in(self._arguments)}
        self.draws_before = draws()
        # Found by the first eager replay: the rounding of the narrowest dtype, and whether anything is random.
        self.bound, self.is_random = 0.0, False

    def outcome(self, result: Any) -> Outcome:
        outputs = list(tensors_in(result))
        return Outcome(outputs, _signature(_nodes(outputs, self._boundary)), draws())

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Enter this directly after the real call, around all its replays. On exit it restores the run's state."""
        global _depth
        self._copy_weights()
        after = self._before.retaken()
        _depth += 1
        try:
            # An enclosing checkpoint must not count what a replay saves.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                yield
        finally:
            _depth -= 1
            after.restore()

    def _copy_weights(self) -> None:
        params = [tensor for tensor in self._tensors if isinstance(tensor, nn.Parameter)]
        params = [param for param in params if info_of(param) and id(param) in self._names.keys() | self._given]
        infos = [info for param in params if (info := info_of(param))]
        sharded = [info for info in infos if not info.flat.is_unsharded]
        with contextlib.ExitStack() as whole:
            if sharded:
                whole.enter_context(hooks.running(self._module))
                whole.enter_context(unsharded(sharded))
            with torch_private.unobserved():
                self._values |= {id(param): _Copy(raw_data.__get__(param), param) for param in params}

    def eagerly(
        self, function: Callable[..., Any], *, gradients: bool, shake: tuple[int, float] | None = None
    ) -> Outcome:
        """Replay without compilation. `shake` is the seed and size of random relative errors added to the inputs."""
        private: dict[torch.Generator, Tensor] = {}

        def run(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # Ranks replay different numbers of times. `exchange` moves the slices of a sequence.
            if "c10d" in operator.namespace or operator.name() == "truezero::exchange":
                raise Uncheckable("it communicates")
            if (generator := kwargs.get("generator")) is not None:
                private.setdefault(generator, generator.get_state())
                self.is_random = True
            result = operator(*args, **kwargs)
            if isinstance(result, Tensor) and result.is_floating_point() and result.ndim:
                self.bound = max(self.bound, rounding_bound(result.dtype, result.device))
            return result

        try:
            with torch.compiler.set_stance("force_eager"):
                outcome = self._run(function, gradients, shake, torch_private.dispatch_mode(run))
        finally:
            for generator, state in reversed(private.items()):
                generator.set_state(state)
        self.is_random |= outcome.draws != self.draws_before
        return outcome

    def compiled(self, function: Callable[..., Any], *, gradients: bool) -> Outcome:
        try:
            # A backward first compiled without `retain_graph` would later refuse the script's `retain_graph=True`.
            return self._run(function, gradients, None, contextlib.nullcontext(), retain_graph=True)
        except RuntimeError as error:
            if "donated buffers" not in str(error):
                raise
        return self._run(function, gradients, None, contextlib.nullcontext())

    def _run(
        self,
        function: Callable[..., Any],
        gradients: bool,
        shake: tuple[int, float] | None,
        mode: Any,
        retain_graph: bool = False,
    ) -> Outcome:
        leaves: dict[str, Tensor] = {}
        stand_ins: dict[int, Tensor] = {}
        for position, (key, values) in enumerate(self._values.items()):
            leaf, stand_ins[key] = values.stand_in(self._wanted[key], shake and (shake[0] + position, shake[1]))
            if leaf.requires_grad:
                leaves[self._names.get(key, f"input {len(leaves)}")] = leaf
        boundary = {tensor.grad_fn for tensor in stand_ins.values()}
        self._before.restore(stand_ins)
        args, kwargs = substituted(self._arguments, stand_ins)
        with mode:
            outputs = list(tensors_in(function(*args, **kwargs)))
        nodes = _nodes(outputs, boundary)
        outcome = Outcome([output.detach() for output in outputs], _signature(nodes), draws())
        roots = [output for output in outputs if output.requires_grad]
        if gradients and roots and leaves:
            seeds = [_noise(root, position) / 16 for position, root in enumerate(roots)]
            if shake:
                seeds = [_shaken(seed, *shake) for seed in seeds]
            inputs = _inputs_for_backward(nodes, leaves.values())
            with mode, torch.autocast(roots[0].device.type, enabled=False):
                torch.autograd.backward(roots, seeds, retain_graph=retain_graph, inputs=inputs)
            for name, leaf in leaves.items():
                outcome.gradients[name] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()
        return outcome


class _Copy:
    """A copy of a tensor, from which replays make their inputs. These keep its strides, to avoid a recompilation."""

    def __init__(self, tensor: Tensor, param: nn.Parameter | None = None) -> None:
        self._param, self._layout = param, (tensor.shape, tensor.stride())
        span = 1 + sum((size - 1) * stride for size, stride in zip(*self._layout, strict=True))
        self._is_dense = tensor.is_contiguous()
        self._values = tensor.detach().clone() if self._is_dense else tensor.detach().as_strided((span,), (1,)).clone()

    def stand_in(self, requires_grad: bool, shake: tuple[int, float] | None) -> tuple[Tensor, Tensor]:
        """A leaf that collects the gradient, and the tensor to use, which may be changed in place."""
        if self._param is not None:
            leaf: Tensor = nn.Parameter(self._values, requires_grad)
            leaf.__class__ = plain_class(self._param)
            vars(leaf).update(vars(self._param))
            return leaf, leaf
        leaf = (_shaken(self._values, *shake) if shake else self._values).detach().requires_grad_(requires_grad)
        with torch.enable_grad():
            return leaf, leaf.clone() if self._is_dense else leaf.clone().as_strided(*self._layout)


def _noise(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.rand(like.shape, generator=generator, device=like.device).mul_(2).sub_(1).to(like.dtype)


def _shaken(values: Tensor, seed: int, size: float) -> Tensor:
    """Add random relative errors. Whole numbers are left alone: they are masks or positions, and were never rounded."""
    if not values.is_floating_point():
        return values
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return torch.where(wide == wide.round(), wide, wide * (1 + size * _noise(wide, 1000 + seed))).to(values.dtype)


def _nodes(outputs: Iterable[Tensor], boundary: Collection[Any]) -> set[Any]:
    return {node for node in reachable(nodes_of(outputs), stop=boundary.__contains__) if node not in boundary}


def _signature(nodes: Iterable[Any]) -> Signature:
    return frozenset(Counter(type(node) for node in nodes if not hasattr(node, "variable")).items())


def _inputs_for_backward(nodes: Collection[Any], leaves: Collection[Tensor]) -> list[Tensor] | None:
    """`inputs` for a replay's backward, if it would reach the real graph. Else None, as reentrant checkpoints need."""
    ours = set(map(id, leaves))
    escapes = any(id(node.variable) not in ours for node in nodes if hasattr(node, "variable"))
    return list(leaves) if escapes else None
