"""The result of a deferred head: it holds the hidden states, and computes logits only if they are read."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truezero import torch_private
from truezero.transforms.base.deferred import Deferred, Operation
from truezero.transforms.layout.token_layout import LocalTokens
from truezero.transforms.tiles import Tiles

# In bytes. Hidden states up to this size are gathered at once, so that one rank of a group can read logits alone.
_MOST_GATHERED = 1 << 30

Gradients = Callable[[Tensor, Sequence[bool]], Sequence[Tensor | None]]


class Logits(Deferred):
    """Scales and soft caps give new `Logits`. The chunked loss starts from `hidden`, and needs the values of none."""

    hidden: Tensor
    # From hidden states to these logits.
    tiles: Tiles
    # The logits of one token, for their width and dtype.
    sample: Tensor
    # All that the running forward pass has made, each from the one before. None once it has ended.
    deferred: "list[Logits] | None"
    # Shared by one call of the head and all that is made from it: not empty if the script wants a gradient of theirs.
    _watchers: list[bool]
    # Called when their values are computed after all.
    on_read: Callable[[], None]

    @staticmethod
    def of(
        hidden: Tensor, tiles: Tiles, sample: Tensor, deferred: "list[Logits]", on_read: Callable[[], None]
    ) -> "Logits":
        def gradients(gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
            return tiles.gradients([_plain(hidden)], wanted[:1], gradient)

        source = hidden.whole() if isinstance(hidden, Deferred) and not hidden.is_untouched else hidden
        made = _new_logits(hidden, tiles, sample, deferred, [], gradients, [source, *tiles.params])
        made.on_read = on_read
        return made

    def compute(self) -> Tensor:
        self.on_read()
        return _values(self.tiles, self.hidden)

    def then(self, operation: Operation) -> Tensor | None:
        if self.deferred is None:
            return None
        before, hidden = self.tiles, self.hidden
        tiles = copy.copy(before)
        tiles.function = lambda states: operation(before.function(states))

        def gradients(gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
            return [_gradient_of(operation, _values(before, hidden), gradient)]

        made = _new_logits(hidden, tiles, operation(self.sample), self.deferred, self._watchers, gradients, [self])
        made.on_read = self.on_read
        return made

    def watch_gradient(self) -> bool:
        self._watchers.append(True)
        return True

    def behind(self, loss: Tensor, of_whole: Operation) -> Tensor:
        """`loss`, which was computed in chunks. If by its backward the script has asked for the gradient of these
        logits, that goes through the whole logits and `of_whole` instead."""
        tiles, hidden, watchers = self.tiles, self.hidden, self._watchers

        def gradients(gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
            is_watched = bool(watchers)
            if isinstance(hidden, LocalTokens):
                is_watched = hidden.layouts.on_any_rank(is_watched, "the hooks on the logits")
            if not is_watched:
                return gradient, None
            return None, _gradient_of(of_whole, _values(tiles, hidden), gradient)

        return _Node.apply(loss.clone, gradients, loss, self)

    def prepare_for_reading(self) -> None:
        """Scripts read logits after the step, to report an accuracy, and on one rank only."""
        self.tiles = copy.copy(self.tiles)  # The graph must not keep the weights' copy alive.
        self.tiles.keep_present_values()
        if isinstance(self.hidden, LocalTokens) and self.hidden.numel() * self.hidden.dtype.itemsize <= _MOST_GATHERED:
            self.hidden.plain_values()


def _new_logits(
    hidden: Tensor,
    tiles: Tiles,
    sample: Tensor,
    deferred: list[Logits],
    watchers: list[bool],
    gradients: Gradients,
    inputs: list[Tensor],
) -> Logits:
    shape = (*hidden.shape[:2], *sample.shape[2:])
    made = _Node.apply(lambda: Logits.like(shape, sample.dtype, sample.device), gradients, *inputs)
    made.hidden, made.tiles, made.sample, made.deferred, made._watchers = hidden, tiles, sample, deferred, watchers
    deferred.append(made)
    return made


class _Node(torch.autograd.Function):
    """A node whose forward and backward are closures. Usually no gradient reaches the logits, and it does nothing."""

    @staticmethod
    def forward(ctx: Any, result: Callable[[], Tensor], gradients: Gradients, *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradients = gradients
        return result()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        if not torch_private.keeps_graph():  # A script that keeps the loss must not keep the hidden states.
            ctx.gradients = _freed
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *gradients(gradient, ctx.needs_input_grad[2:])


def _freed(*args: Any) -> Any:
    raise RuntimeError("Trying to backward through the graph a second time. Pass retain_graph=True the first time.")


def _plain(hidden: Tensor) -> Tensor:
    return hidden.plain_values() if isinstance(hidden, Deferred) else hidden


def _values(tiles: Tiles, hidden: Tensor) -> Tensor:
    with tiles.as_at_first():
        return tiles.compute([_plain(hidden)])


def _gradient_of(operation: Operation, values: Tensor, gradient: Tensor) -> Tensor:
    with torch.enable_grad():
        result = operation(values.requires_grad_())
    return torch.autograd.grad(result, values, gradient)[0]
