"""A model check of the coordinator: ranks on random paths, interleaved at random, over a fake channel."""

import itertools
import random

import pytest

from support.fake_network import FakeNetwork
from truezero.distributed.coordinator import Phase, RequestKind
from truezero.distributed.rendezvous import Arrival, Rendezvous


class Rank:
    """Uses a coordinator as the executor does, and records what it would launch."""

    def __init__(self, coordinator, watchdog, seed):
        self.coordinator, self.draw = coordinator, random.Random(seed)
        self.waits = Rendezvous(coordinator, watchdog, self.execute)
        self.launched, self.unanswered = [], set()
        # The reductions that this rank has asked for, and those whose gradients it counts as present.
        self.asked, self.present = set(), []

    def execute(self, rounds):
        agreed = None
        for agreed in rounds:
            for request in agreed.requests:
                if request.kind in (RequestKind.REDUCE, RequestKind.MARK_PRESENT):
                    self.present.append(request.target)
                if request.kind is RequestKind.JOIN_REDUCE:
                    self.launched.append(request._replace(kind=RequestKind.REDUCE))
                elif request.kind is not RequestKind.MARK_PRESENT:
                    self.launched.append(request)
                self.unanswered.discard((request.kind, request.target))
                if request.kind is RequestKind.ALL_GATHER:
                    self.coordinator.withdraw(request.kind, request.target)
        return agreed

    def all_gather(self, value):
        return list(self.waits.meet(Arrival("stepping", value=value)).values())

    def work(self):
        for _ in range(self.draw.randrange(5)):
            kind, target = self.draw.choice(list(RequestKind)[:5]), self.draw.randrange(4)
            self.coordinator.request(kind, target, self.draw.randrange(2))
            self.unanswered.add((kind, target))
            actions = self.draw.choice([["post"], ["post", "receive"], ["receive"], []])
            for action in actions:
                self.execute(getattr(self.coordinator, action)())
            assert actions != ["post", "receive"] or not self.unanswered

    def step(self, value):
        """Any number of passes of any kind, and then the point at which all ranks must arrive."""
        for _ in range(self.draw.randrange(4)):
            self.work()
            self.waits.wait(self.draw.choice(list(Phase)[1:-2]))
            assert not self.unanswered
        self.work()
        return self.all_gather(value)

    def routine_step(self, slip_chance, depth=8):
        """Two passes over the units, each of which this rank may skip, or end the pass at."""
        self.asked, self.present = set(), []
        for phase, kind in (Phase.AFTER_FORWARD, RequestKind.ALL_GATHER), (Phase.AFTER_BACKWARD, RequestKind.REDUCE):
            for target in range(depth):
                slip = self.draw.random() < slip_chance and self.draw.choice(["skip", "stop"])
                if slip == "stop":
                    break
                if not slip:
                    self.coordinator.request(kind, target)
                    self.unanswered.add((kind, target))
                    self.asked |= {target} if kind is RequestKind.REDUCE else set()
                    self.execute(self.coordinator.post())
            self.waits.wait(phase)
            assert not self.unanswered
        asked = set().union(*self.all_gather(self.asked))
        assert set(self.present) == asked
        self.coordinator.forecast.end_step()
        return self.present


@pytest.mark.parametrize("size", [1, 2, 3, 5, 16])
@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, 200), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_paths_give_one_launch_order_and_no_deadlock(size, seeds):
    for seed in seeds:

        def script(coordinator, watchdog, seed=seed):
            rank, this = watchdog.rank, Rank(coordinator, watchdog, f"{seed} {watchdog.rank}")
            for step in range(4):
                assert this.step((step, rank)) == [(step, other) for other in range(size)]
                assert coordinator.all_gather_in_step(rank) == list(range(size))
            return this.launched

        first, *others = FakeNetwork(size, seed).run(script)
        assert first, seed
        assert all(other == first for other in others), seed


@pytest.mark.parametrize("size", [2, 3, 16])
@pytest.mark.parametrize("together", [False, True], ids=["alone", "together"])
@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 80), marks=pytest.mark.slow)], ids=["few", "many"])
def test_ranks_that_leave_a_forecast_keep_one_launch_order_and_count_the_same_gradients(size, together, seeds):
    for seed in seeds:

        def script(coordinator, watchdog, seed=seed):
            this = Rank(coordinator, watchdog, seed if together else f"{seed} {watchdog.rank}")
            present = [this.routine_step(chance) for chance in (0, 0.15, 0, 0, 0.3 / size, 0)]
            return this.launched, present

        first, *others = FakeNetwork(size, seed).run(script)
        assert all(other == first for other in others), seed


def messages_in_each_step(depths):
    network = FakeNetwork(2, 0)

    def script(coordinator, watchdog):
        this, counts = Rank(coordinator, watchdog, 0), [0]
        for depth in depths:
            this.routine_step(0, depth)
            counts.append(network.sent["rounds", watchdog.rank])
        return [after - before for before, after in itertools.pairwise(counts)]

    return network.run(script)[0]


def test_a_repeated_pass_takes_two_messages():
    assert messages_in_each_step([8, 8, 8]) == [19, 5, 5]


def test_after_a_wrong_forecast_the_path_must_repeat_first():
    assert messages_in_each_step([8, 4, 4, 4, 4])[2:] == [11, 5, 5]


def test_the_check_finds_a_rank_that_leaves_without_waiting():
    def script(coordinator, watchdog):
        if watchdog.rank:
            coordinator.request(RequestKind.ALL_GATHER, 0)
            list(coordinator.post())
            list(coordinator.receive())

    with pytest.raises(AssertionError, match=r"deadlock of ranks \[1\]"):
        FakeNetwork(2, 0).run(script)


def test_a_rank_in_an_earlier_phase_goes_on_first():
    def script(coordinator, watchdog):
        this = Rank(coordinator, watchdog, 0)
        if watchdog.rank:
            this.waits.wait(Phase.AFTER_FORWARD)
            coordinator.request(RequestKind.REDUCE, 7, "mine")
        this.waits.wait(Phase.AFTER_BACKWARD)
        return this.launched

    assert FakeNetwork(2, 0).run(script) == [[(RequestKind.REDUCE, 7, ["mine"])]] * 2
