"""Warns once of a rank for which the others wait in nearly every step."""

import statistics
import time
from collections.abc import Sequence

from truezero import log
from truezero.core.extension import Extension
from truezero.core.runtime import runtime
from truezero.distributed.world import World

# The ranks compare this many steps at a time.
STEPS = 30
# A rank is late in a step if the others wait this much longer than it does: a share of the step, and seconds.
_SHARE, _SECONDS = 0.2, 0.05
_SHARE_OF_STEPS = 0.9


class LateRanks(Extension):
    """Compares how long each rank's host waits for the others. It never waits for the device."""

    def __init__(self, world: World) -> None:
        self._world, self._has_warned = world, False
        self._time, self._waited = time.perf_counter(), world.watchdog.waited_seconds
        self._steps: list[float] = []
        self._waits: list[float] = []

    def after_update(self) -> None:
        if self._has_warned:
            return
        now, waited = time.perf_counter(), self._world.watchdog.waited_seconds
        self._steps.append(now - self._time)
        self._waits.append(waited - self._waited)
        self._time, self._waited = now, waited
        if len(self._steps) == STEPS:
            self._compare(runtime.all_gather_object("looking for a late rank", (self._steps, self._waits)))
            self._steps, self._waits = [], []

    def _compare(self, reports: Sequence[tuple[list[float], list[float]]]) -> None:
        lags: dict[int, list[float]] = {}
        for step, seconds in enumerate(reports[0][0]):
            (least, rank), *others = sorted((waits[step], rank) for rank, (_, waits) in enumerate(reports))
            if (lag := statistics.median(wait for wait, _ in others) - least) > max(_SHARE * seconds, _SECONDS):
                lags.setdefault(rank, []).append(lag)
        for rank, late in lags.items():
            if len(late) >= _SHARE_OF_STEPS * STEPS:
                self._has_warned = True
                log.warn(
                    f"Rank {rank} on {self._world.hosts[rank]} was late in {len(late)} of the last {STEPS} steps, by "
                    f"{statistics.median(late):.2f} s of {statistics.median(reports[0][0]):.2f} s. "
                    "This is CPU time, with waits for the GPU such as loss.item(). Set steps_per_print to see why."
                )
