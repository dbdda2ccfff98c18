"""Measures a step while nothing is spent."""

from typing import NamedTuple

from torch import nn

from truezero import torch_private
from truezero.device_memory import memory_in_use
from truezero.params.fingerprint import Fingerprint
from truezero.params.storage import is_plain
from truezero.sharding.model import ShardedModel
from truezero.tuning.meter import Moment, peak_memory, reset_peak
from truezero.tuning.workload import Size, WorkKind


class Reading(NamedTuple):
    peak: int
    # The most memory in use as any unit began. The peak lies in between, often in the loss.
    peak_at_units: int
    forward_seconds: float
    # A recomputation would change them a second time, so skipping it would change the results.
    changes_buffers: bool
    sizes: dict[WorkKind, Size]


class BaselineStep:
    """Records peak memory and the time of a forward pass, from now until the next update."""

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._device = model, model.world.device
        self._peak = self._peak_at_units = 0
        self._trained, self._passes, self._buffers = (
            self._count_trained(),
            model.accumulation.passes,
            self._fingerprints(),
        )
        self._begun: dict[nn.Module, Moment] = {}
        self._spans: list[tuple[Moment, Moment]] = []
        reset_peak(self._device)

    def sample(self) -> None:
        """The peak is read often, because the script may reset it too."""
        self._peak = max(self._peak, peak_memory(self._device))
        self._peak_at_units = max(self._peak_at_units, memory_in_use(self._device))

    def begin_block(self, module: nn.Module) -> None:
        self._begun[module] = Moment(self._device)

    def end_block(self, module: nn.Module) -> None:
        if begun := self._begun.pop(module, None):
            self._spans.append((Moment(self._device), begun))

    @property
    def has_optimizer_state(self) -> bool:
        """False if the optimizer had no state yet for some of what it has updated, or has updated nothing."""
        return 0 < self._trained == self._count_trained()

    def finish(self, sizes: dict[WorkKind, Size]) -> Reading:
        passes = max(self._model.accumulation.passes - self._passes, 1)
        seconds = sum(end.seconds_since(begun) for end, begun in reversed(self._spans)) / passes
        peak = max(self._peak, peak_memory(self._device))
        before, after = ([each.digest for each in prints] for prints in (self._buffers, self._fingerprints()))
        return Reading(peak, self._peak_at_units, seconds, before != after, sizes)

    def _count_trained(self) -> int:
        return sum(info.was_trained for info in self._model.infos.values())

    def _fingerprints(self) -> list[Fingerprint]:
        """Of the buffers' values, since a write through `.data` raises no version counter."""
        buffers = [each for each in self._model.module.buffers() if is_plain(each) and not each.is_meta]
        with torch_private.unobserved():
            return [Fingerprint(each.detach().contiguous()) for each in buffers]
