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
from truezero.transforms.tokens.indexing import Gather, summed_by_index
from truezero.transforms.tokens.kernels import Segments, attend_by_branch, attend_causally, kernel_of, upload
from truezero.transforms.tokens.masks import Masks, allowed_by, is_dense, reach_of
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
        masks: Masks,
        guard: PaddingGuard | None,
        random_modules: set[str],
    ) -> None:
        """A proof adds to `random_modules` those that draw although dropout is off."""
        self.tree, self.shares_tokens, self._keeps_padding = tree, tree.is_shared, tree.keeps_padding
        self._masks, self._guard, self._random_modules = masks, guard, random_modules
        self._owners, self._columns = upload(tree.owners, device), upload(tree.owners % tree.source.shape[1], device)
        # A dropped slot reads a row of zeros that follows the tokens.
        self._source = upload(np.where(tree.source < 0, tree.tokens, tree.source), device)
        self._dropped = upload(np.flatnonzero(tree.source < 0), device)
        self._segments = Segments.of(tree.source, tree.branches, device) if tree.branches else None
        torch_private.varying(self._owners, 0)
        torch_private.varying(self._source, 1)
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
        if window is None and not is_proving():
            self._check(self._masks.of_block(name, arguments))
        return own

    def _check(self, mask: Any) -> None:
        """Only a mask that appears inside the decoder, and that we know too little of, costs this further wait."""
        if not is_dense(mask, *self.shape) or id(mask) in self._checked_masks:
            return
        self._checked_masks.add(id(mask))
        if self.shares_tokens and not self.tree.can_share_under(reach_of(mask, self.shape[0]).cpu().numpy()):
            raise UsageError(
                "A block's mask lets a token attend beyond the prefix that rows have in common, so share_prefixes "
                'would change its value. Set "truezero": {"share_prefixes": false}.'
            )
        is_kept = self._source < self.tree.tokens
        if not self._masks.origin_of(mask) and (allowed_by(mask) & is_kept[:, :, None] & ~is_kept[:, None]).any():
            raise UsageError(
                "A block's mask lets a token attend to padding, which remove_padding does not compute. "
                'Set "truezero": {"remove_padding": false}.'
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
        if not dim or whole.shape[dim - 1] != self.shape[0]:  # It is the same for all rows.
            return whole.index_select(dim, self._columns)
        return _from_front(_to_front(whole, dim).index_select(0, self._owners), 1, dim)

    def restore(self, local: Tensor, dim: int, what: str) -> Tensor:
        tokens = _to_front(local, dim)
        tokens = torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])])
        return _from_front(Gather.apply(tokens, self._source.flatten()), self.shape[0], dim)

    def restore_backward(self, gradient: Tensor, dim: int) -> Tensor:
        slots = _to_front(gradient, dim)
        if self.shares_tokens:
            tokens = summed_by_index(slots, self._source.flatten(), self.tree.tokens + 1)[:-1]
        else:
            tokens = slots.index_select(0, self._owners)
        if self._guard and len(self._dropped):
            tokens = self._guard.checked(tokens, slots.index_select(0, self._dropped))
        return _from_front(tokens, 1, dim)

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


def _to_front(tensor: Tensor, dim: int) -> Tensor:
    """`[rows x tokens, ...]`"""
    return tensor.movedim((dim - 1, dim), (0, 1)).flatten(0, 1)


def _from_front(flat: Tensor, rows: int, dim: int) -> Tensor:
    return flat.unflatten(0, (rows, -1)).movedim((0, 1), (dim - 1, dim))
