"""Finds, on the host, which of a batch's slots hold the same token after the same history."""

import dataclasses
from typing import NamedTuple

import numpy as np

# Sharing makes attention copy keys and values, so it must save at least this share of the tokens.
_LEAST_SHARED = 1 / 32


class Branch(NamedTuple):
    """The columns of one row. Earlier branches compute `start` to `own`, and this one `own` to `stop`."""

    row: int
    start: int
    own: int
    stop: int


@dataclasses.dataclass(frozen=True, eq=False)
class TokenTree:
    """A batch as a prefix tree, whose nodes are the tokens to compute. A *slot* is a place in `[rows, length]`.

    Rows share only in equal columns, since the model may take its positions from the columns.
    """

    # `[rows, length]`. Two slots have equal keys if the decoder gets the same inputs for them.
    keys: np.ndarray
    real: np.ndarray
    # `[rows, length]`: each slot's token, or -1 if it is dropped. And for each token, the flat slot that it comes from.
    source: np.ndarray
    owners: np.ndarray
    # In the order of their tokens. None if some row's columns do not lie side by side.
    branches: list[Branch] | None

    @classmethod
    def of(
        cls, keys: np.ndarray, real: np.ndarray, kept: np.ndarray, *, share: bool, reach: np.ndarray | None = None
    ) -> "TokenTree":
        """`reach` is the last column that each slot attends to, if that can be a later one."""
        real, kept = real != 0, kept != 0
        rows, length = real.shape
        order, common = _common_prefixes(keys, real, reach) if share else (list(range(rows)), [0] * rows)
        if sum(real[row, :count].sum() for row, count in zip(order, common, strict=True)) <= _LEAST_SHARED * kept.sum():
            order, common = list(range(rows)), [0] * rows
        source, tokens = np.full((rows, length), -1), 0
        owners, branches, is_regular = [], [], True
        for at, (row, count) in enumerate(zip(order, common, strict=True)):
            shared = np.flatnonzero(real[row, :count])
            source[row, shared] = source[order[at - 1], shared]
            own = np.flatnonzero(kept[row] & (source[row] < 0))
            source[row, own] = np.arange(tokens, tokens := tokens + len(own))
            owners.append(row * length + own)
            if len(own):
                start, stop = int(kept[row].argmax()), int(own[-1]) + 1
                is_regular &= own[0] - start == len(shared) and stop - own[0] == len(own)
                branches.append(Branch(row, start, int(own[0]), stop))
        return cls(keys, real, source, np.concatenate(owners), branches if is_regular else None)

    @property
    def slots(self) -> int:
        return self.source.size

    @property
    def tokens(self) -> int:
        return len(self.owners)

    @property
    def is_shared(self) -> bool:
        return self.tokens < int((self.source >= 0).sum())

    @property
    def keeps_padding(self) -> bool:
        return bool((self.source[~self.real] >= 0).any())

    def can_share_under(self, reach: np.ndarray) -> bool:
        """Whether each slot attends to the same last token as the slot that computes it."""
        last = np.take_along_axis(self.source, reach, 1)
        return np.array_equal(last[self.real], last.ravel()[self.owners][self.source[self.real]])


def _common_prefixes(keys: np.ndarray, real: np.ndarray, reach: np.ndarray | None) -> tuple[list[int], list[int]]:
    """The rows in sorted order, and how many columns each has in common with the one before it."""
    keys = np.where(real, keys, np.iinfo(np.int64).min)
    order = sorted(range(len(keys)), key=lambda row: keys[row].tobytes())
    is_common = np.logical_and.accumulate(keys[order[1:]] == keys[order[:-1]], 1)
    ends = np.arange(1, keys.shape[1] + 1)
    if reach is not None:  # A prefix may end only where none of its tokens attends beyond it.
        is_common &= np.maximum.accumulate(np.where(real, reach, 0), 1)[order[1:]] < ends
    return order, [0, *(is_common * ends).max(1, initial=0).tolist()]
