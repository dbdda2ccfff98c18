"""The token layout of sequence parallelism: each rank of a group computes one span of every row."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from truezero.core.runtime import runtime
from truezero.generators import OwnRandomNumbers
from truezero.transforms.layout.token_layout import Attention, TokenLayout
from truezero.transforms.sequence.attention import attend_to_own_heads
from truezero.transforms.sequence.exchange import Cut, even_bounds, exchange
from truezero.transforms.sequence.groups import groups


@dataclasses.dataclass(frozen=True)
class Slices(TokenLayout):
    """The ranks' gradients add up to that of the sum of their losses, as each exchange has its transpose as backward.

    Where every rank has the whole loss, a slice's gradient is therefore the true one times the number of ranks.
    """

    setting = "sequence_parallel"

    ranks: tuple[int, ...]
    # This rank's place among them.
    place: int
    rows: int
    # The rank at place i has the tokens from `bounds[i]` to `bounds[i + 1]`.
    bounds: tuple[int, ...]
    # False under Ulysses, where each rank has a share of the loss, and a whole tensor gets that share's gradient.
    has_whole_loss: bool

    @classmethod
    def even(cls, ranks: tuple[int, ...], rows: int, length: int, *, has_whole_loss: bool = True) -> "Slices":
        return cls(ranks, ranks.index(runtime.world.rank), rows, even_bounds(length, len(ranks)), has_whole_loss)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.bounds[-1]

    @property
    def local_shape(self) -> tuple[int, int]:
        return self.rows, self.bounds[self.place + 1] - self.bounds[self.place]

    @property
    def is_chosen_by_script(self) -> bool:
        return not self.has_whole_loss

    def select(self, whole: Tensor, dim: int) -> Tensor:
        if self.has_whole_loss and whole.requires_grad and torch.is_grad_enabled():
            return _Select.apply(whole, self, dim)
        return whole.narrow(dim, self.bounds[self.place], self.local_shape[1])

    def restore(self, local: Tensor, dim: int, what: str) -> Tensor:
        everything = Cut.everything(dim, self.local_shape[1], len(self.ranks))
        return exchange([local], [everything], [Cut.at(dim, self.bounds)], self.ranks, what)[0]

    def restore_backward(self, gradient: Tensor, dim: int) -> Tensor:
        own = Cut.everything(dim, self.local_shape[1], len(self.ranks))
        return exchange([gradient], [Cut.at(dim, self.bounds)], [own], self.ranks, "the gradient of hidden states")[0]

    def attend(self, attention: Attention, /, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return attend_to_own_heads(attention, Cut.at(1, self.bounds), self.ranks, self.place, *args, **kwargs), None

    def sum(self, value: Tensor, what: str) -> Tensor:
        everything = Cut.everything(0, value.numel(), len(self.ranks))
        return exchange([value.reshape(-1)], [everything], [everything], self.ranks, what)[0].view(value.shape)

    def from_each_rank(self, value: Any, what: str) -> list[Any]:
        return groups.meet(self.ranks, f"comparing {what} for sequence_parallel", value)

    @contextlib.contextmanager
    def computing(self, name: str) -> Iterator[None]:
        """The ranks have one random state, so without numbers of its own each slice would get the same dropout mask."""
        outer, groups.computing = groups.computing, name
        try:
            with OwnRandomNumbers(runtime.world.device, self.place):
                yield
        finally:
            groups.computing = outer


class _Select(torch.autograd.Function):
    """Backward gathers the slices' gradients. Padding with zeros would have the same sum over the group, but a hook
    on the whole tensor, or on anything before it, would see one slice's part."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, slices: Slices, dim: int) -> Tensor:
        ctx.slices, ctx.dim = slices, dim
        return whole.narrow(dim, slices.bounds[slices.place], slices.local_shape[1]).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        slices = ctx.slices
        return slices.restore(gradient / len(slices.ranks), ctx.dim, "the gradient of a slice"), None, None
