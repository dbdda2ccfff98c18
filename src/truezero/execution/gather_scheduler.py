"""Decides which flats are gathered: those in use, those needed next, and as many others as the user's limits allow."""

import enum
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from truezero.distributed.coordinator import RequestKind
from truezero.execution.executor import ALL_GATHER_KINDS, Executor
from truezero.params.flat_param import FlatParam, FlatState
from truezero.params.unsharded import Precision

# The flats that some code computes with, and how precise each must be.
Needs = Mapping[FlatParam, Precision]


class Pass(enum.Enum):
    """Why a flat is unsharded. Each kind has its own order of units and its own reuse distances."""

    FORWARD = enum.auto()
    # A forward pass without gradients, so no backward follows.
    INFERENCE = enum.auto()
    BACKWARD = enum.auto()
    # The script uses a parameter outside its unit.
    SCRIPT = enum.auto()


@dataclass(frozen=True)
class GatherLimits:
    """`stage3_max_live_parameters`, `stage3_max_reuse_distance` and `stage3_prefetch_bucket_size`, in elements."""

    live: int = 0
    reuse_distance: int = 0
    prefetch: int = 0


class Visit(NamedTuple):
    during: Pass
    # Or the flats of a parameter that a pass uses outside its unit, as a fused loss does with the head's weight.
    unit: Hashable


class _ExecutionOrder:
    """Which unit followed which the last time. It only guides prefetching, so a wrong guess costs only time."""

    def __init__(self) -> None:
        self._next: dict[Visit, tuple[Visit, Needs] | None] = {}
        self._last: Visit | None = None

    def record(self, visit: Visit, needs: Needs) -> None:
        if self._last and self._last != visit:
            self._next[self._last] = visit, needs
        self._last = visit

    def end(self) -> None:
        if self._last:
            self._next[self._last] = None
        self._last = None

    def after(self, visit: Visit) -> Iterator[Needs]:
        seen = {visit}
        while (following := self._next.get(visit)) and following[0] not in seen:
            visit, needs = following
            seen.add(visit)
            yield needs


class GatherScheduler:
    """Requests all-gathers ahead of use, and drops buffers when room is needed. Each engine has one."""

    def __init__(self, executor: Executor, limits: GatherLimits) -> None:
        self._executor, self.limits = executor, limits
        # Set by the memory budget: flats whose buffers stay until they are stale, beside those that `limits` allows.
        self.retained: set[FlatParam] = set()
        self._order = _ExecutionOrder()
        # Flats that may have a buffer though nothing uses them, with the time at which each should be needed again.
        self._next_use: dict[FlatParam, float] = {}
        self._expected: set[FlatParam] = set()
        # Time passes in elements used, which is how reuse distance is defined.
        self._clock = 0
        self._resharded_at: dict[FlatParam, tuple[int, Pass]] = {}
        self._reuse_distances: dict[tuple[FlatParam, Pass], int] = {}

    def unshard(self, needs: Needs, visit: Visit | None = None) -> None:
        """Gather and unshard `needs`, and prefetch what followed `visit` the last time."""
        home = self._executor.home_stream
        with home.entered():
            self._unshard(needs, visit)
        home.share(flat.bound_buffer.data for flat in needs)

    def _unshard(self, needs: Needs, visit: Visit | None) -> None:
        if any(not flat.open_blocks for flat in needs):
            self._executor.mark_needed()
        soon, later = self._look_ahead(visit, needs)
        self._expected = {*needs, *soon}
        for flat, precision in needs.items():
            if flat.buffer and not flat.is_unsharded and not flat.has(precision):
                self._evict(flat)
        self._make_room(coming=sum(flat.layout.numel for flat in soon if not flat.buffer), in_use=needs)
        self._executor.receive()
        while missing := {flat: precision for flat, precision in needs.items() if not flat.has(precision)}:
            self._request(missing)
            self._prefetch(soon)
            self._executor.flush()
        self._prefetch({**soon, **later})
        self._executor.post()
        for flat in needs:
            flat.wait()
        for flat in needs:
            flat.unshard()
            self._next_use.pop(flat, None)
            if resharded := self._resharded_at.pop(flat, None):
                self._reuse_distances[flat, resharded[1]] = self._clock - resharded[0]
        self._clock += sum(flat.layout.numel for flat in needs)

    def reshard(self, flat: FlatParam, during: Pass) -> None:
        """The buffer stays until room is next made, so a unit that is entered again at once finds it."""
        flat.reshard()
        if not flat.is_unsharded:
            self._resharded_at[flat] = self._clock, during
            distance = self._reuse_distances.get((flat, during), 1)
            is_last_use = during is Pass.BACKWARD and _is_updated_next(flat)
            worth_keeping = self.limits.reuse_distance and distance <= self.limits.reuse_distance and not is_last_use
            self._next_use[flat] = self._clock + distance if worth_keeping else math.inf

    def end_pass(self, keep: Needs) -> None:
        """Before control returns to the script: nothing stays in flight, or beyond the limits apart from `keep`."""
        self._order.end()
        self._executor.flush()
        self._expected = set(keep)
        with self._executor.home_stream.entered():
            for flat in self._next_use:
                flat.wait()
            self._make_room(coming=0, in_use=keep)

    def _look_ahead(self, visit: Visit | None, needs: Needs) -> tuple[Needs, Needs]:
        """The flats to prefetch now, and those to request now so that they are launched at the next unit."""
        if visit is None:
            return {}, {}
        self._order.record(visit, needs)
        soon: dict[FlatParam, Precision] = {}
        ahead = 0
        for following in self._order.after(visit) if self.limits.live and self.limits.prefetch else ():
            numel = sum(flat.layout.numel for flat in following if not flat.is_unsharded)
            # The next unit is prefetched however large it is, or every all-gather would hold the device up.
            if ahead and (ahead >= self.limits.prefetch or ahead + numel > self.limits.live):
                return soon, following
            soon |= following
            ahead += numel
        return soon, {}

    def _prefetch(self, needs: Needs) -> None:
        """A buffer of the other precision is replaced only by `unshard`, which first commits writes to it."""
        self._request(
            {flat: needs[flat] for flat in needs if flat.state is FlatState.SHARDED and flat.requested is None}
        )

    def _request(self, needs: Needs) -> None:
        for flat, precision in needs.items():
            if flat.requested != precision:
                flat.set_requested(precision)
                self._executor.request(ALL_GATHER_KINDS[precision], flat)
                if not flat.is_unsharded:
                    self._next_use[flat] = math.inf

    def _make_room(self, coming: int, in_use: Needs) -> None:
        """Drop the buffers that are not worth keeping, and then those needed last, until the rest fit the limit."""
        self._next_use = {
            flat: due for flat, due in self._next_use.items() if flat.buffer or flat.requested is not None
        }
        idle = [flat for flat in self._next_use if flat.buffer and flat not in self.retained]
        live = coming + sum(flat.layout.numel for flat in idle if flat not in in_use)
        for flat in sorted(idle, key=lambda flat: -self._next_use[flat]):
            if self._next_use[flat] < math.inf and live <= self.limits.live:
                break
            if flat not in self._expected and not flat.in_use:
                self._evict(flat)
                live -= flat.layout.numel

    def _evict(self, flat: FlatParam) -> None:
        if flat.writes.find():
            self._executor.request(RequestKind.COMMIT_WRITES, flat)
            self._executor.flush()
        if flat.buffer:
            flat.drop_buffer()


def _is_updated_next(flat: FlatParam) -> bool:
    return flat.placement.trainable and flat.takes_grads and flat.grad.accumulation.is_boundary
