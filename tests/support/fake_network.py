"""Ranks as threads over a fake channel, for model checks. One runs at a time, and a seeded draw picks the next."""

import random
import threading
from collections import Counter, defaultdict
from concurrent.futures import Future

from truezero.distributed.coordinator import Coordinator


class FakeNetwork:
    """Messages that a rank awaits on another thread arrive at any later time, and every bounded wait may run out."""

    def __init__(self, size, seed):
        self.size, self._random = size, random.Random(seed)
        # How many messages each (name, rank) has sent, and the values by rank in each (name, number).
        self.sent, self._exchanges = Counter(), defaultdict(dict)
        self.store = {}
        self._turns = [threading.Semaphore(0) for _ in range(size)]
        self._ended = threading.Semaphore(0)
        # What each unfinished rank needs before it can go on, and the waits on other threads.
        self._needs = dict.fromkeys(range(size), lambda: True)
        self.listeners = []

    def start(self, rank, name, members, value):
        self.sent[name, rank] += 1
        (values := self._exchanges[name, self.sent[name, rank]])[rank] = value
        return _Receive(self, rank, members, values)

    def draw_speed(self):
        """The chance that a listening thread runs when it could. Races show when one is far slower than the next."""
        return self._random.choice([1, 0.3, 0.01])

    def pause(self, rank, is_ready=lambda: True):
        self._needs[rank] = is_ready
        if (chosen := self._choose()) != rank:
            (self._ended if chosen is None else self._turns[chosen]).release()
            self._turns[rank].acquire()

    def _choose(self):
        while True:
            ready = [rank for rank, is_ready in self._needs.items() if is_ready()]
            ready += [each for each in self.listeners if each[0].is_ready()]
            if not isinstance(chosen := self._random.choice(ready or [None]), tuple):
                return chosen
            if len(ready) == 1 or self._random.random() < chosen[2]:
                self.listeners.remove(chosen)
                chosen[1].set_result(chosen[0].values())

    def run(self, script):
        """Each rank's result of `script(coordinator, watchdog)`."""
        results, errors = {}, []

        def main(rank):
            self._turns[rank].acquire()
            try:
                results[rank] = script(Coordinator(_Channel(self, rank)), _Watchdog(self, rank))
            except BaseException as error:
                errors.append(error)
            del self._needs[rank]
            chosen = None if errors else self._choose()
            (self._ended if chosen is None else self._turns[chosen]).release()

        for rank in range(self.size):
            threading.Thread(target=main, args=(rank,), daemon=True).start()
        self._turns[self._choose()].release()
        assert self._ended.acquire(timeout=100), "livelock"
        if errors:
            raise errors[0]
        assert not self._needs, f"deadlock of ranks {list(self._needs)}"
        return [results[rank] for rank in range(self.size)]


class _Receive:
    def __init__(self, network, rank, members, values):
        self._network, self._rank, self._members, self._values = network, rank, members, values

    def is_ready(self):
        return len(self._values) == len(self._members)

    def values(self):
        return [self._values[member] for member in self._members]

    def __call__(self):
        self._network.pause(self._rank, self.is_ready)
        return self.values()


class _Channel:
    def __init__(self, network, rank):
        self._network, self._rank = network, rank

    def start(self, value):
        return self.start_among(range(self._network.size), "rounds", value)

    def start_among(self, members, tag, value):
        self._network.pause(self._rank)
        return self._network.start(self._rank, tag, members, value)


class _Watchdog:
    def __init__(self, network, rank):
        self.network, self.rank, self.size = network, rank, network.size

    def listen(self, receive):
        self.network.listeners.append((receive, future := Future(), self.network.draw_speed()))
        return future

    def is_any_done(self, futures, seconds=0):
        is_done = any(future.done() for future in futures)
        self.network.pause(self.rank)
        return is_done or bool(seconds and any(future.done() for future in futures))

    def wait_for_any(self, futures, since=None):
        self.network.pause(self.rank, lambda: any(future.done() for future in futures))

    def result_of(self, future):
        self.wait_for_any([future])
        return future.result()

    def ask_store(self, question):
        self.network.pause(self.rank)
        return question(self)

    def compare_set(self, key, _, value):
        return self.network.store.setdefault(key, value.encode())

    def delete_key(self, key):
        self.network.store.pop(key, None)
