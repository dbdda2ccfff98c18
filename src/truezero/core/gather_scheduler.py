"""Decides which flats are gathered: those in use, those needed next, and as many others as the user's limits allow."""

import bisect
import contextlib
import enum
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from truezero.core.executor import ALL_GATHER_KINDS, Executor
from truezero.core.flat_param import FlatParam, FlatState
from truezero.core.unsharded import Precision
from truezero.distributed.coordinator import RequestKind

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


class _IdleBuffers:
    """The flats whose buffers nothing uses, with the time at which each should be needed again."""

    def __init__(self) -> None:
        self.numel = 0
        self._entries: dict[FlatParam, tuple[float, int, FlatParam]] = {}
        # The entries that no one holds, sorted. The last is dropped first.
        self._droppable: list[tuple[float, int, FlatParam]] = []
        self._holds = Counter[FlatParam]()
        self._serials = itertools.count()

    def __contains__(self, flat: FlatParam) -> bool:
        return flat in self._entries

    def add(self, flat: FlatParam, next_use: float) -> None:
        self.discard(flat)
        self._entries[flat] = next_use, -next(self._serials), flat
        self.numel += flat.layout.numel
        self._list(flat)

    def discard(self, flat: FlatParam) -> None:
        if flat in self._entries:
            self._unlist(flat)
            del self._entries[flat]
            self.numel -= flat.layout.numel

    def forget_dropped(self) -> None:
        """Others drop buffers too, as the update does."""
        for flat in [flat for flat in self._entries if not flat.buffer]:
            self.discard(flat)

    def hold(self, flat: FlatParam) -> None:
        """Keep the flat out of `needed_last_first` until `release`, whether or not it is idle now."""
        self._unlist(flat)
        self._holds[flat] += 1

    def release(self, flat: FlatParam) -> None:
        self._holds[flat] -= 1
        if not self._holds[flat]:
            del self._holds[flat]
            self._list(flat)

    def needed_last_first(self) -> Iterator[tuple[FlatParam, float]]:
        return ((flat, next_use) for next_use, _, flat in reversed(self._droppable))

    def _list(self, flat: FlatParam) -> None:
        if flat in self._entries and flat not in self._holds:
            bisect.insort(self._droppable, self._entries[flat])

    def _unlist(self, flat: FlatParam) -> None:
        if flat in self._entries and flat not in self._holds:
            del self._droppable[bisect.bisect_left(self._droppable, self._entries[flat])]


class _PrefetchWindow:
    """The units that followed the current one the last time, as far as the limits let them be prefetched.

    It slides along with the pass, and holds its flats' buffers. A wrong guess costs only time.
    """

    def __init__(self, limits: GatherLimits, idle: _IdleBuffers) -> None:
        self._limits, self._idle = limits, idle
        self._next: dict[Visit, tuple[Visit, Needs] | None] = {}
        self._last: Visit | None = None
        # Each unit in the window, with its flats and the elements that it adds to `_numel`.
        self._units: OrderedDict[Visit, tuple[Needs, int]] = OrderedDict()
        self._numel = 0
        # The flats in the window that had no buffer when last seen.
        self._missing: dict[FlatParam, Precision] = {}

    def move_to(self, visit: Visit | None, needs: Needs) -> tuple[Needs, Needs]:
        """The flats to prefetch now, and those to request now so that they are launched at the next unit."""
        if visit is None:
            self.clear()
            return {}, {}
        if visit != self._last:
            if self._last:
                self._next[self._last] = visit, needs
            self._last = visit
            if next(iter(self._units), None) == visit:
                self._pop()
            else:
                self.clear()
        later = self._extend(visit) if self._limits.live and self._limits.prefetch else {}
        self._missing = {flat: precision for flat, precision in self._missing.items() if not flat.buffer}
        return self._missing, later

    def end_pass(self) -> None:
        if self._last:
            self._next[self._last] = None
        self._last = None
        self.clear()

    def clear(self) -> None:
        while self._units:
            self._pop()

    def _extend(self, current: Visit) -> Needs:
        """Take units in until the window is full. Returns the flats of the first that is left out."""
        visit = next(reversed(self._units), current)
        while (following := self._next.get(visit)) and following[0] != current and following[0] not in self._units:
            visit, needs = following
            numel = sum(flat.layout.numel for flat in needs if not flat.is_unsharded)
            # The next unit is prefetched however large it is, or every all-gather would hold the device up.
            if self._numel and (self._numel >= self._limits.prefetch or self._numel + numel > self._limits.live):
                return needs
            self._units[visit] = needs, numel
            self._numel += numel
            self._missing |= needs
            for flat in needs:
                self._idle.hold(flat)
        return {}

    def _pop(self) -> None:
        needs, numel = self._units.popitem(last=False)[1]
        self._numel -= numel
        for flat in needs:
            self._idle.release(flat)
            self._missing.pop(flat, None)


class GatherScheduler:
    """Requests all-gathers ahead of use, and drops buffers when room is needed. Each engine has one.

    Its work for one unit does not grow with the number of units.
    """

    def __init__(self, executor: Executor, limits: GatherLimits) -> None:
        self._executor, self.limits = executor, limits
        self._retained: set[FlatParam] = set()
        # The flats that stay unsharded until the pass ends. See `UnitCalls.hold`.
        self.held: dict[FlatParam, None] = {}
        # The flats that a running `unshard` is about to bind. Their buffers must stay.
        self.unsharding: Needs = {}
        self._idle = _IdleBuffers()
        self._window = _PrefetchWindow(limits, self._idle)
        # The flats that this pass has requested, and those of them whose all-gather had not started when last seen.
        self._requested: dict[FlatParam, None] = {}
        self._unstarted: list[FlatParam] = []
        # Whether this pass has taken the buffers that others dropped out of `_idle`.
        self._has_recounted = False
        # Time passes in elements used, which is how reuse distance is defined.
        self._clock = 0
        self._resharded_at: dict[FlatParam, tuple[int, Pass]] = {}
        self._reuse_distances: dict[tuple[FlatParam, Pass], int] = {}
        self._learns = True

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """For passes that say nothing about the order of the next ones. They prefetch nothing."""
        learned = self._learns, self._reuse_distances, self._resharded_at, self._clock
        self._learns, self._reuse_distances, self._resharded_at = False, {}, {}
        try:
            yield
        finally:
            self._learns, self._reuse_distances, self._resharded_at, self._clock = learned

    def retain(self, flats: Iterable[FlatParam]) -> set[FlatParam]:
        """Keep these flats' buffers until they are stale, beside what `limits` allows. Returns those kept so far."""
        earlier, self._retained = self._retained, set(flats)
        self._window.clear()
        for flat in self._retained:
            self._idle.discard(flat)
        for flat in earlier:
            self._note_idle(flat, math.inf)
        return earlier

    def keeps(self, flat: FlatParam) -> bool:
        """Whether the flat is retained, and has been gathered since."""
        return flat in self._retained and flat.current_buffer is not None

    def release(self, flat: FlatParam) -> None:
        del self.held[flat]
        with self.unrecorded():
            self.reshard(flat, Pass.SCRIPT)

    def unshard(self, needs: Needs, visit: Visit | None = None) -> None:
        """Gather and unshard `needs`, and prefetch what followed `visit` the last time."""
        home = self._executor.home_stream
        self.unsharding = needs
        try:
            with home.entered():
                self._unshard(needs, visit)
        finally:
            self.unsharding = {}
        home.share(flat.bound_buffer.data for flat in needs)

    def _unshard(self, needs: Needs, visit: Visit | None) -> None:
        if any(not flat.open_blocks for flat in needs):
            self._executor.mark_needed()
        soon, later = self._window.move_to(visit if self._learns else None, needs)
        for flat, precision in needs.items():
            if flat.buffer and not flat.is_unsharded and not flat.has(precision):
                self._evict(flat)
        self._make_room(coming=sum(flat.layout.numel for flat in soon), in_use=needs)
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
            self._idle.discard(flat)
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
            self._note_idle(flat, self._clock + distance if worth_keeping else math.inf)

    def end_pass(self, keep: Needs) -> None:
        """Before control returns to the script: nothing stays in flight, or beyond the limits apart from `keep`."""
        for flat in [*self.held]:
            self.release(flat)
        self._window.end_pass()
        self._executor.flush()
        with self._executor.home_stream.entered():
            for flat in self._requested:
                flat.wait()
            self._make_room(coming=0, in_use=keep)
        self._requested, self._has_recounted = {}, False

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
                self._idle.discard(flat)
                self._requested[flat] = None
                self._unstarted.append(flat)

    def _note_idle(self, flat: FlatParam, next_use: float) -> None:
        if flat.buffer and not flat.is_unsharded and flat not in self._retained:
            self._idle.add(flat, next_use)

    def _make_room(self, coming: int, in_use: Needs) -> None:
        """Drop the buffers that are not worth keeping, and then those needed last, until the rest fit the limit."""
        for flat in self._unstarted:
            if flat not in self._idle:
                self._note_idle(flat, math.inf)
        self._unstarted = [flat for flat in self._unstarted if not flat.buffer and flat.requested is not None]
        if coming + self._idle.numel > self.limits.live and not self._has_recounted:
            self._idle.forget_dropped()
            self._has_recounted = True
        live = coming + self._idle.numel - sum(flat.layout.numel for flat in in_use if flat in self._idle)
        dropped = []
        for flat, next_use in self._idle.needed_last_first():
            if next_use < math.inf and live <= self.limits.live:
                break
            if flat not in in_use and not flat.in_use:
                dropped.append(flat)
                live -= flat.layout.numel
        for flat in dropped:
            self._evict(flat)

    def _evict(self, flat: FlatParam) -> None:
        if flat.buffer and flat.writes.find():
            self._executor.request(RequestKind.COMMIT_WRITES, flat)
            self._executor.flush()
        if flat.buffer:
            flat.drop_buffer()
        self._idle.discard(flat)


def _is_updated_next(flat: FlatParam) -> bool:
    return flat.placement.trainable and flat.takes_grads and flat.grad.step_state.is_boundary
