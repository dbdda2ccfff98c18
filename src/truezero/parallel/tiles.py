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
from truezero.execution.runtime import info_of
from truezero.intercept.gather_on_use import unsharded
from truezero.parallel.randomness import RandomState


def in_tiles(module: nn.Module, function: Callable[..., Tensor], inputs: Sequence[Tensor], dim: int, size: int) -> Any:
    """`function(*inputs)`, with all inputs cut along `dim`. It computes with the weights of `module`.

    The tiles' results are joined along `dim`, or summed if they are scalars.
    """
    if inputs[0].shape[dim] <= size:
        return function(*(each.contiguous() for each in inputs))
    if not torch.compiler.is_compiling():
        if not has_foreign_hooks(module):  # A hook may want gradients of what it sees.
            return _apply(Tiles(module, function, inputs[0].device, dim, size), inputs)
        function = _flags_set(_mode_flags(module))(function)
    results = checkpointed_tiles(function, [each.split(size, dim) for each in inputs])
    return torch.cat(results, dim) if results[0].ndim else torch.stack(results).sum()


def checkpointed_tiles(function: Callable[..., Any], pieces: Sequence[Sequence[Any]]) -> list[Any]:
    """For a function that may use any weights, or that is being compiled. `pieces` has each argument's tiles."""
    tiles = zip(*pieces, strict=True)
    return [torch.utils.checkpoint.checkpoint(function, *tile, use_reentrant=False) for tile in tiles]


def has_foreign_hooks(module: nn.Module) -> bool:
    """Whether the script has hooked a module inside this one."""
    tables = (table for inner in module.modules() if inner is not module for table in torch_private.hooks_of(inner))
    return any(not is_ours(hook) for table in tables for hook in table.values())


def is_ours(hook: Callable[..., Any]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("truezero.")


class Tiles:
    """One tiled computation, with what is needed to repeat it: the random state, autocast's and the module's flags."""

    def __init__(
        self, module: nn.Module, function: Callable[..., Tensor], device: torch.device, dim: int, size: int
    ) -> None:
        self.module, self.function, self._dim, self.size = module, function, dim, size
        with torch_private.subclasses_off():
            self.params = [param for param in module.parameters() if param.requires_grad]
        # To compute with in place of `params`, which may have been updated since.
        self.old_values: list[Tensor] | None = None
        self._random, self._flags = RandomState(device), _mode_flags(module)
        self._autocast = device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    @contextlib.contextmanager
    def as_at_first(self) -> Iterator[None]:
        with self._random.replayed(), _flags_set(self._flags):
            yield

    def keep_present_values(self) -> None:
        with self._unsharded(), torch_private.unobserved():
            self.old_values = [param.clone() for param in self.params]

    def compute(self, inputs: Sequence[Tensor]) -> Tensor:
        """The result, with no graph."""
        joined, summands = None, []
        stand_ins = dict(zip(self.params, self.old_values or (), strict=False))
        with self._unsharded(), _swapped(self.module, stand_ins), torch.no_grad():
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
        with self._unsharded(), self.as_at_first():
            return self._gradients(inputs, wanted, gradient)

    def _gradients(self, inputs: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor) -> list[Tensor | None]:
        of_inputs = [torch.zeros_like(each) if wants else None for each, wants in zip(inputs, wanted, strict=True)]
        leaves = [Tensor.detach(each).requires_grad_() for each in self.old_values or self.params]
        sums: dict[int, Tensor] = {}
        for start, length in self._spans(inputs[0]):
            tiles = [each.narrow(self._dim, start, length).detach() for each in inputs]
            with _swapped(self.module, dict(zip(self.params, leaves, strict=True))), _plain_graph():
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

    def _unsharded(self) -> contextlib.AbstractContextManager[None]:
        """Once for all tiles. A layer that is a unit of its own would be gathered for each."""
        return unsharded([info for param in self.module.parameters() if (info := info_of(param))])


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
    """A tile's gradient must not reach the parameter's hooks, which expect to see the whole gradient once."""
    tables = [torch_private.parameter_table(each) for each in module.modules()]
    before = [dict(table) for table in tables]
    for table in tables:
        table.update({name: stand_ins[param] for name, param in table.items() if param in stand_ins})
    try:
        yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            table.update(entries)


@contextlib.contextmanager
def _plain_graph() -> Iterator[None]:
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        yield


@torch_private.never_compiled
def _apply(tiles: Tiles, inputs: Sequence[Tensor]) -> Tensor:
    if not torch.is_grad_enabled() or not (tiles.params or any(each.requires_grad for each in inputs)):
        return tiles.compute(inputs)
    anchor = torch.empty(0, device=inputs[0].device, requires_grad=True)
    return _Tiled.apply(tiles, _Save.apply(anchor, *(each.detach() for each in inputs)), *inputs, *tiles.params)


class _Save(torch.autograd.Function):
    """Saves the inputs before the tiles run. An outer checkpoint's recomputation stops at the last saved tensor, so
    it need not run a block's MLP, which is then computed twice and not three times."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: Tiles, saver: Tensor, *tensors: Tensor) -> Tensor:
        ctx.tiles, ctx.saver, ctx.versions = tiles, saver.grad_fn, list(map(torch_private.version_of, tiles.params))
        return tiles.compute(tensors[: len(tensors) - len(tiles.params)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saver.saved_tensors
        if ctx.versions != list(map(torch_private.version_of, ctx.tiles.params)):
            raise UsageError(
                f"The weights of a {type(ctx.tiles.module).__name__} have been modified by an inplace operation since "
                "the forward pass. Run backward before the step or edit that changes them."
            )
        return None, None, *ctx.tiles.gradients(inputs, ctx.needs_input_grad[2 : 2 + len(inputs)], gradient)
