"""Small stand-ins for large tensors, by which two can be compared without keeping either."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.semantics.fingerprint import Fingerprint
from truezero.transforms.base.snapshot import Snapshot

_COLUMNS = 4096
# Beyond this a value is a mask, such as `finfo.min`, whose size says nothing and would overflow a sum.
_HUGE = 1e30


def tensors_of(snapshot: Snapshot) -> list[Tensor]:
    """The tensors that a call may change. A large one that only a closure or a global has is data."""
    tensors = ((value, distance) for value, _, distance in snapshot.reached if isinstance(value, Tensor))
    return [
        tensor
        for tensor, distance in tensors
        if isinstance(tensor, nn.Parameter) or (has_values(tensor) and (distance <= 1 or tensor.numel() <= 1 << 24))
    ]


def has_values(value: object) -> bool:
    """Whether this is an ordinary tensor with values: not sparse, fake, hidden or of another subclass."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter):
        return False
    return not (value.is_meta or value.is_nested or value.is_quantized) and bool(torch_private.storage_id(value))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if has_values(value):
            yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def real(values: Tensor) -> Tensor:
    """Flatten to a 1-D real tensor. A complex element becomes two."""
    values = Tensor.detach(values).resolve_conj().resolve_neg()
    return (torch.view_as_real(values) if values.is_complex() else values).contiguous().view(-1)


def digest(values: Tensor) -> int:
    return Fingerprint(real(values)).digest


def signs(count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The same random signs every time. In a plain sum, values that have changed places would not show."""
    return _signs(max(count - 1, 0).bit_length(), device, dtype)[:count]


@functools.cache
def _signs(bits: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    drawn = torch.randint(2, (1 << bits,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * drawn - 1).to(device, dtype)


def tame(values: Tensor) -> Tensor:
    """Infinities and NaN as distinct finite numbers, so that they can be subtracted."""
    return values.nan_to_num(_HUGE / 2).clamp_(-_HUGE, _HUGE)


def relative_difference(got: Tensor, want: Tensor, floor: float = 0.0) -> float:
    """The larger of the differences in norm and in any one element, each as a share of `want`'s.

    Differences of up to `floor` do not count, which is for values so small that they underflow.
    """
    if got.shape != want.shape:
        return math.inf
    got, want = real(got).double(), real(want).double()
    if torch.equal(got, want):
        return 0.0
    masks = ~(want.abs() < _HUGE)
    gaps, sizes = (tame(got) - tame(want)).abs_().sub_(floor).clamp_(min=0), want.masked_fill(masks, 0).abs_()
    shares = torch.stack([gaps.norm() / sizes.norm(), gaps.max() / sizes.max()])
    return float(shares.nan_to_num(0.0, math.inf).max())


class Sketch:
    """Signed sums of a tensor's elements in a few thousand columns, and the digest of its bits."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        with torch_private.unobserved(), torch.autocast(tensor.device.type, enabled=False):
            values = real(tensor)
            self._bits = Fingerprint(values)
            values = values.to(torch.float64 if values.dtype == torch.float64 else torch.float32)
            self.sums = _column_sums(values)
            if not self.sums.isfinite().all():
                self.sums = _column_sums(tame(values))

    def fits(self, tensor: "Tensor | Sketch") -> bool:
        return (self.shape, self.dtype) == (tensor.shape, tensor.dtype)

    def same_bits(self, other: "Sketch") -> bool:
        return self.fits(other) and self._bits.digest == other._bits.digest

    def difference(self, tensor: Tensor) -> float | None:
        """The relative difference of `tensor` from the sketched tensor. None if their bits are the same."""
        with torch_private.unobserved():
            if self.fits(tensor) and digest(tensor) == self._bits.digest:
                return None
            floor = torch.finfo(self.dtype).tiny if self.dtype == torch.float16 else 0.0
            return relative_difference(Sketch(tensor).sums, self.sums, floor)


def _column_sums(values: Tensor) -> Tensor:
    rows, rest = divmod(values.numel(), _COLUMNS)
    if not rows:
        return values.clone()
    sums = signs(rows, values.device, values.dtype) @ values[: rows * _COLUMNS].view(rows, _COLUMNS)
    sums[:rest] += values[rows * _COLUMNS :]
    return sums


def rounding_bound(dtype: torch.dtype, device: torch.device) -> float:
    """The relative difference that rounding allows between two correct computations of a block's result.

    A 16-bit result is off by a few roundings, since sums are formed in fp32. A wider one carries those of long sums.
    """
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    eps = torch.finfo(dtype).eps
    if dtype == torch.float32 and device.type != "cpu":
        eps = torch.finfo(torch.float16).eps  # TF32, which convolutions use by default, has that precision.
    return eps * (4 if eps > torch.finfo(torch.float32).eps else 256)
