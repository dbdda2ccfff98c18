"""Which of a batch's tokens this rank computes, and how they reach attention and come back.

The model's own code makes its masks and positions from the whole `[rows, tokens]` batch. A layout then selects the
local tokens for each block. Between the blocks they travel as `LocalTokens`, which have the whole shape.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.errors import UsageError
from truezero.transforms.base.deferred import Deferred, Operation

# The keyword under which the `Layouts` travel with the model's `**kwargs`, from the decoder down to the attention
# function. So a checkpoint's recomputation finds them, and other models, vision towers and generation never do.
KEYWORD = "truezero_layouts"

# As in transformers: `(module, query, key, value, mask, **options)` gives the result and the attention weights.
Attention = Callable[..., tuple[Tensor, Any]]


class TokenLayout(abc.ABC):
    """One rearrangement of one batch's tokens. It is made for a forward pass, and never changes.

    In every method `dim` is the dimension that runs over the tokens. Rows are the one before it, and may be broadcast
    or absent, as in `position_ids`. `select`, `restore` and `attend` must be differentiable, and compiled blocks trace
    them. Where layouts are stacked, one's "whole" is the local result of the one before it.
    """

    # The config's key that asks for it, for messages.
    setting: ClassVar[str]
    # Whether it leaves work out, and does not only move it. And whether one local token may stand for several.
    is_compact: ClassVar[bool] = False
    shares_tokens = False

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """The rows and tokens of the batch that the layout is given."""

    @property
    @abc.abstractmethod
    def local_shape(self) -> tuple[int, int]:
        """The rows and tokens that this rank computes."""

    @property
    def is_chosen_by_script(self) -> bool:
        """Whether the script itself divides the tokens in this way, so that its hooks expect the local ones."""
        return False

    @abc.abstractmethod
    def select(self, whole: Tensor, dim: int) -> Tensor:
        """The local tokens of a tensor. In backward, `whole` gets the gradient of one process."""

    @abc.abstractmethod
    def restore(self, local: Tensor, dim: int, what: str) -> Tensor:
        """The whole tensor, from its local tokens. `what` names it in errors."""

    @abc.abstractmethod
    def restore_backward(self, gradient: Tensor, dim: int) -> Tensor:
        """The backward of `restore`, for a tensor that was restored with no graph."""

    @abc.abstractmethod
    def attend(
        self, attention: Attention, module: Any, query: Tensor, key: Tensor, value: Tensor, /, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Any]:
        """`attention` for the local tokens, `[rows, heads, tokens, head size]`. Masks and positions are whole."""

    def for_block(self, name: str, arguments: dict[str, Any]) -> "TokenLayout":
        """The layout to use inside one block, given its whole arguments. This is never compiled."""
        return self

    def sum(self, value: Tensor, what: str) -> Tensor:
        """A sum over the whole batch's tokens, from this rank's sum over its local ones."""
        return value

    def from_each_rank(self, value: Any, what: str) -> list[Any]:
        """A small host value of every rank that shares this batch's work, for decisions that they must take alike."""
        return [value]

    def computing(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Surrounds the work of one named module on the local tokens."""
        return contextlib.nullcontext()


class Layouts(NamedTuple):
    """The layouts of one forward pass, applied first to last, and what a recomputation must know of that pass."""

    stack: tuple[TokenLayout, ...]
    # The names of the modules that compute the whole batch, and of those whose inputs and outputs the script sees.
    whole_modules: frozenset[str] = frozenset()
    watched_modules: frozenset[str] = frozenset()
    # Inside a block: the whole values of the arguments that it got local tokens of.
    whole_arguments: tuple[tuple[str, Any], ...] = ()

    @property
    def shape(self) -> tuple[int, int]:
        return self.stack[0].shape

    @property
    def local_shape(self) -> tuple[int, int]:
        return self.stack[-1].local_shape

    @property
    def shares_tokens(self) -> bool:
        return any(layout.shares_tokens for layout in self.stack)

    def select(self, whole: Tensor, dim: int) -> Tensor:
        if isinstance(whole, LocalTokens):
            if whole.is_untouched and whole.along == dim and whole.layouts.stack == self.stack:
                whole.is_bypassed = True
                return whole.local
            whole.is_bypassed |= self.shares_tokens  # One row would get the gradient of all.
            return rows_moved(self.select, whole.whole(), dim, whole.rows_dim)
        for layout in self.stack:
            whole = layout.select(whole, dim)
        return whole

    def restore(self, local: Tensor, dim: int, what: str) -> Tensor:
        for layout in reversed(self.stack):
            local = layout.restore(local, dim, what)
        return local

    @torch_private.never_compiled
    def as_whole(self, local: Tensor, dim: int) -> "LocalTokens":
        """As `restore`, but only if something reads the values."""
        return _AsWhole.apply(local, self._replace(whole_arguments=()), dim)

    def with_whole_arguments(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keywords that a block has passed on, with positions and the like whole again."""
        return kwargs | {name: value for name, value in self.whole_arguments if name in kwargs}

    def attend(self, attention: Attention, module: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        for layout in self.stack:
            attention = functools.partial(layout.attend, attention)
        return attention(module, *args, **self.with_whole_arguments(kwargs))

    def sum(self, value: Tensor, what: str) -> Tensor:
        for layout in reversed(self.stack):
            value = layout.sum(value, what)
        return value

    def on_any_rank(self, is_true: bool, what: str) -> bool:
        for layout in self.stack:
            is_true = any(layout.from_each_rank(is_true, what))
        return is_true

    @contextlib.contextmanager
    def computing(self, name: str) -> Iterator[None]:
        with contextlib.ExitStack() as contexts:
            for layout in self.stack:
                contexts.enter_context(layout.computing(name))
            yield


class LocalTokens(Deferred):
    """What the model's code between the blocks sees: the whole shape, and the values of the local tokens only.

    Reading its values restores the whole tensor, which may be a collective. The next block then selects from that
    tensor, so that it sees any change to it, and a hook on it sees the whole gradient.
    """

    local: Tensor
    layouts: Layouts
    # The dimensions that run over the tokens and over the rows.
    along: int
    rows_dim: int
    # Whether a module has computed with `local`, so that its gradient will not pass through the whole tensor.
    is_bypassed = False

    @property
    def is_untouched(self) -> bool:
        """Whether `local` may be used. A reentrant checkpoint attaches its graph to this wrapper and not to `local`."""
        with torch_private.subclasses_off():
            return super().is_untouched and (self.local.requires_grad or not self.requires_grad)

    def compute(self) -> Tensor:
        restore = functools.partial(self.layouts.restore, what="hidden states")
        return rows_moved(restore, self.local, self.along, self.rows_dim)

    def then(self, operation: Operation) -> Tensor:
        result = operation(self.local)
        return self if result is self.local else self.layouts.as_whole(result, self.along)

    def watch_gradient(self) -> bool:
        if self.is_bypassed and self.layouts.shares_tokens:
            raise UsageError(
                "Under share_prefixes, the next block has computed a common prefix once for several rows, so there is "
                'no gradient for each row of these hidden states. Set "truezero": {"share_prefixes": false}.'
            )
        if self.is_bypassed:
            raise UsageError(
                f"Under {self.layouts.stack[0].setting}, the next block has already used this rank's part of these "
                "hidden states, so their whole gradient is never formed. Call retain_grad() or register_hook() before "
                "that block runs, or take the tensor from a forward hook or from output_hidden_states."
            )
        return False

    def holding(self, values: Tensor) -> Tensor:
        return self.layouts.as_whole(self.layouts.select(values, self.along), self.along)

    def requires_grad_(self, mode: bool = True) -> Tensor:  # type: ignore[override]
        """transformers calls this on a frozen embedding's output, for the sake of reentrant checkpoints."""
        self.local.requires_grad_(mode)
        if not self.is_untouched:
            return self.whole().requires_grad_(mode)
        with torch_private.subclasses_off():
            return Tensor.requires_grad_(self, mode)


class _AsWhole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layouts: Layouts, dim: int) -> Tensor:
        ctx.set_materialize_grads(False)
        shape, (rows, length), local_rows = list(local.shape), layouts.shape, layouts.local_shape[0]
        rows_dim = dim - 1
        if local_rows in shape[:dim]:
            shape[rows_dim := shape.index(local_rows)] = rows
        ctx.stack, ctx.dims = layouts.stack, (dim, rows_dim)
        shape[dim] = length
        made = LocalTokens.like(tuple(shape), local.dtype, local.device)
        made.local, made.layouts, made.along, made.rows_dim = local, layouts, dim, rows_dim
        return made

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is None:
            return None, None, None
        local = gradient
        for layout in ctx.stack:
            local = rows_moved(layout.restore_backward, local, *ctx.dims)
        return local, None, None


def rows_moved(rearrange: Callable[[Tensor, int], Tensor], tensor: Tensor, dim: int, rows_dim: int) -> Tensor:
    """`rearrange` for a tensor that may have its heads between the rows and the tokens."""
    if rows_dim >= dim - 1:
        return rearrange(tensor, dim)
    return rearrange(tensor.movedim(rows_dim, dim - 1), dim).movedim(dim - 1, rows_dim)


def token_dim(tensor: Tensor, length: int) -> int | None:
    """The dimension that runs over the tokens, in transformers' shapes: `[..., L]` for ids, else `[..., L, D]`."""
    if isinstance(tensor, LocalTokens) and tensor.shape[tensor.along] == length:
        return tensor.along
    is_ids = tensor.ndim == 1 or not (tensor.is_floating_point() or tensor.is_complex())
    candidates = (tensor.ndim - 1,) if is_ids else (tensor.ndim - 2, 1)
    return next((dim for dim in candidates if 0 <= dim < tensor.ndim and tensor.shape[dim] == length), None)
