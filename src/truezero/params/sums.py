"""The arithmetic on gradient shards."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# On CPU, sums go through pieces of this many elements, which stay in the cache from one term to the next.
_CPU_CHUNK = 1 << 17
# cuBLAS counts elements in 32 bits.
_DEVICE_CHUNK = 1 << 30


class Sum:
    """Adds one reduction's terms to a tensor.

    `claim` is called when the first terms arrive. It returns that tensor, and whether it is still uninitialised.
    """

    def __init__(self, claim: Callable[[], tuple[Tensor, bool]]) -> None:
        self._claim = functools.cache(claim)

    def add(self, start: int, terms: Sequence[Tensor]) -> None:
        total, fresh = self._claim()
        target = total[start : start + terms[0].numel()]
        # The shard may have been moved to the host since the reduction began.
        terms = [term.to(target.device) for term in terms]
        for part, first, *others in zip(_chunks(target), *map(_chunks, terms), strict=True):
            (part.copy_ if fresh else part.add_)(first)
            for term in others:
                part.add_(term)


def _chunks(values: Tensor) -> Sequence[Tensor]:
    size = _CPU_CHUNK * torch.get_num_threads() if values.is_cpu else _DEVICE_CHUNK
    return values.split(size) if values.numel() > size else (values,)


def sum_of_squares(values: Tensor) -> Tensor:
    sums = [torch.vdot(part, part).real for part in _chunks(values)]
    return sums[0].double() if len(sums) == 1 else torch.stack(sums).double().sum()
