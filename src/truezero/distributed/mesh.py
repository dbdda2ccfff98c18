"""The ranks of one engine, arranged along named axes.

With 4 ranks and `mics_shard_size` 2, the mesh is

                  shard
    replicate   [[0, 1],     Ranks 0 and 1 hold one copy of the model between them.
                 [2, 3]]     Ranks 0 and 2 hold the same shard.

Plain ZeRO has a single row, and stage 0 a single column. Sequence parallelism takes runs of consecutive ranks, whatever
the axes are: weights are sharded over all ranks as before. Experts are spread over runs of ranks in each
row. At stage 0 a row is one such run, and only the experts are sharded along it.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from truezero.distributed.group import Group
from truezero.distributed.world import Purpose, World

Axes = tuple[str, ...]
# The size of each axis, outermost first.
MeshShape = Mapping[str, int]

REPLICATE, SHARD = "replicate", "shard"
# Gradients are summed along these axes.
DATA_PARALLEL: Axes = (REPLICATE, SHARD)


def size_along(shape: MeshShape, axes: Axes) -> int:
    return math.prod(shape[axis] for axis in axes)


class SequenceRanks(NamedTuple):
    """How many consecutive ranks share a batch."""

    size: int = 1
    # True if each backpropagates only its own slice's share of the loss. Otherwise each has the whole loss.
    share_the_loss: bool = False


WHOLE_SEQUENCES = SequenceRanks()


class Mesh:
    """The only source of groups, of the data-parallel size and of the gradient's divisor.

    The communicators are the world's, so that engines share them and none is opened before it is needed. All ranks ask
    for their groups in the same order.
    """

    def __init__(self, world: World, shape: MeshShape, sequence: SequenceRanks = WHOLE_SEQUENCES) -> None:
        self.world, self.shape, self.sequence = world, shape, sequence
        self._ranks = np.arange(math.prod(shape.values())).reshape(*shape.values())
        self._groups: dict[tuple[Axes, int, bool, Purpose], Group] = {}

    @functools.cached_property
    def data_parallel_size(self) -> int:
        """How many different batches the ranks train on in one micro-step."""
        return size_along(self.shape, DATA_PARALLEL) // self.sequence.size

    @property
    def data_parallel_rank(self) -> int:
        """Which of those batches is this rank's."""
        return self.world.rank // self.sequence.size

    def gradient_divisor(self, loss_scale: float) -> float:
        """What a gradient that is summed over the ranks must be divided by, to equal that of one process."""
        return self.data_parallel_size * (1 if self.sequence.share_the_loss else self.sequence.size) * loss_scale

    @property
    def sequence_group(self) -> Group:
        return self.inner_group(DATA_PARALLEL, self.sequence.size, "sequence")

    @property
    def transport(self) -> str:
        """What moves the weights and gradients, for messages."""
        return str(dist.get_backend(self.all_ranks.handle))

    @property
    def all_ranks(self) -> Group:
        return self.group(tuple(self.shape))

    def group(self, axes: Axes, purpose: Purpose = "gather") -> Group:
        """The ranks that differ from this one only along `axes`."""
        return self.inner_group(axes, size_along(self.shape, axes), purpose)

    def inner_group(self, axes: Axes, size: int, purpose: Purpose = "gather") -> Group:
        """Cut `group(axes)` into runs of `size` consecutive ranks, and give this rank's run."""
        return self._group(axes, size, True, purpose)

    def outer_group(self, axes: Axes, size: int, purpose: Purpose = "gather") -> Group:
        """The ranks that have this one's position in each of the runs of `inner_group`."""
        return self._group(axes, size, False, purpose)

    def ranks_per_node(self, axes: Axes) -> int:
        """How many ranks of `group(axes)` share a node. If nodes do not cut it evenly, it counts as one node."""
        ranks = self._rows(axes)[0]
        on_first_node = int((ranks < self.world.node_size).sum())
        return len(ranks) if len(ranks) % on_first_node else on_first_node

    def _rows(self, axes: Axes) -> np.ndarray:
        """One row of ranks for each group along `axes`."""
        dims = [list(self.shape).index(axis) for axis in axes]
        return np.moveaxis(self._ranks, dims, range(-len(dims), 0)).reshape(-1, size_along(self.shape, axes))

    def _group(self, axes: Axes, size: int, inner: bool, purpose: Purpose) -> Group:
        key = axes, size, inner, purpose
        if key not in self._groups:
            rows = self._rows(axes)
            runs = rows.reshape(len(rows), -1, size)
            partition = runs if inner else runs.swapaxes(1, 2)
            self._groups[key] = self.world.group(partition.reshape(-1, partition.shape[2]).tolist(), purpose)
        return self._groups[key]
