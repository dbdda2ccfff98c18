"""Decides which rank computes each row. It is a pure function of whole numbers, so all ranks get the same answer.

A rank's load is the cost of its rows, with each shared prefix counted once. The search starts with every row at home.
It then relieves the busiest rank again and again, by the best single move or swap of a row or of a group of rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Rows move only if that takes this share off the busiest rank's load, and a further step only if it takes the second.
_LEAST_GAIN, _LEAST_STEP = 0.03, 0.005
# What sending a row counts as, in shares of its own cost: inside a node, and between nodes.
_NEAR, _FAR = 0.01, 0.1
# A prefix that two ranks must then compute counts this much again, so that a group splits only for a large gain.
_REPEATED = 0.5
# These bound the search: its steps, and how many ranks the busiest one considers in a step.
_STEPS_FOR_EACH_RANK, _PARTNERS = 4, 3


class Row(NamedTuple):
    # Rows share a prefix only if they start in the same column.
    start: int
    # One for each token that is computed. Equal keys are equal tokens.
    keys: np.ndarray


class Costs(NamedTuple):
    # The length of a row whose attention costs as much as all its other work.
    break_even: int
    shares_prefixes: bool

    def of(self, length: int) -> int:
        return length * (self.break_even + length)


class Plan(NamedTuple):
    # By rank, for each of its rows: the rank that computes it.
    hosts: list[list[int]]
    # By rank, before and after, in the unit of `Costs.of`.
    home_loads: list[float]
    loads: list[float]

    @property
    def moves(self) -> bool:
        return any(host != rank for rank, hosts in enumerate(self.hosts) for host in hosts)


def plan_rows(batches: Sequence[Sequence[Row]], costs: Costs, nodes: Sequence[int]) -> Plan:
    """`batches` and `nodes` have an entry for each rank. Every rank keeps some row."""
    homes = np.repeat(np.arange(len(batches)), [len(batch) for batch in batches])
    search = _Search([row for batch in batches for row in batch], costs, homes, np.asarray(nodes))
    home_loads = search.loads
    hosts, loads = homes, home_loads
    for _ in range(_STEPS_FOR_EACH_RANK * len(batches)):
        if not search.relieve_busiest():
            break
        if search.loads.max() < min(loads.max(), (1 - _LEAST_GAIN) * home_loads.max()):
            hosts, loads = search.hosts.copy(), search.loads
    return Plan([hosts[homes == rank].tolist() for rank in range(len(batches))], home_loads.tolist(), loads.tolist())


def _prefixes(rows: list[Row], costs: Costs) -> tuple[np.ndarray, np.ndarray]:
    """Cuts the shared prefixes into runs. Returns `[runs, rows]`, 1 where a row has a run, and the runs' costs."""
    members, weights = [], []
    order = sorted(range(len(rows)), key=lambda at: (rows[at].start, rows[at].keys.tobytes()))
    # The prefixes that are still open: their lengths, and the first place in `order` that has them.
    stack = [(0, 0)]
    for place in range(len(order) if costs.shares_prefixes else 0):
        common = _common_length(rows[order[place]], rows[order[place + 1]]) if place + 1 < len(order) else 0
        first = place
        while stack[-1][0] > common:
            length, first = stack.pop()
            members.append(np.bincount(order[first : place + 1], minlength=len(rows)))
            weights.append(costs.of(length) - costs.of(max(stack[-1][0], common)))
        if stack[-1][0] < common:
            stack.append((common, first))
    return np.array(members, float).reshape(len(members), len(rows)), np.array(weights, float)


def _common_length(first: Row, second: Row) -> int:
    length = min(len(first.keys), len(second.keys)) if first.start == second.start else 0
    differing = np.flatnonzero(first.keys[:length] != second.keys[:length])
    return int(differing[0]) if len(differing) else length


class _Choices(NamedTuple):
    """Sets of rows that a rank can give away, one to a line: none, each row, and each group with a common prefix."""

    rank: np.ndarray
    rows: np.ndarray  # [choices, rows]
    is_everything: np.ndarray
    # The load of the rows that go, and of those that stay, if they were alone on a rank.
    going: np.ndarray
    staying: np.ndarray
    # [choices, runs]: whether a row that goes has a run, and whether one that stays has.
    runs_going: np.ndarray
    runs_staying: np.ndarray


class _Search:
    def __init__(self, rows: list[Row], costs: Costs, homes: np.ndarray, nodes: np.ndarray) -> None:
        self.hosts, self._nodes = homes.copy(), nodes
        self._members, self._weights = _prefixes(rows, costs)
        self._unshared = np.array([costs.of(len(row.keys)) for row in rows], float) - self._weights @ self._members
        self._choices = [self._choices_of(rank) for rank in range(len(nodes))]

    @property
    def loads(self) -> np.ndarray:
        return np.array([each.staying[0] for each in self._choices])

    def _choices_of(self, rank: int) -> _Choices:
        own = np.flatnonzero(self.hosts == rank)
        members, unshared = self._members[:, own], self._unshared[own]
        going = np.vstack([np.zeros(len(own)), np.eye(len(own)), members[members.sum(1) > 1]])
        rows = np.zeros((len(going), len(self.hosts)), bool)
        rows[:, own] = going
        runs = [each @ members.T > 0 for each in (going, 1 - going)]
        loads = going @ unshared + runs[0] @ self._weights, (1 - going) @ unshared + runs[1] @ self._weights
        return _Choices(np.full(len(rows), rank), rows, going.sum(1) == len(own), *loads, *runs)

    def relieve_busiest(self) -> bool:
        """Make the best exchange between the busiest rank and another. False if none is worth it."""
        loads = self.loads
        own = self._choices[busiest := int(loads.argmax())]
        runs = np.flatnonzero(own.runs_staying[0])
        weights, fares = self._weights[runs], np.where(self._nodes == self._nodes[busiest], _NEAR, _FAR)
        in_common = np.array([each.runs_staying[0, runs] @ weights for each in self._choices])
        ranks = [
            rank for rank in (loads - in_common + fares * loads[busiest]).argsort(kind="stable") if rank != busiest
        ]
        others = _Choices(*map(np.concatenate, zip(*(self._choices[rank] for rank in ranks[:_PARTNERS]), strict=True)))
        # [own choices, others' choices]: the two ranks' loads after the exchange.
        here, there = own.staying[:, None] + others.going, own.going[:, None] + others.staying
        here -= (own.runs_staying[:, runs] * weights) @ others.runs_going[:, runs].T
        there -= (own.runs_going[:, runs] * weights) @ others.runs_staying[:, runs].T
        repeated = here + there - loads[busiest] - loads[others.rank]
        scores = (
            np.maximum(here, there) + _REPEATED * repeated + fares[others.rank] * (own.going[:, None] + others.going)
        )
        scores[own.is_everything[:, None] & ~others.rows.any(1)] = np.inf
        scores[0, others.is_everything] = np.inf
        given, taken = np.unravel_index(scores.argmin(), scores.shape)
        if scores[given, taken] >= (1 - _LEAST_STEP) * loads[busiest]:
            return False
        other = int(others.rank[taken])
        self.hosts[own.rows[given]], self.hosts[others.rows[taken]] = other, busiest
        self._choices[busiest], self._choices[other] = self._choices_of(busiest), self._choices_of(other)
        return True
