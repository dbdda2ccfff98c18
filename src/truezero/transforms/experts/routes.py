"""Which of a rank's tokens go to which owner of experts, and in how many waves.

A token has k *slots*, one for each expert that it chose. It travels once to each rank that owns any of them, as one
*row*. Each rank cuts its tokens into at least as many *chunks* as there are owners, and a *wave* carries a run of every
rank's chunks. If the routing is even, one wave takes them all. If all tokens choose one owner, each chunk is a wave.

With experts 0 and 1 on rank 0, experts 2 and 3 on rank 1, and these four tokens on one of them:

    chunk   chosen   to rank 0          to rank 1
    0       0, 1     1 row, 2 slots
    0       1, 2     1 row, 1 slot      1 row, 1 slot
    1       2, 3                        1 row, 2 slots
    1       0, 3     1 row, 1 slot      1 row, 1 slot
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from truezero.distributed.group import Group

_ROWS, _SLOTS = 0, 1
# A wave gives an owner at most this many times the slots of an even routing. Tiny batches always go in one.
_MOST_SKEW, _FEW_SLOTS = 1.5, 64


class Wave(NamedTuple):
    # The tokens of this rank that it covers.
    span: slice
    # The token of each row that this rank sends, in the order of the owners.
    tokens: Tensor
    # Rows to and from each rank.
    sent: list[int]
    received: list[int]
    # For this rank's experts, in the rows that it receives.
    slots: int


class Routes:
    """Made once for each call, with its only wait for the device. Backward uses it again."""

    def __init__(self, chosen: Tensor, experts: int, owners: int, most_tokens: int) -> None:
        """`chosen` is [tokens, k]. An index of `experts` marks a slot that is switched off."""
        self.chosen = chosen.to(torch.int32, copy=True)
        self._experts, self._owners = experts, owners
        self._chunk = max(-(-min(len(chosen), most_tokens) // owners), 1)
        self.chunks = -(-len(chosen) // self._chunk)
        slots = torch.nn.functional.pad(self._slots_by_owner(), (0, 0, 0, -len(chosen) % self._chunk))
        counts = torch.stack([slots.clamp(max=1), slots], -1).view(self.chunks, self._chunk, owners, 2).sum(1)
        on_host = torch.cat([counts.view(-1), _count(chosen.reshape(1, -1), experts)[0]]).cpu().numpy()
        # [chunk, owner, rows or slots], and the slots for each expert.
        self._counts, self.load = on_host[:-experts].reshape(counts.shape), on_host[-experts:]

    def _slots_by_owner(self) -> Tensor:
        return _count(self.chosen // (self._experts // self._owners), self._owners)

    def waves(self, cpu_group: Group, chunks: int) -> Iterator[Wave]:
        """All ranks of `cpu_group` call this, with a number of `chunks` that none of them exceeds."""
        everyone = torch.zeros(cpu_group.size, max(chunks, 1), self._owners, 2, dtype=torch.int32, device="cpu")
        counts = everyone.numpy()
        counts[cpu_group.index, : self.chunks] = self._counts
        cpu_group.all_gather(everyone)()
        own, total = counts[cpu_group.index, :, :, _ROWS], len(self.chosen)
        # The rows for the first owner in the order of their tokens, then those for the second, and so on.
        tokens = (self._slots_by_owner().T.reshape(-1) == 0).to(torch.uint8).argsort(stable=True) % max(total, 1)
        starts = np.cumsum(own.sum(0)) - own.sum(0)
        for first, last in itertools.pairwise(wave_bounds(counts[..., _SLOTS])):
            sent, arriving = own[first:last].sum(0), counts[:, first:last, cpu_group.index].sum(1)
            yield Wave(
                span=slice(min(first * self._chunk, total), min(last * self._chunk, total)),
                tokens=torch.cat([tokens[start : start + rows] for start, rows in zip(starts, sent, strict=True)]),
                sent=sent.tolist(),
                received=arriving[:, _ROWS].tolist(),
                slots=int(arriving[:, _SLOTS].sum()),
            )
            starts = starts + sent


def wave_bounds(slots: np.ndarray) -> list[int]:
    """The chunk at which each wave begins, and the end. `slots` is [sender, chunk, owner]."""
    _, chunks, owners = slots.shape
    limit = max(_MOST_SKEW * slots[:, :owners].sum((1, 2)).max(), _FEW_SLOTS)
    bounds, load = [0], np.zeros(owners)
    for chunk, added in enumerate(slots.sum(0)):
        if chunk > bounds[-1] and (load + added).max() > limit:
            bounds.append(chunk)
            load[:] = 0
        load += added
    return [*bounds, chunks]


def _count(indexes: Tensor, size: int) -> Tensor:
    """How often each index below `size` occurs in each row. `bincount` would wait for the device."""
    indexes = indexes.long().clamp(max=size)
    return indexes.new_zeros(len(indexes), size + 1).scatter_add_(1, indexes, torch.ones_like(indexes))[:, :size]
