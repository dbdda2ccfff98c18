"""Decides which flats are whole: those in use, those needed next, and as many others as the user's limits allow."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from truezero.sharding.edits import edited
from truezero.sharding.flat import Flat
from truezero.sharding.places import prefetch
from truezero.sharding.store import is_visible
from truezero.transport.agreement import Agreement, Verb, serves

# Flats, each with whether its values must be exact and not quantised.
Needs = Mapping[Flat, bool]


@dataclass(frozen=True)
class Limits:
    """In elements, beyond the flats in use."""

    live: int = 0
    reuse_distance: int = 0
    prefetch: int = 0


class Visit(NamedTuple):
    phase: str
    unit: Hashable


class Order:
    """Which unit followed which the last time. A hint for prefetching and nothing more."""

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


class Gatherer:
    def __init__(self, agreement: Agreement, limits: Limits) -> None:
        self._agreement, self.limits = agreement, limits
        self._order = Order()
        self._asked: dict[Flat, bool] = {}
        # Whole flats that nothing holds, with the time at which each should be needed again.
        self._idle: dict[Flat, float] = {}
        self._expected: set[Flat] = set()
        # Time passes in elements used, which is how reuse distance is defined.
        self._clock = 0
        self._released: dict[Flat, tuple[int, str]] = {}
        self._distances: dict[tuple[Flat, str], int] = {}

    def hold(self, needs: Needs, visit: Visit | None = None) -> None:
        """Make the parameters whole and plain, until as many releases as holds."""
        if any(not flat.pins for flat in needs):
            self._agreement.engage()
        soon, later = self._look_ahead(visit, needs)
        self._expected = {*needs, *soon}
        for flat, exact in needs.items():
            if flat.copy and not flat.holds and not _has_copy(flat, exact):
                self._evict(flat)
        self._trim(coming=sum(flat.layout.numel for flat in soon if not flat.copy), in_use=needs)
        self._agreement.conclude()
        while not all(_has_copy(flat, exact) for flat, exact in needs.items()):
            self._ask({**needs, **soon})
            self._agreement.insist()
        self._ask({**soon, **later})
        self._agreement.post()
        for flat in needs:
            flat.show()
        for flat in needs:
            flat.holds += 1
            self._idle.pop(flat, None)
            if released := self._released.pop(flat, None):
                self._distances[flat, released[1]] = self._clock - released[0]
        self._clock += sum(flat.layout.numel for flat in needs)

    def release(self, flat: Flat, phase: str, *, update_follows: bool = False) -> None:
        """The copy stays until room is next made, so a unit that is entered again at once finds it."""
        flat.holds -= 1
        if flat.holds == 0:
            flat.hide()
            self._released[flat] = self._clock, phase
            distance = self._distances.get((flat, phase), 1)
            worth_keeping = distance <= self.limits.reuse_distance and not (update_follows and flat.trainable)
            self._idle[flat] = self._clock + distance if worth_keeping and self.limits.reuse_distance else math.inf

    def rest(self, keep: Needs) -> None:
        """Before control returns to the script: nothing stays in flight, or beyond the limits apart from `keep`."""
        self._order.end()
        self._agreement.insist()
        self._asked.clear()
        self._expected = set(keep)
        for flat in self._idle:
            if flat.copy:
                flat.copy.wait()
        self._trim(coming=0, in_use=keep)

    def drop(self, flat: Flat) -> None:
        if flat.copy:
            flat.copy.wait()
        flat.copy = None
        self._idle.pop(flat, None)

    def receive(self, flat: Flat, exact: bool) -> None:
        """Take part in a gather that some rank asked for."""
        copy = flat.gather(exact)
        assert copy.transfer is not None
        wanted = self._asked.get(flat) == exact
        if wanted:
            del self._asked[flat]
            self._agreement.withdraw(_verb(exact), flat.number)
        if wanted and not _has_copy(flat, exact):
            self.drop(flat)
            flat.copy = copy
            if not flat.holds:
                self._idle[flat] = math.inf
        else:
            self._agreement.follow(copy.transfer)

    def _look_ahead(self, visit: Visit | None, needs: Needs) -> tuple[Needs, Needs]:
        """What should be on its way now, and what to agree on now so that it can leave at the next unit."""
        if visit is None:
            return {}, {}
        self._order.record(visit, needs)
        soon: dict[Flat, bool] = {}
        ahead = 0
        for following in self._order.after(visit):
            numel = sum(flat.layout.numel for flat in following if not flat.holds)
            if numel > self.limits.live or not self.limits.prefetch:
                break
            if ahead >= self.limits.prefetch or ahead + numel > self.limits.live:
                return soon, following
            soon |= following
            ahead += numel
        return soon, {}

    def _ask(self, needs: Needs) -> None:
        for flat, exact in needs.items():
            # Replacing a copy of the other kind waits for the hold itself, which first settles edits to it.
            if (
                not _has_copy(flat, exact)
                and (flat.holds or not flat.current_copy())
                and self._asked.get(flat) != exact
            ):
                self._asked[flat] = exact
                self._agreement.ask(_verb(exact), flat.number)
                prefetch(flat.rounded.values if flat.rounded else flat.master)

    def _trim(self, coming: int, in_use: Needs) -> None:
        live = coming + sum(flat.layout.numel for flat in self._idle if flat not in in_use)
        for flat, due in sorted(self._idle.items(), key=lambda item: -item[1]):
            if due < math.inf and live <= self.limits.live:
                break
            if flat not in self._expected and not is_visible(flat):
                self._evict(flat)
                live -= flat.layout.numel

    def _evict(self, flat: Flat) -> None:
        if edited(flat):
            self._agreement.ask(Verb.SETTLE, flat.number)
            self._agreement.insist()
        self.drop(flat)


def _has_copy(flat: Flat, exact: bool) -> bool:
    copy = flat.current_copy()
    return copy is not None and (copy.exact == exact or (copy.exact and is_visible(flat)))


def _verb(exact: bool) -> Verb:
    return Verb.GATHER_EXACT if exact else Verb.GATHER


@serves(Verb.GATHER)
def _serve_gather(flat: Any, details: list[Any]) -> None:
    flat.gatherer.receive(flat, exact=False)


@serves(Verb.GATHER_EXACT)
def _serve_exact_gather(flat: Any, details: list[Any]) -> None:
    flat.gatherer.receive(flat, exact=True)
