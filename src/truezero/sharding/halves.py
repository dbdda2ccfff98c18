"""An fp32 master that is stored as its bf16 weight and the 16 bits that the weight lacks, in 4 bytes and not 6."""

import numpy as np
import torch
from torch import Tensor

# Pieces of this many elements stay in the cache from one pass to the next.
_CHUNK = 1 << 17


class Halves:
    """Read as integers, the master is the weight's bits shifted up, plus its own low bits taken as signed.

    That fails only halfway between two weights, where rounding goes either way. Those few values are kept as they are.
    """

    dtype = torch.float32

    def __init__(self, weights: Tensor, master: Tensor) -> None:
        """`weights` is where the bf16 values go, on CPU. Nothing else may write there."""
        self._weights = weights
        self._low = torch.empty_like(weights, dtype=torch.int16)
        self.shape, self.nbytes = weights.shape, self._low.nbytes
        self.write(master)

    def write(self, master: Tensor) -> None:
        halfway = []
        for start in range(0, master.numel(), _CHUNK):
            part = slice(start, start + _CHUNK)
            values, low = master[part], self._low[part]
            self._weights[part].copy_(values)
            low.copy_(values.view(torch.int32))
            halfway.append(start + np.flatnonzero(low.numpy() == -0x8000))
        self._halfway = torch.from_numpy(np.concatenate(halfway))
        self._halfway_values = master[self._halfway]

    def read(self, part: slice = slice(None)) -> Tensor:
        """A copy."""
        weights, low = self._weights[part], self._low[part]
        master = torch.empty_like(weights, dtype=torch.float32)
        for values, high, rest in zip(master.split(_CHUNK), weights.split(_CHUNK), low.split(_CHUNK), strict=True):
            bits = values.copy_(high).view(torch.int32).numpy()
            bits += rest.numpy()  # torch would first widen `rest` into a temporary.
        positions = self._halfway - (part.start or 0)
        inside = (positions >= 0) & (positions < master.numel())
        master[positions[inside]] = self._halfway_values[inside]
        return master
