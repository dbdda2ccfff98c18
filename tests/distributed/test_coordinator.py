"""A model check of the coordinator: ranks on random paths, interleaved at random, over a fake channel."""

import itertools
import random
import threading

import pytest

from truezero.distributed.coordinator import Coordinator, Phase, RequestKind


class FakeNetwork:
    """Runs one rank at a time. A seeded draw picks the next, among those that do not wait for a missing message."""

    def __init__(self, size, seed):
        self.size, self._random = size, random.Random(seed)
        self._posts = [[] for _ in range(size)]
        self._turns = [threading.Semaphore(0) for _ in range(size)]
        self._handed_back = threading.Semaphore(0)
        # How many messages each unfinished rank needs from every other before it can go on.
        self._needs = dict.fromkeys(range(size), 0)

    def start(self, rank, value):
        self._pause(rank, 0)
        self._posts[rank].append(value)
        count = len(self._posts[rank])

        def receive():
            self._pause(rank, count)
            return [posts[count - 1] for posts in self._posts]

        return receive

    def _pause(self, rank, needs):
        self._needs[rank] = needs
        self._handed_back.release()
        self._turns[rank].acquire()

    def run(self, script):
        results = {}

        def main(rank):
            self._turns[rank].acquire()
            try:
                results[rank] = script(rank, Coordinator(FakeChannel(self, rank)))
            finally:
                del self._needs[rank]
                self._handed_back.release()

        for rank in range(self.size):
            threading.Thread(target=main, args=(rank,), daemon=True).start()
        while self._needs:
            arrived = min(map(len, self._posts))
            ready = [rank for rank, needs in self._needs.items() if needs <= arrived]
            assert ready, f"deadlock of ranks {list(self._needs)}"
            self._turns[self._random.choice(ready)].release()
            self._handed_back.acquire()
        return [results[rank] for rank in range(self.size)]


class FakeChannel:
    def __init__(self, network, rank):
        self.start = lambda value: network.start(rank, value)


class Rank:
    """Uses a coordinator as the executor does, and records what it would launch."""

    def __init__(self, coordinator, draw):
        self.coordinator, self.draw = coordinator, draw
        self.launched, self.unanswered = [], set()
        # The reductions that this rank has asked for, and those whose gradients it counts as present.
        self.asked, self.present = set(), []

    def execute(self, rounds):
        values = None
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
            values = agreed.values
        return values

    def work(self):
        for _ in range(self.draw.randrange(5)):
            kind, target = self.draw.choice(list(RequestKind)[:5]), self.draw.randrange(4)
            self.coordinator.request(kind, target, self.draw.randrange(2))
            self.unanswered.add((kind, target))
            action = self.draw.choice(["post", "flush", "receive", None])
            if action:
                self.execute(getattr(self.coordinator, action)())
            assert action != "flush" or not self.unanswered

    def step(self, value):
        """Any number of passes of any kind, and then the point at which all ranks must arrive."""
        for _ in range(self.draw.randrange(4)):
            self.work()
            self.execute(self.coordinator.wait(self.draw.choice(list(Phase)[1:-1])))
            assert not self.unanswered
        self.work()
        return self.execute(self.coordinator.wait(Phase.IN_ALL_GATHER_OBJECT, value))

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
            self.execute(self.coordinator.wait(phase))
            assert not self.unanswered
        asked = set().union(*self.execute(self.coordinator.wait(Phase.IN_ALL_GATHER_OBJECT, self.asked)))
        assert set(self.present) == asked
        self.coordinator.forecast.end_step()
        return self.present


@pytest.mark.parametrize("size", [1, 2, 3, 5, 16])
@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, 200), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_paths_give_one_launch_order_and_no_deadlock(size, seeds):
    for seed in seeds:

        def script(rank, coordinator, seed=seed):
            this = Rank(coordinator, random.Random(f"{seed} {rank}"))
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

        def script(rank, coordinator, seed=seed):
            this = Rank(coordinator, random.Random(seed if together else f"{seed} {rank}"))
            present = [this.routine_step(chance) for chance in (0, 0.15, 0, 0, 0.3 / size, 0)]
            return this.launched, present

        first, *others = FakeNetwork(size, seed).run(script)
        assert all(other == first for other in others), seed


def messages_in_each_step(depths):
    network = FakeNetwork(2, 0)

    def script(rank, coordinator):
        this, counts = Rank(coordinator, random.Random(rank)), [0]
        for depth in depths:
            this.routine_step(0, depth)
            counts.append(len(network._posts[rank]))
        return [after - before for before, after in itertools.pairwise(counts)]

    return network.run(script)[0]


def test_a_repeated_pass_takes_two_messages():
    assert messages_in_each_step([8, 8, 8]) == [19, 5, 5]


def test_after_a_wrong_forecast_the_path_must_repeat_first():
    assert messages_in_each_step([8, 4, 4, 4, 4])[2:] == [11, 5, 5]


def test_the_check_finds_a_rank_that_leaves_without_waiting():
    def script(rank, coordinator):
        if rank:
            coordinator.request(RequestKind.ALL_GATHER, 0)
            list(coordinator.flush())

    with pytest.raises(AssertionError, match=r"deadlock of ranks \[1\]"):
        FakeNetwork(2, 0).run(script)


def test_a_rank_in_an_earlier_phase_goes_on_first():
    def script(rank, coordinator):
        if rank:
            list(coordinator.wait(Phase.AFTER_FORWARD))
            coordinator.request(RequestKind.REDUCE, 7, "mine")
        return [request for agreed in coordinator.wait(Phase.AFTER_BACKWARD) for request in agreed.requests]

    assert FakeNetwork(2, 0).run(script) == [[(RequestKind.REDUCE, 7, ["mine"])]] * 2
