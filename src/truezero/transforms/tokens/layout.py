"""The token layout of `remove_padding` and `share_prefixes`: one row that holds each needed token once."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truezero import generators, torch_private
from truezero.errors import UsageError
from truezero.transforms.base.transform import is_proving
from truezero.transforms.layout.token_layout import Attention, TokenLayout
from truezero.transforms.tokens.guard import PaddingGuard
from truezero.transforms.tokens.kernels import Gather, Segments, attend_by_branch, attend_causally, kernel_of, upload
from truezero.transforms.tokens.masks import Masks, is_dense, reach_of
from truezero.transforms.tokens.tree import TokenTree


class Compact(TokenLayout):
    """A `TokenTree` on the device. A restored tensor has zeros in the dropped slots, and a shared token in each row.

    A token is selected from the first slot that has it, so in backward that slot gets the gradient of them all.
    """

    setting = "remove_padding"
    is_compact = True
    # In a block's copy: its mask's window, as `Masks.window_of` gives it, if that says all about the mask.
    _window: int | None = None

    def __init__(
        self,
        tree: TokenTree,
        device: torch.device,
        width: int,
        masks: Masks,
        guard: PaddingGuard | None,
        random_modules: set[str],
    ) -> None:
        """`width` is the hidden size. A proof adds to `random_modules` those that draw although dropout is off."""
        self.tree, self.shares_tokens, self._keeps_padding = tree, tree.is_shared, tree.keeps_padding
        self._width, self._masks, self._guard, self._random_modules = width, masks, guard, random_modules
        self._owners, self._columns = upload(tree.owners, device), upload(tree.owners % tree.source.shape[1], device)
        # A dropped slot reads a row of zeros that follows the tokens.
        self._source = upload(np.where(tree.source < 0, tree.tokens, tree.source), device)
        self._dropped = upload(np.flatnonzero(tree.source < 0), device)
        self._segments = Segments.of(tree.source, tree.branches, device) if tree.branches else None
        self._by_block: dict[str, Compact] = {}
        self._checked_masks: set[int] = set()

    @property
    def shape(self) -> tuple[int, int]:
        return self._source.shape[0], self._source.shape[1]

    @property
    def local_shape(self) -> tuple[int, int]:
        return 1, self._owners.shape[0]

    def for_block(self, name: str, arguments: dict[str, Any]) -> "Compact":
        if torch_private.in_backward() and name in self._by_block:  # A checkpoint may have copied the mask.
            return self._by_block[name]
        self._by_block[name] = own = copy.copy(self)
        window = self._masks.window_of(name, arguments)
        own._window, own._by_block = None if self._keeps_padding else window, {}
        if window is None and self.shares_tokens:
            self._check_causal(self._masks.of_block(name, arguments))
        return own

    def _check_causal(self, mask: Any) -> None:
        """Only a decoder that makes a mask of an unknown pattern itself pays for this wait."""
        if not is_dense(mask, *self.shape) or id(mask) in self._checked_masks:
            return
        self._checked_masks.add(id(mask))
        if not self.tree.can_share_under(reach_of(mask, self.shape[0]).cpu().numpy()):
            raise UsageError(
                "The model's mask lets a token attend beyond the prefix that rows have in common, so share_prefixes "
                'would change its value. Set "truezero": {"share_prefixes": false}.'
            )

    def trust(self, masks: list[Any]) -> None:
        """The tree was made with these masks in view."""
        self._checked_masks.update(map(id, masks))

    @contextlib.contextmanager
    def computing(self, name: str) -> Iterator[None]:
        before = generators.torch_digest(self._owners.device) if is_proving() else None
        yield
        if before is not None and before != generators.torch_digest(self._owners.device):
            self._random_modules.add(name)

    def select(self, whole: Tensor, dim: int) -> Tensor:
        rows = self._rows_dim(whole, dim)
        if rows is None:
            return whole.index_select(dim, self._columns)
        return _from_front(_to_front(whole, rows, dim).index_select(0, self._owners), 1, rows, dim)

    def restore(self, local: Tensor, dim: int, what: str) -> Tensor:
        rows = list(local.shape[:dim]).index(1)
        tokens = _to_front(local, rows, dim)
        tokens = torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])])
        return _from_front(Gather.apply(tokens, self._source.flatten()), self.shape[0], rows, dim)

    def restore_backward(self, gradient: Tensor, dim: int) -> Tensor:
        rows = self._rows_dim(gradient, dim) or 0
        slots = _to_front(gradient, rows, dim)
        if self.shares_tokens:
            wide = slots.to(torch.promote_types(slots.dtype, torch.float32))
            sums = wide.new_zeros(self.tree.tokens + 1, *wide.shape[1:]).index_add(0, self._source.flatten(), wide)
            tokens = sums[:-1].to(slots.dtype)
        else:
            tokens = slots.index_select(0, self._owners)
        if self._guard and len(self._dropped):
            tokens = self._guard.checked(tokens, slots.index_select(0, self._dropped))
        return _from_front(tokens, 1, rows, dim)

    def _rows_dim(self, whole: Tensor, dim: int) -> int | None:
        """None if the tensor is the same for all rows."""
        found = [at for at in range(dim) if whole.shape[at] == self.shape[0]]
        # Keys are `[rows, heads, ...]`. Rows come second in stacked hidden states, and in an image's 3-axis positions.
        is_stacked = whole.ndim == dim + 1 or whole.shape[-1] == self._width or whole.shape[0] == 3
        return found[-1 if is_stacked else 0] if found else None

    def attend(
        self, attention: Attention, module: Any, query: Tensor, key: Tensor, value: Tensor, /, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        if not args and "attention_mask" in kwargs:
            mask, options = (
                kwargs["attention_mask"],
                {name: kwargs[name] for name in kwargs if name != "attention_mask"},
            )
        else:
            mask, options = args[0] if args else None, kwargs
        result = self._attend(attention, mask, (module, query, key, value), options) if len(args) < 2 else None
        if result is None:
            padded = (self.restore(each.transpose(1, 2), 1, "").transpose(1, 2) for each in (query, key, value))
            result = self.select(attention(module, *padded, *args, **kwargs)[0], 1)
        return result, None

    def _attend(self, attention: Attention, mask: Any, call: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        """Attention with no padding, if the rows, the kernel and the mask allow it."""
        if (segments := self._segments) is None or (kernel := kernel_of(attention, options)) is None:
            return None
        if mask is None or kernel == "flash":
            is_causal = options.get("is_causal")
            if kernel == "eager" or not (getattr(call[0], "is_causal", False) if is_causal is None else is_causal):
                return None
        if self._window is not None:
            return attend_causally(attention, segments, self._window, *call, **options)
        # A graph would hold each branch's length.
        if torch.compiler.is_compiling() or not is_dense(mask, *self.shape) or self.tree.branches is None:
            return None
        masks = [mask[None, row % len(mask), :, own:stop, start:stop] for row, start, own, stop in self.tree.branches]
        return attend_by_branch(attention, segments, masks, *call, **options)


def _to_front(tensor: Tensor, rows: int, dim: int) -> Tensor:
    """`[rows x tokens, ...]`"""
    return tensor.movedim((rows, dim), (0, 1)).flatten(0, 1)


def _from_front(flat: Tensor, count: int, rows: int, dim: int) -> Tensor:
    return flat.unflatten(0, (count, -1)).movedim((0, 1), (rows, dim))
