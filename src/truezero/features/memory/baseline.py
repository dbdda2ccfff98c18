"""Measures a step while nothing is spent, and tells how much more a later step asks for than the measured ones."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from truezero import torch_private
from truezero.core.storage import is_plain
from truezero.device_memory import memory_in_use, peak_memory
from truezero.distributed.timing import Timestamp
from truezero.features.memory.allocator import empty_cache
from truezero.features.memory.meter import reset_peak
from truezero.semantics.fingerprint import Fingerprint
from truezero.sharding.model import ShardedModel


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

    def scaled(self, share: float) -> "Size":
        return Size(*(math.ceil(share * each) for each in self))

    def growth_over(self, other: "Size") -> float:
        """At most this many times the memory of `other` is needed. Never below 1."""
        return max(1.0 if new <= old else new / old if old else math.inf for new, old in zip(self, other, strict=True))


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

    def add(self, work: WorkKind, size: Size) -> float:
        """Like `note`, for work whose memory adds up until the next backward pass."""
        earlier = self._since_backward.get(work, _NOTHING)
        return self.note(work, Size(earlier.elements + size.elements, earlier.pairs + size.pairs))

    def note(self, work: WorkKind, size: Size) -> float:
        """How many times as much of this work there is as in any measured step. Infinite if none has had any."""
        for sizes in (self._since_backward, self.this_step):
            sizes[work] = size.widened_by(sizes.get(work, _NOTHING))
        return self._growth(work, size)

    def _growth(self, work: WorkKind, size: Size) -> float:
        return size.growth_over(self._measured[work]) if work in self._measured else math.inf

    @property
    def has_no_rare_work(self) -> bool:
        """False if this step has had a rare event, such as an evaluation, which later steps need not leave room for."""
        return all(
            work.is_training or work.name in self._last_step or self._growth(work, size) == 1
            for work, size in self.this_step.items()
        )

    @property
    def has_new_routine(self) -> bool:
        """Whether work other than training has come to repeat in every step, and is yet to be measured."""
        others = ((work, size) for work, size in self.this_step.items() if not work.is_training)
        return self.has_no_rare_work and any(self._growth(work, size) > 1 for work, size in others)

    @property
    def is_largest(self) -> bool:
        """Whether this step has asked for as much as any measured one."""
        return self.this_step == self._measured

    def mark_measured(self, sizes: Mapping[WorkKind, Size]) -> None:
        for work, size in sizes.items():
            self._measured[work] = size.widened_by(self._measured.get(work, _NOTHING))

    def forget_earlier_micro_batches(self) -> None:
        """A baseline that begins in the middle of a step says nothing about them."""
        self.this_step = dict(self._since_backward)

    def end_micro_batch(self) -> None:
        self._since_backward = {}

    def end_step(self) -> None:
        self._last_step = {work.name for work in self.this_step if not work.is_training}
        self._since_backward, self.this_step = {}, {}


class Reading(NamedTuple):
    peak: int
    # The most memory in use as any unit began. The peak lies in between, often in the loss.
    peak_at_units: int
    # And the least. Only what lies above it can grow with the batch.
    floor: int
    forward_seconds: float
    # A recomputation would change them a second time, so skipping it would change the results.
    changes_buffers: bool
    sizes: dict[WorkKind, Size]

    def worse_of(self, other: "Reading") -> "Reading":
        return Reading(
            peak=max(self.peak, other.peak),
            peak_at_units=max(self.peak_at_units, other.peak_at_units),
            floor=min(self.floor, other.floor),
            forward_seconds=max(self.forward_seconds, other.forward_seconds),
            changes_buffers=self.changes_buffers or other.changes_buffers,
            sizes={},
        )


class BaselineStep:
    """Records peak memory and the time of a forward pass, from now until the next update."""

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._device = model, model.world.device
        empty_cache(self._device)
        self._peak, self._peak_at_units, self._floor = 0, 0, memory_in_use(self._device)
        self._trained, self._buffers = self._count_trained(), self._fingerprints()
        self._begun: dict[nn.Module, Timestamp] = {}
        # The end and the beginning of each block's latest call, so that a long evaluation adds nothing.
        self._spans: dict[nn.Module, tuple[Timestamp, Timestamp]] = {}
        reset_peak(self._device)

    def sample(self) -> None:
        """The peak is read often, because the script may reset it too."""
        self._peak, in_use = max(self._peak, peak_memory(self._device)), memory_in_use(self._device)
        self._peak_at_units, self._floor = max(self._peak_at_units, in_use), min(self._floor, in_use)

    def begin_block(self, module: nn.Module) -> None:
        self._begun[module] = Timestamp(self._device)

    def end_block(self, module: nn.Module) -> None:
        if begun := self._begun.pop(module, None):
            self._spans[module] = Timestamp(self._device), begun

    @property
    def has_optimizer_state(self) -> bool:
        """False if the optimizer had no state yet for some of what it has updated, or has updated nothing."""
        return 0 < self._trained == self._count_trained()

    def finish(self, sizes: dict[WorkKind, Size]) -> Reading:
        seconds = sum(end.seconds_since(begun) for end, begun in reversed(self._spans.values()))
        peak = max(self._peak, peak_memory(self._device))
        before, after = ([each.digest for each in prints] for prints in (self._buffers, self._fingerprints()))
        return Reading(peak, self._peak_at_units, self._floor, seconds, before != after, sizes)

    def _count_trained(self) -> int:
        return sum(info.was_trained for info in self._model.infos.values())

    def _fingerprints(self) -> list[Fingerprint]:
        """Fingerprint the buffers' values, since a write through `.data` raises no version counter."""
        buffers = [each for each in self._model.module.buffers() if is_plain(each) and not each.is_meta]
        with torch_private.unobserved():
            return [Fingerprint(each.detach().contiguous()) for each in buffers]
