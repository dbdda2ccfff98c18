"""Runs a computation that treats each token alone on a few tokens at a time, and again in backward.

Only the inputs are saved. Compared with one of torch's checkpoints for each tile, results go straight to their place,
and the weights' gradients are summed in fp32, so that a hundred tiles round no more than one product does.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from truezero import torch_private
from truezero.errors import UsageError
from truezero.transforms.base import recomputation
from truezero.transforms.base.module_state import ModuleState
from truezero.transforms.base.recomputation import plain_graph, weights_of

# In elements. An edit of a larger buffer between forward and backward is an error, as for a weight.
_LARGEST_COPY = 1 << 19


def in_tiles(
    module: nn.Module, function: Callable[..., Tensor], inputs: Sequence[Tensor], dim: int, size: int, uses: Any = None
) -> Any:
    """`function(*inputs)`, with all inputs cut along `dim`. It computes with the weights of `module`.

    The tiles' results are joined along `dim`, or summed if they are scalars. `uses` is any further code of the
    script's that `function` calls, such as a loss.
    """
    if inputs[0].shape[dim] <= size:
        return function(*(each.contiguous() for each in inputs))
    if not torch.compiler.is_compiling():
        return recomputation.apply(Tiles(module, function, inputs[0].device, dim, size, uses), inputs)
    results = checkpointed_tiles(function, [each.split(size, dim) for each in inputs])
    return torch.cat(results, dim) if results[0].ndim else torch.stack(results).sum()


def checkpointed_tiles(function: Callable[..., Any], pieces: Sequence[Sequence[Any]]) -> list[Any]:
    """For a function that may use any weights, or that is being compiled. `pieces` has each argument's tiles."""
    tiles = zip(*pieces, strict=True)
    return [torch.utils.checkpoint.checkpoint(function, *tile, use_reentrant=False) for tile in tiles]


class Tiles:
    """One tiled computation, and the `ModuleState` in which backward repeats it."""

    def __init__(
        self,
        module: nn.Module,
        function: Callable[..., Tensor],
        device: torch.device,
        dim: int,
        size: int,
        uses: Any = None,
    ) -> None:
        self.module, self.function, self._dim, self.size = module, function, dim, size
        with torch_private.subclasses_off():
            self.params = [param for param in module.parameters() if param.requires_grad]
        # To compute with in place of `params`, which may have been updated since.
        self.old_values: list[Tensor] | None = None
        self._state = ModuleState(module, device, uses)
        # A script may edit a buffer in place before backward, as it does with a router's bias.
        constants = self._state.constants() if torch.is_grad_enabled() else []
        self._copies = {each: each.clone() for each in constants if each.numel() <= _LARGEST_COPY}
        self.watched: list[Tensor] = [*self.params, *(each for each in constants if each not in self._copies)]

    def as_at_first(self) -> contextlib.AbstractContextManager[None]:
        return self._state.replayed(self._copies | dict(zip(self.params, self.old_values or (), strict=False)))

    def keep_present_values(self) -> None:
        with weights_of(self.module), torch_private.unobserved():
            self.old_values = [param.clone() for param in self.params]

    def compute(self, inputs: Sequence[Tensor]) -> Tensor:
        """The result, with no graph."""
        joined, summands = None, []
        with weights_of(self.module), torch.no_grad():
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
        with weights_of(self.module):
            return self._gradients(inputs, wanted, gradient)

    def _gradients(self, inputs: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor) -> list[Tensor | None]:
        of_inputs = [torch.zeros_like(each) if wants else None for each, wants in zip(inputs, wanted, strict=True)]
        leaves = [Tensor.detach(each).requires_grad_() for each in self.old_values or self.params]
        sums: dict[int, Tensor] = {}
        # A partial gradient must not reach a parameter's hooks, which expect to see the whole gradient once.
        with self._state.replayed(self._copies | dict(zip(self.params, leaves, strict=True))):
            for start, length in self._spans(inputs[0]):
                tiles = [each.narrow(self._dim, start, length).detach() for each in inputs]
                with plain_graph():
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
        with self._state.autocast():
            return self.function(*(tile.contiguous() for tile in tiles))

    def _spans(self, like: Tensor) -> list[tuple[int, int]]:
        total = like.shape[self._dim]
        return [(start, min(self.size, total - start)) for start in range(0, total, self.size)]


def _move_gradients(leaves: list[Tensor], sums: dict[int, Tensor]) -> None:
    for at, leaf in enumerate(leaves):
        if leaf.grad is not None:
            wide = torch.promote_types(leaf.dtype, torch.float32)
            sums[at], leaf.grad = sums[at].add_(leaf.grad) if at in sums else leaf.grad.to(wide), None
