"""Gives a block the local tokens of its arguments, and restores what it leaves in them for later blocks."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor

from truezero import torch_private
from truezero.transforms.layout.token_layout import KEYWORD, LocalTokens, rows_moved, token_dim

# Maps a tensor, and its dimension that runs over the tokens, to the tensor that stands in for it.
Rearrange = Callable[[Tensor, int], Tensor]


class BlockArguments:
    """The arguments of one call that have a value for each token, rearranged. Masks and document bounds stay whole.

    Blocks hand tensors to later ones in a mapping, as Gemma 4's do with keys and values. Between the blocks its entries
    have the whole shape, like the hidden states. So the block gets a copy, and `hand_on` carries its changes back.
    """

    def __init__(self, arguments: dict[str, Any], length: int, select: Rearrange) -> None:

        def select_entry(entry: Tensor, dim: int) -> Tensor:
            """An entry has its rows first, as keys and values do."""
            return select(entry, dim) if isinstance(entry, LocalTokens) else rows_moved(select, entry, dim, 0)

        # By name: the values that the block is to get instead.
        self.changed: dict[str, Any] = {}
        # Each mapping, its copy, and the entries that the copy began with.
        self._mappings: list[tuple[MutableMapping[Any, Any], MutableMapping[Any, Any], dict[Any, Any]]] = []
        for name, value in arguments.items():
            if name == KEYWORD or name.startswith(("cu_seq", "seq_idx")) or name.endswith(("mask", "labels", "bias")):
                continue
            if isinstance(value, MutableMapping):
                entries = {key: _rearranged(entry, length, select_entry) for key, entry in value.items()}
                self.changed[name] = local = copy.copy(value)
                local.update(entries)
                self._mappings.append((value, local, entries))
            elif (selected := _rearranged(value, length, select)) is not value:
                self.changed[name] = selected

    def hand_on(self, local_length: int, restore: Rearrange) -> None:
        for mapping, local, entries in self._mappings:
            for key in entries.keys() - local.keys():
                del mapping[key]
            for key, entry in local.items():
                if key not in entries or entry is not entries[key]:
                    mapping[key] = _rearranged(entry, local_length, restore)


def _rearranged(value: Any, length: int, rearrange: Rearrange) -> Any:
    """`value` itself, if nothing in it runs over `length` tokens."""
    found: list[Tensor] = []

    def change(tensor: Tensor) -> Tensor:
        if (dim := token_dim(tensor, length)) is None:
            return tensor
        found.append(tensor)
        return rearrange(tensor, dim)

    changed = torch_private.map_instances(Tensor, change, value)
    return changed if found else value
