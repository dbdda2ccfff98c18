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

    def runs(self, index: int) -> list[tuple[int, slice]]:
        """Each run of a tensor's elements, with its offset in all ranks' shards laid end to end."""
        return [(self.offsets[index], slice(0, self.numels[index]))]

    def first_owner(self, index: int) -> int:
        """The rank that has a tensor's first element."""
        return self.runs(index)[0][0] // self.shard_numel


class ExpertLayout(Layout):
    """Cuts every tensor into equal runs of experts, the expert shards, and gives a rank parts of only one of them.

    With tensors a and b, two expert shards and four ranks:

        expert shard 0    [a0 a0 a0 a0 b0 b0]     rank 0 owns [a0 a0 a0], and rank 2 [a0 b0 b0]
        expert shard 1    [a1 a1 a1 a1 b1 b1]     rank 1 owns [a1 a1 a1], and rank 3 [a1 b1 b1]

    A rank's piece of a tensor is still one run, so checkpoints and optimizers see no difference. `span` describes the
    buffer of whole tensors, which is no longer the shards laid end to end.
    """

    def __init__(self, numels: Sequence[int], ranks: int, expert_shards: int) -> None:
        super().__init__(numels, ranks)
        self.expert_shards, self._ranks = expert_shards, ranks
        # The layout of one expert shard of each tensor, over the ranks that share it.
        self.expert_shard = Layout([numel // expert_shards for numel in numels], ranks // expert_shards)
        self.shard_numel, self.numel = self.expert_shard.shard_numel, self.expert_shard.numel * expert_shards

    def piece(self, index: int, rank: int) -> Piece:
        piece, start = (
            self.expert_shard.piece(index, rank // self.expert_shards),
            rank % self.expert_shards * self.expert_shard.numels[index],
        )
        shifted = slice(piece.in_tensor.start + start, piece.in_tensor.stop + start)
        return Piece(shifted, piece.in_shard) if piece.numel else piece

    def runs(self, index: int) -> list[tuple[int, slice]]:
        pieces = ((rank * self.shard_numel, self.piece(index, rank)) for rank in range(self._ranks))
        return [(start + piece.in_shard.start, piece.in_tensor) for start, piece in pieces if piece.numel]
