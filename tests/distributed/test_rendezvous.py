"""A model check of all kinds of waits. Any two ranks must launch their common collectives in one order."""

import contextlib
import itertools
import random

import pytest

from support.fake_network import FakeNetwork
from truezero.core.launch_queue import LaunchQueue, Series
from truezero.distributed.coordinator import Phase, RequestKind, Round
from truezero.distributed.rendezvous import Arrival, Rendezvous
from truezero.errors import RankError, UsageError


def seeds(few, many):
    return pytest.mark.parametrize(
        "seeds", [range(few), pytest.param(range(few, many), marks=pytest.mark.slow)], ids=["few", "many"]
    )


class Rank:
    """Waits as the executor and the script's collectives do. A launch may block until all members make it."""

    def __init__(self, coordinator, watchdog, launches_block):
        self.launched, self._launches_block = [], launches_block
        self.coordinator, self.watchdog, self.rank = coordinator, watchdog, watchdog.rank
        self.waits = Rendezvous(coordinator, watchdog, self.execute)
        self.queue = LaunchQueue(self.waits)

    def launch(self, members, name):
        self.launched.append((members or range(self.watchdog.size), name))
        if self._launches_block:
            self.start(members, "device", name)()

    def start(self, members, backend, name):
        return self.watchdog.network.start(self.rank, (backend, members), members or range(self.watchdog.size), name)

    def execute(self, rounds):
        agreed = Round([], Phase.WORKING, [])
        for agreed in rounds:
            for request in agreed.requests:
                self.launch(None, request[:2])
            if agreed.has_announcements:
                self.queue.launch_announced()
            if any(request.kind is RequestKind.COMMIT_WRITES for request in agreed.requests):
                self.waits.abandon_waits()
                raise UsageError("refused")
        return agreed

    def gather(self, target=0, kind=RequestKind.ALL_GATHER):
        self.coordinator.request(kind, target)
        self.execute(self.coordinator.post())
        self.execute(self.coordinator.receive())

    def evaluate(self):
        self.gather()
        self.waits.wait(Phase.AFTER_FORWARD)

    def meet(self, members, name):
        came = self.waits.meet(Arrival("exchanging", name, self.rank, members))
        assert came == {rank: rank for rank in members or range(self.watchdog.size)}
        self.launch(members, name)

    def call_later(self, members, name):
        return self.queue.add(Series(hash(("device", members)), members), lambda: self.launch(members, name))

    def call(self, members, name):
        try:
            self.finish(call := self.call_later(members, name))
        finally:
            if not call.launched.done():
                self.queue.withdraw(call)

    def finish(self, call):
        if not call.launched.done():
            self.queue.wait_for_launch(call)
        call.launched.result(0)

    def start_on_host(self, members, name):
        call = self.queue.add(Series(hash(("host", members)), members, on_host=True), lambda: None)
        self.queue.launch(call)
        return self.watchdog.listen(self.start(members, "host", name)), call.arrival

    def call_on_host(self, members, name):
        ended, arrival = self.start_on_host(members, name)
        self.waits.serve_until([ended], arrival)
        assert set(ended.result(0)) == {name}

    def poll(self, members, name):
        ended, arrival = self.start_on_host(members, name)
        while not self.watchdog.is_any_done([ended]):
            self.waits.poll(arrival)

    def come(self, layer):
        return self.waits.meet_whoever_comes(Phase.IN_FORWARD, Arrival("routing", layer, order=(layer,)))


def check(size, seed, script):
    def main(coordinator, watchdog):
        this = Rank(coordinator, watchdog, launches_block=seed % 3 == 0)
        return script(this), this.launched

    try:
        results, launched = zip(*FakeNetwork(size, seed).run(main), strict=True)
        for pair in itertools.combinations(range(size), 2):
            first, second = ([each for each in launched[rank] if set(pair) <= set(each[0])] for rank in pair)
            assert first == second
        return list(results)
    except BaseException as error:
        error.add_note(f"seed {seed}")
        raise


def draw_members(draw, size):
    members = tuple(sorted(draw.sample(range(size), draw.randint(2, size))))
    return members if len(members) < size else None


@pytest.mark.parametrize("size", [3, 4, 6])
@seeds(12, 150)
def test_waits_of_all_kinds_keep_one_launch_order_and_none_is_taken_for_stuck(size, seeds):
    def script(this):
        shared, own, open_calls = random.Random(seed), random.Random(f"{seed} {this.rank}"), []
        groups = [draw_members(shared, size) for _ in range(3)]
        for name in range(12):
            members, how = shared.choice(groups), shared.choice(["meet", "call", "call_on_host"])
            own.choice([this.evaluate, lambda: this.come(own.randrange(2)), this.gather, *[lambda: None] * 5])()
            if this.rank not in (members or range(size)):
                continue
            if how == "call" and own.random() < 0.4:
                open_calls.append(this.call_later(members, name))
            else:
                getattr(this, "poll" if how == "call_on_host" and own.random() < 0.3 else how)(members, name)
            if open_calls and own.random() < 0.3:
                this.finish(open_calls.pop(own.randrange(len(open_calls))))
        for call in open_calls:
            this.finish(call)
        this.meet(None, "step")

    for seed in seeds:
        check(size, seed, script)


@seeds(60, 600)
def test_a_round_that_ends_as_a_subgroup_meets_comes_after_it_on_all_members_or_on_none(seeds):
    def script(this):
        for name in range(3):
            this.meet((0, 1), name) if this.rank < 2 else None
            this.gather(name) if this.rank else None
        this.meet(None, "step")

    for seed in seeds:
        check(3, seed, script)


@seeds(10, 200)
def test_all_ranks_come_to_each_layer_however_long_their_subgroups_take(seeds):
    def script(this):
        pair, came = (0, 1) if this.rank < 2 else (2, 3), []
        for layer in (0, 1, 0, 1):
            for name in range(1 + 2 * pair[0]):
                (this.meet if name % 2 else this.call_on_host)(pair, name)
            came.append(len(this.come(layer)))
            if layer:
                this.meet(pair, "last")
                assert this.waits.wait(Phase.AFTER_BACKWARD).phases == (Phase.AFTER_BACKWARD,) * 4
        return came

    for seed in seeds:
        assert check(4, seed, script) == [[4] * 4] * 4


@seeds(10, 100)
def test_a_rank_goes_on_without_one_that_waits_for_it_or_skips_the_layer(seeds):
    def script(this):
        came = [list(this.come(layer)) for layer in [[0, 1], [], [1]][this.rank]]
        this.meet((0, 1), "pair") if this.rank < 2 else None
        this.meet(None, "step")
        return came

    for seed in seeds:
        assert check(3, seed, script) == [[[0], [0, 2]], [], [[0, 2]]]


@seeds(10, 100)
def test_a_subgroup_needs_no_rank_outside_it(seeds):
    def script(this):
        for how in (this.meet, this.call, this.call_on_host, this.poll) if this.rank < 3 else ():
            how((0, 1, 2), how.__name__)

    for seed in seeds:
        check(4, seed, script)


STUCK = {
    "alone before a step": [("meet", (0, 1)), ("meet", None), ("meet", None)],
    "alone before a barrier": [("meet", (0, 1)), ("call", None), ("call", None)],
    "a collective before a step": [("call", (0, 1)), ("meet", None), ("call", None)],
    "in a circle": [("meet", (0, 1)), ("call", (1, 2)), ("meet", (0, 2))],
    "two of three": [("meet", (0, 1, 2)), ("meet", (0, 1, 2)), ("call", None), ("call", None)],
}


@pytest.mark.parametrize("waits", STUCK.values(), ids=STUCK)
@seeds(5, 100)
def test_ranks_that_wait_for_each_other_all_get_an_error_and_can_go_on(waits, seeds):
    def script(this):
        how, members = waits[this.rank]
        this.evaluate() if this.rank == seed % 3 else None
        with pytest.raises(RankError, match=r"(?s)doing different things.*0.*, which needs ranks 0, 1"):
            getattr(this, how)(members, "in vain")
        for how, members in waits:
            getattr(this, how)(members, "again") if this.rank in (members or [this.rank]) else None
        this.meet(None, "step")
        return this.watchdog.network

    for seed in seeds:
        network = check(len(waits), seed, script)[0]
        assert all(receive.is_ready() for receive, *_ in network.listeners)


@seeds(5, 100)
def test_ranks_stuck_on_gloo_get_an_error_while_another_polls(seeds):
    def script(this):
        if this.rank == 2:
            _, arrival = this.start_on_host(None, "never answered")
            while len(stopped) < 2 and not this.watchdog.is_any_done([]):
                this.waits.poll(arrival)
            return
        with pytest.raises(RankError, match="each at a different collective"):
            this.call_on_host((0, 1), "alone") if this.rank else this.meet(None, "step")
        stopped.append(this.rank)

    for seed in seeds:
        stopped = []
        check(3, seed, script)


@pytest.mark.parametrize("members", [(0, 1), None], ids=["subgroup", "all ranks"])
def test_members_at_different_layers_get_an_error(members):
    def script(this):
        if this.rank in (members or range(3)):
            with pytest.raises(RankError, match=r"(?s)rank 0: exchanging at layer 0.*rank 1: exchanging at layer 1"):
                this.meet(members, f"layer {this.rank}")
            this.meet(members, "layer 2")
        this.meet(None, "step")

    check(3, 0, script)


@seeds(20, 300)
def test_a_round_that_raises_leaves_no_note_for_a_later_meeting(seeds):
    def script(this):
        with contextlib.suppress(UsageError):
            if this.rank == 3:
                this.gather(kind=RequestKind.COMMIT_WRITES)
            for name in range(3):
                this.meet((0, 1, 2), name)
            this.meet(None, "never reached")
        this.waits.wait(Phase.AFTER_USE)
        this.meet((0, 1, 2), "again") if this.rank < 3 else None
        this.meet(None, "step")

    for seed in seeds:
        check(4, seed, script)
