"""Where each tensor lies in a flat buffer, and which part of it each rank owns. Pure arithmetic."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

# Tensors and shards start at multiples of this: kernels want aligned memory, and no quantisation block spans two.
ALIGNMENT = 64


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Piece(NamedTuple):
    """The part of one tensor that lies in one rank's shard. It may be empty."""

    in_tensor: slice
    in_shard: slice

    @property
    def numel(self) -> int:
        return self.in_tensor.stop - self.in_tensor.start


class Layout:
    """Tensors one after another, with zeros between and after them, cut into equal shards."""

    def __init__(self, numels: Sequence[int], ranks: int) -> None:
        self.numels = tuple(numels)
        *self.offsets, end = itertools.accumulate((_round_up(numel, ALIGNMENT) for numel in numels), initial=0)
        self.numel = _round_up(max(end, 1), ALIGNMENT * ranks)
        self.shard_numel = self.numel // ranks

    def shard(self, rank: int) -> slice:
        return slice(rank * self.shard_numel, (rank + 1) * self.shard_numel)

    def span(self, index: int) -> slice:
        """Where a tensor lies in the whole buffer."""
        return slice(self.offsets[index], self.offsets[index] + self.numels[index])

    def piece(self, index: int, rank: int) -> Piece:
        span, shard = self.span(index), self.shard(rank)
        start, stop = max(span.start, shard.start), min(span.stop, shard.stop)
        if start >= stop:
            return Piece(slice(0, 0), slice(0, 0))
        return Piece(slice(start - span.start, stop - span.start), slice(start - shard.start, stop - shard.start))
