"""Measures where the time of a step goes on each rank, and puts the ranks' readings together."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn

from truezero.core.extension import EngineCall, Extension
from truezero.core.runtime import runtime
from truezero.device_memory import peak_memory
from truezero.distributed.timing import Stopwatch
from truezero.features.monitor.work import Work, WorkCounter
from truezero.sharding.model import ShardedModel

# "data" is all time outside the engine's calls. "communication" is the transfers that computation does not hide.
PARTS = ("data", "compute", "communication", "update", "waiting")
_OWN_PARTS = ("data", "compute", "update")
_PART_OF_CALL = {"forward": "compute", "backward": "compute", "step": "update"}
# A rank is named as the slowest if it is behind by this share of a step.
_NOTABLE_LAG = 0.05


class RankReading(NamedTuple):
    """A rank's seconds in a step, by part and by engine call. A call's time includes its waits."""

    parts: dict[str, float]
    calls: dict[str, float]
    work: Work
    peak_bytes: int
    loss: float | None = None


class Slowest(NamedTuple):
    rank: int
    # How much longer than the median of the others it works in a step, and the part that accounts for most of that.
    lag: float
    part: str


class Reading(NamedTuple):
    """Times and the loss are means over the ranks. The work is their sum, since the last reading."""

    parts: dict[str, float]
    calls: dict[str, float]
    work: Work
    peak_bytes: int
    slowest: Slowest | None
    loss: float | None = None

    @classmethod
    def of(cls, ranks: Sequence[RankReading], sharing: int) -> "Reading":
        """`sharing` ranks pass the same batch."""
        parts = {part: statistics.fmean(rank.parts.get(part, 0) for rank in ranks) for part in PARTS}
        # The last rank to arrive at a collective waits only for the transfer, so the minimum is the network's time.
        on_the_wire = min(rank.parts.get("communication", 0) for rank in ranks)
        parts["waiting"] += parts["communication"] - on_the_wire
        parts["communication"] = on_the_wire
        calls = {call: statistics.fmean(rank.calls.get(call, 0) for rank in ranks) for call in ranks[0].calls}
        work = Work(*(sum(counts) / sharing for counts in zip(*(rank.work for rank in ranks), strict=True)))
        slowest = _slowest(ranks)
        is_notable = slowest and slowest.lag > _NOTABLE_LAG * sum(parts.values())
        losses = [rank.loss for rank in ranks if rank.loss is not None]
        peak, loss = max(rank.peak_bytes for rank in ranks), sum(losses) / len(losses) if losses else None
        return cls(parts, calls, work, peak, slowest if is_notable else None, loss)


def _slowest(ranks: Sequence[RankReading]) -> Slowest | None:
    if len(ranks) == 1:
        return None
    own = [{part: rank.parts.get(part, 0) for part in _OWN_PARTS} for rank in ranks]
    rank = max(range(len(own)), key=lambda rank: sum(own[rank].values()))
    mine = own.pop(rank)
    lags = {part: mine[part] - statistics.median(other[part] for other in own) for part in _OWN_PARTS}
    return Slowest(rank, sum(lags.values()), max(lags, key=lags.__getitem__))


class StepMeter(Extension):
    """Counts the work of every step, and times the steps that a subclass `wants`. Only `read` waits for the device."""

    def __init__(self, model: ShardedModel) -> None:
        self._world, self._work = model.world, WorkCounter(model.module)
        self._sharing = 1 if model.mesh.sequence.share_the_loss else model.mesh.sequence.size
        self._stopwatch: Stopwatch | None = None
        self._timed_steps = 0

    def wants_step(self) -> bool:
        """Whether to time the step that is beginning. All ranks answer alike, and say yes until the next `read`."""
        raise NotImplementedError

    def before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            self._work.add(args, kwargs)

    def around_call(self, call: EngineCall) -> AbstractContextManager[None]:
        self._start_if_wanted()  # For the first step, and for the first after a load.
        return self._stopwatch.section(call) if self._stopwatch else contextlib.nullcontext()

    def around_autograd(self, roots: Sequence[Any]) -> AbstractContextManager[None]:
        """For a script that calls `loss.backward()`."""
        return self._stopwatch.section("backward") if self._stopwatch else contextlib.nullcontext()

    def around_generation(self, module: nn.Module) -> AbstractContextManager[None]:
        return self._stopwatch.section("forward") if self._stopwatch else contextlib.nullcontext()

    def after_update(self) -> None:
        self._timed_steps += self._stopwatch is not None

    def between_steps(self) -> None:
        self._start_if_wanted()

    def read(self, activity: str, loss: float | None = None) -> Reading:
        """All ranks call this, after a step that was timed."""
        parts, calls = defaultdict[str, float](float), defaultdict[str, float](float)
        stopwatch, steps = self._stopwatch, max(self._timed_steps, 1)
        self._stop()
        for sections, seconds in stopwatch.read().items() if stopwatch else ():
            parts[_PART_OF_CALL.get(sections[-1], sections[-1]) if sections else "data"] += seconds / steps
            if sections and sections[0] in _PART_OF_CALL:
                calls[sections[0]] += seconds / steps
        mine = RankReading(dict(parts), dict(calls), self._work.take(), peak_memory(self._world.device), loss)
        return Reading.of(runtime.all_gather_object(activity, mine), self._sharing)

    def _start_if_wanted(self) -> None:
        if self._stopwatch is None and self.wants_step():
            self._stopwatch = Stopwatch(self._world.device)
            self._world.watchdog.stopwatches += (self._stopwatch,)

    def _stop(self) -> None:
        watchdog = self._world.watchdog
        watchdog.stopwatches = tuple(each for each in watchdog.stopwatches if each is not self._stopwatch)
        self._stopwatch, self._timed_steps = None, 0

    def close(self) -> None:
        self._stop()
