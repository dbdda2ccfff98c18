"""Runs a computation that treats each token alone on a few tokens at a time, and again in backward.

Only the inputs are saved. Compared with one of torch's checkpoints for each tile, results go straight to their place,
and the weights' gradients are summed in fp32, so that a hundred tiles round no more than one product does.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from truezero import torch_private
from truezero.errors import UsageError
from truezero.parallel import repeated
from truezero.parallel.randomness import RandomState
from truezero.parallel.repeated import plain_graph, weights_of
from truezero.parallel.script_hooks import has_inner_hooks


def in_tiles(module: nn.Module, function: Callable[..., Tensor], inputs: Sequence[Tensor], dim: int, size: int) -> Any:
    """`function(*inputs)`, with all inputs cut along `dim`. It computes with the weights of `module`.

    The tiles' results are joined along `dim`, or summed if they are scalars.
    """
    if inputs[0].shape[dim] <= size:
        return function(*(each.contiguous() for each in inputs))
    if not torch.compiler.is_compiling():
        if not has_inner_hooks(module):  # A hook may want gradients of what it sees.
            return repeated.apply(Tiles(module, function, inputs[0].device, dim, size), inputs)
        function = _flags_set(_mode_flags(module))(function)
    results = checkpointed_tiles(function, [each.split(size, dim) for each in inputs])
    return torch.cat(results, dim) if results[0].ndim else torch.stack(results).sum()


def checkpointed_tiles(function: Callable[..., Any], pieces: Sequence[Sequence[Any]]) -> list[Any]:
    """For a function that may use any weights, or that is being compiled. `pieces` has each argument's tiles."""
    tiles = zip(*pieces, strict=True)
    return [torch.utils.checkpoint.checkpoint(function, *tile, use_reentrant=False) for tile in tiles]


class Tiles:
    """One tiled computation, with what is needed to repeat it: the random state, autocast's and the module's flags."""

    def __init__(
        self, module: nn.Module, function: Callable[..., Tensor], device: torch.device, dim: int, size: int
    ) -> None:
        self.module, self.function, self._dim, self.size = module, function, dim, size
        with torch_private.subclasses_off():
            self.params = self.watched = [param for param in module.parameters() if param.requires_grad]
        # To compute with in place of `params`, which may have been updated since.
        self.old_values: list[Tensor] | None = None
        self._random, self._flags = RandomState(device), _mode_flags(module)
        self._autocast = device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    @contextlib.contextmanager
    def as_at_first(self) -> Iterator[None]:
        with self._random.replayed(), _flags_set(self._flags):
            yield

    def keep_present_values(self) -> None:
        with weights_of(self.module), torch_private.unobserved():
            self.old_values = [param.clone() for param in self.params]

    def compute(self, inputs: Sequence[Tensor]) -> Tensor:
        """The result, with no graph."""
        joined, summands = None, []
        stand_ins = dict(zip(self.params, self.old_values or (), strict=False))
        with weights_of(self.module), _swapped(self.module, stand_ins), torch.no_grad():
            for start, length in self._spans(inputs[0]):
                result = self._run([each.narrow(self._dim, start, length) for each in inputs])
                if not result.ndim:
                    summands.append(result)
                    continue
                if joined is None:
                    shape = (*result.shape[: self._dim], inputs[0].shape[self._dim], *result.shape[self._dim + 1 :])
                    joined = result.new_empty(shape)
                joined.narrow(self._dim, start, length).copy_(result)
        return torch.stack(summands).sum() if joined is None else joined

    def gradients(self, inputs: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor) -> list[Tensor | None]:
        """For each input and then each of `params`."""
        if torch.is_grad_enabled():
            raise UsageError(
                "chunked_loss and tiled_mlp have no second derivatives, which create_graph=True asks for. "
                "Set both to false, and compute the loss without reading logits that came with `labels`."
            )
        # An alias of a weight that outlived this block would be watched for writes, which waits for the device.
        with weights_of(self.module), self.as_at_first():
            return self._gradients(inputs, wanted, gradient)

    def _gradients(self, inputs: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor) -> list[Tensor | None]:
        of_inputs = [torch.zeros_like(each) if wants else None for each, wants in zip(inputs, wanted, strict=True)]
        leaves = [Tensor.detach(each).requires_grad_() for each in self.old_values or self.params]
        sums: dict[int, Tensor] = {}
        for start, length in self._spans(inputs[0]):
            tiles = [each.narrow(self._dim, start, length).detach() for each in inputs]
            with _swapped(self.module, dict(zip(self.params, leaves, strict=True))), plain_graph():
                result = self._run([tile.requires_grad_(wants) for tile, wants in zip(tiles, wanted, strict=True)])
            if result.requires_grad:
                result.backward(gradient.narrow(self._dim, start, length) if result.ndim else gradient)
            for tile, whole in zip(tiles, of_inputs, strict=True):
                if whole is not None and tile.grad is not None:
                    whole.narrow(self._dim, start, length).copy_(tile.grad)
            _move_gradients(leaves, sums)
        of_params = [sums.pop(at).to(param.dtype) if at in sums else None for at, param in enumerate(self.params)]
        return [*of_inputs, *of_params]

    def _run(self, tiles: list[Tensor]) -> Tensor:
        with torch.autocast(*self._autocast, cache_enabled=False):
            return self.function(*(tile.contiguous() for tile in tiles))

    def _spans(self, like: Tensor) -> list[tuple[int, int]]:
        total = like.shape[self._dim]
        return [(start, min(self.size, total - start)) for start in range(0, total, self.size)]


def _mode_flags(module: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    """Such as `training` and which adapters are on. A script may change them before backward."""
    return {
        inner: {name: value for name, value in vars(inner).items() if isinstance(value, bool | str | list)}
        for inner in module.modules()
    }


@contextlib.contextmanager
def _flags_set(flags: dict[nn.Module, dict[str, Any]]) -> Iterator[None]:
    present = {module: {name: vars(module).get(name) for name in then} for module, then in flags.items()}
    try:
        for module, then in flags.items():
            vars(module).update(then)
        yield
    finally:
        for module, now in present.items():
            vars(module).update(now)


def _move_gradients(leaves: list[Tensor], sums: dict[int, Tensor]) -> None:
    for at, leaf in enumerate(leaves):
        if leaf.grad is not None:
            wide = torch.promote_types(leaf.dtype, torch.float32)
            sums[at], leaf.grad = sums[at].add_(leaf.grad) if at in sums else leaf.grad.to(wide), None


@contextlib.contextmanager
def _swapped(module: nn.Module, stand_ins: Mapping[Any, Tensor]) -> Iterator[None]:
    """A partial gradient must not reach the parameter's hooks, which expect to see the whole gradient once."""
    tables = [torch_private.parameter_table(each) for each in module.modules()]
    before = [dict(table) for table in tables]
    for table in tables:
        table.update({name: stand_ins[param] for name, param in table.items() if param in stand_ins})
    try:
        yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            table.update(entries)
