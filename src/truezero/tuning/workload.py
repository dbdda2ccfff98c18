"""Tells whether a step asks for more than the steps whose memory was measured."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor


class Size(NamedTuple):
    elements: int
    # Elements times the length of their sequence, since attention may need memory for each pair of tokens.
    pairs: int = 0

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> "Size":
        sizes = [(each.numel(), 1 if each.is_nested else max(each.shape[:2], default=1)) for each in tensors]
        return cls(sum(numel for numel, _ in sizes), sum(numel * length for numel, length in sizes))

    def widened_by(self, other: "Size") -> "Size":
        return Size(*map(max, self, other))


class WorkKind(NamedTuple):
    """A unit's forward pass, a save, or anything else that needs memory."""

    name: str
    is_training: bool
    # How many backward passes of this step came before, up to 2. The first two leave gradients that take memory.
    position: int


_NOTHING = Size(0)


class Workload:
    """Adds up the sizes of each kind of work between one backward pass and the next."""

    def __init__(self) -> None:
        self._measured: dict[WorkKind, Size] = {}
        self._since_backward: dict[WorkKind, Size] = {}
        self.this_step: dict[WorkKind, Size] = {}
        self._last_step: set[str] = set()

    def add(self, work: WorkKind, size: Size) -> bool:
        """Whether a measured step has had as much of this work."""
        earlier = self._since_backward.get(work, _NOTHING)
        self._since_backward[work] = total = Size(earlier.elements + size.elements, earlier.pairs + size.pairs)
        self.this_step[work] = total.widened_by(self.this_step.get(work, _NOTHING))
        return self._is_measured(work, total)

    def _is_measured(self, work: WorkKind, size: Size) -> bool:
        return work in self._measured and self._measured[work].widened_by(size) == self._measured[work]

    @property
    def has_no_rare_work(self) -> bool:
        """False if this step has had a rare event, such as an evaluation, which later steps need not leave room for."""
        return all(
            work.is_training or work.name in self._last_step or self._is_measured(work, size)
            for work, size in self.this_step.items()
        )

    @property
    def is_largest(self) -> bool:
        """Whether this step has asked for as much as any measured one."""
        return self.this_step == self._measured

    def mark_measured(self, sizes: Mapping[WorkKind, Size]) -> None:
        for work, size in sizes.items():
            self._measured[work] = size.widened_by(self._measured.get(work, _NOTHING))

    def end_micro_batch(self) -> None:
        self._since_backward = {}

    def end_step(self) -> None:
        self._last_step = {work.name for work in self.this_step if not work.is_training}
        self._since_backward, self.this_step = {}, {}
