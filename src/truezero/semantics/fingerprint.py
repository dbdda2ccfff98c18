"""Tells whether a tensor's bits have changed, without keeping a copy of them."""

import torch
import xxhash
from torch import Tensor

_ROW_WORDS = 1024
_ROWS_AT_ONCE = 4096
# torch's own method. The one that `semantics.views` puts in its place takes a fingerprint.
_numpy = Tensor.numpy


def fold(values: Tensor) -> Tensor:
    """Sums of the bits over rows and over columns, so that both a changed and a moved value show."""
    words = values.view(-1).view(torch.uint8 if values.element_size() == 1 else torch.int16)
    rows, rest = words.split([words.numel() - words.numel() % _ROW_WORDS, words.numel() % _ROW_WORDS])
    blocks = rows.view(-1, _ROW_WORDS).split(_ROWS_AT_ONCE)
    return torch.cat([rest.long(), *(block.sum(dim, dtype=torch.int64) for block in blocks for dim in (0, 1))])


def _hash(values: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(_numpy(values.view(-1).view(torch.uint8)).data) if values.numel() else 0


class Fingerprint:
    """A hash of a contiguous tensor. Taking one does not wait for the device; reading `digest` does."""

    def __init__(self, values: Tensor) -> None:
        self._value: int | Tensor = _hash(values) if values.is_cpu else fold(values)

    def matches(self, other: "Fingerprint") -> bool:
        """On a device, this waits for it once and downloads nothing."""
        if isinstance(self._value, Tensor) and isinstance(other._value, Tensor):
            return torch.equal(self._value, other._value)
        return self.digest == other.digest

    @property
    def digest(self) -> int:
        if isinstance(self._value, Tensor):
            self._value = _hash(self._value.cpu())
        return self._value
