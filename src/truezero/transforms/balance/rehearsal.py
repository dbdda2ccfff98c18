"""The proof's two passes for `balance_tokens`, which need no other rank.

The transformed pass runs the rows as a host would: in another order, in a wider batch, and beside a stranger's row.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truezero.transforms.balance.conditions import Conditions
from truezero.transforms.balance.inputs import RowInputs
from truezero.transforms.base.model_parts import ModelParts
from truezero.transforms.base.probe import first_of, with_first
from truezero.transforms.base.transform import Switch


class Rehearsal:
    """Stands in for the decoder's `forward` in one proof."""

    def __init__(self, forward: Callable[..., Any], parts: ModelParts, switch: Switch, conditions: Conditions) -> None:
        self._forward, self._parts, self._switch, self._conditions = forward, parts, switch, conditions
        # The decoder's state after the plain pass.
        self._state: int | None = None
        # The rows and the length of the hosted batch.
        self._shape = 0, 0
        # While the proof looks at a module's output: the dimension of its rows, and the stranger's row.
        self._hidden: tuple[int, Tensor] | None = None

    def __call__(self, **arguments: Any) -> Tensor:
        inputs = RowInputs.of(arguments, self._parts.config)
        if not self._switch.is_on:
            result = self._forward(**inputs.as_arguments(inputs.tensors))[0]
            self._state = self._conditions.digest()
            return result
        rows, length = inputs.shape
        self._shape = rows + 1, 2 * length
        strangers = {
            name: each[:1, -1:].detach().repeat_interleave(2 * length, 1) for name, each in inputs.tensors.items()
        }
        hosted = {name: _hosted(each, strangers[name]) for name, each in inputs.tensors.items()}
        with contextlib.ExitStack() as hooks:
            for module in (*self._parts.blocks, self._parts.decoder.get_input_embeddings()):
                # The proof's own hook runs between these two, and sees the rows as the plain pass has them.
                hooks.enter_context(nn.Module.register_forward_hook(module, self._show, prepend=True))
                hooks.enter_context(nn.Module.register_forward_hook(module, self._put_back))
            result = self._forward(**inputs.as_arguments(hosted))[0]
        if self._conditions.digest() != self._state:
            raise ValueError("the decoder keeps something from its batch, which would have other ranks' rows")
        return _own(result)

    def _show(self, module: nn.Module, args: Any, output: Any) -> Any:
        first = first_of(output)
        dims = [dim for dim in range(getattr(first, "ndim", 0)) if first.shape[dim : dim + 2] == self._shape]
        if not dims:
            return None
        by_row = first.movedim((dims[0], dims[0] + 1), (0, 1))
        self._hidden = dims[0], by_row[:1].detach()
        return with_first(output, _own(by_row).movedim((0, 1), (dims[0], dims[0] + 1)))

    def _put_back(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._hidden is None:
            return None
        (dim, stranger), self._hidden = self._hidden, None
        by_row = first_of(output).movedim((dim, dim + 1), (0, 1))
        return with_first(output, _hosted(by_row, stranger).movedim((0, 1), (dim, dim + 1)))


def _hosted(own: Tensor, stranger: Tensor) -> Tensor:
    return torch.cat([stranger, torch.cat([own.flip(0), torch.zeros_like(own)], 1)])


def _own(hosted: Tensor) -> Tensor:
    return hosted[1:, : hosted.shape[1] // 2].flip(0)
