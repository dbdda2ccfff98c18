"""Bounds every wait for another rank, and turns one that fails into an error that says who was doing what."""

import concurrent.futures
import contextlib
import itertools
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from torch.distributed import Store

from truezero import torch_private
from truezero.config.blocks import DEFAULT_TIMEOUT_SECONDS
from truezero.distributed.timing import Stopwatch
from truezero.distributed.transfer import in_background
from truezero.errors import ConfigError, RankError, TruezeroError

# When one rank gives up, its connections close and the other waiting ranks follow within this time.
_REPORT_SECONDS = 3.0
_UNBOUNDED = timedelta(days=365)
# How gloo, NCCL and the store say that the fault lies with another rank.
_PEER_IS_GONE = re.compile(
    r"connection (closed|reset|refused)|closed by peer|broken pipe|socket closed|timed? ?out|remote process exited"
    r"|communicator was aborted|failed to recv|does not answer|read error|unable to connect",
    re.IGNORECASE,
)

T = TypeVar("T")


def name_ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank{'s' * (len(ranks) > 1)} {shown}"


def describe_ranks(activities: Iterable[str], ranks: Iterable[int] = ()) -> str:
    """One line for each distinct activity, given those of `ranks`, or else of all."""
    ranks_by_activity: dict[str, list[int]] = {}
    for rank, activity in zip(ranks or itertools.count(), activities, strict=False):
        ranks_by_activity.setdefault(activity, []).append(rank)
    return "".join(f"\n  {name_ranks(each)}: {activity}" for activity, each in ranks_by_activity.items())


class Watchdog:
    """Wraps every call that talks to another rank. After one has failed, all later ones raise the same error."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._failure: str | None = None
        self.timeout = timedelta(seconds=DEFAULT_TIMEOUT_SECONDS)
        # What this rank is doing, in words that complete "rank 3 is ...".
        self.activity = "starting"
        self.waited_seconds = 0.0
        # Whether the rank is inside `communicating`, and when it last entered or left that.
        self.is_waiting, self.last_contact = False, time.perf_counter()
        # By the purpose of the group: how many collectives the rank has launched, and the bytes that it has sent.
        self.collectives, self.traffic = Counter[str](), Counter[str]()
        # The running stopwatches. Each records this rank's waits as sections.
        self.stopwatches: tuple[Stopwatch, ...] = ()
        self._asks_for_reports = True
        self._thread = threading.local()

    @property
    def sent_bytes(self) -> int:
        return self.traffic.total()

    @property
    def timeout_here(self) -> timedelta:
        return getattr(self._thread, "timeout", self.timeout)

    def listen(self, wait: Callable[[], T]) -> concurrent.futures.Future[T]:
        """Run `wait` on another thread with no timeout, for a message that the others need not send soon."""

        def run() -> T:
            self._thread.timeout = _UNBOUNDED
            return wait()

        return in_background(run)

    def is_any_done(self, futures: list[concurrent.futures.Future[Any]], seconds: float = 0) -> bool:
        return bool(concurrent.futures.wait(futures, seconds, concurrent.futures.FIRST_COMPLETED).done)

    def wait_for_any(self, futures: list[concurrent.futures.Future[Any]], since: float | None = None) -> None:
        """The timeout counts from the `perf_counter` value `since`, or else from now."""
        with self.communicating(since):
            left = self.timeout.total_seconds() - (time.perf_counter() - since if since else 0)
            if left <= 0 or not self.is_any_done(futures, left):
                raise RuntimeError("the wait timed out")

    def result_of(self, future: concurrent.futures.Future[T]) -> T:
        if not future.done():
            self.wait_for_any([future])
        return future.result()

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @contextlib.contextmanager
    def waiting_up_to(self, timeout: timedelta | None) -> Iterator[None]:
        usual, self.timeout = self.timeout, timeout or self.timeout
        try:
            yield
        finally:
            self.timeout = usual

    @contextlib.contextmanager
    def without_reports(self) -> Iterator[None]:
        """For a wait whose failure nobody will read."""
        self._asks_for_reports = False
        try:
            yield
        finally:
            self._asks_for_reports = True

    def ask_store(self, question: Callable[[Store], T]) -> T:
        """A store whose host has frozen never answers, whatever its own timeout is."""
        with self.communicating():
            try:
                return in_background(lambda: question(torch_private.default_store())).result(
                    self.timeout.total_seconds()
                )
            except TimeoutError as error:
                raise RuntimeError("the store does not answer") from error

    @contextlib.contextmanager
    def communicating(self, since: float | None = None, section: str | None = "waiting") -> Iterator[None]:
        """`section` is a stopwatch's name for the time inside. A launch has none, since it holds nothing up."""
        if self._failure:
            raise RankError(self._failure)
        start, was_waiting = time.perf_counter(), self.is_waiting
        if holds_up := not hasattr(self._thread, "timeout"):  # A listener's thread does not block training.
            self.is_waiting, self.last_contact = True, start
        try:
            if holds_up and section and self.stopwatches:
                with contextlib.ExitStack() as sections:
                    for stopwatch in self.stopwatches:
                        sections.enter_context(stopwatch.section(section))
                    yield
            else:
                yield
        except ConfigError:
            raise
        except RuntimeError as error:
            timed_out = time.perf_counter() - (since or start) >= self.timeout.total_seconds()
            self._failure = self._explain(error, timed_out)
            raise RankError(self._failure) from error
        finally:
            if holds_up:
                self.is_waiting, self.last_contact = was_waiting, time.perf_counter()
                self.waited_seconds += self.last_contact - start

    @contextlib.contextmanager
    def fatal_on_error(self) -> Iterator[None]:
        """Wrap this rank's part of a collective. An unexpected error in it leaves the ranks out of step for good."""
        try:
            yield
        except TruezeroError:
            raise
        except Exception as error:
            self._failure = (
                f"Rank {self.rank} failed halfway through a collective while {self.activity}, so the run cannot go on. "
                f"{type(error).__name__}: {error}"
            )
            raise RankError(self._failure) from error

    def _explain(self, error: RuntimeError, timed_out: bool) -> str:
        if not timed_out and not _PEER_IS_GONE.search(str(error)):
            is_memory = re.search("out of memory|cuda(host)?(c|m)alloc", str(error), re.IGNORECASE)
            return (
                f"{type(error).__name__}: {str(error).strip()}\n"
                f"Rank {self.rank} failed in a collective while {self.activity}, so the run cannot go on."
                + (" NCCL allocates outside torch's allocator, so leave it a few GB free." if is_memory else "")
            )
        seconds = self.timeout.total_seconds()
        cause = f"timed out after {seconds:g} s" if timed_out else "lost a rank, which ended, died or timed out"
        return (
            f"Waiting for the other ranks {cause}.{describe_ranks(self._collect_reports())}\n"
            "Every rank must reach each step, save and load. While others need a rank, it must not block in a way that "
            "truezero cannot see, such as on a lock, a queue or a file. If a rank is only slow, raise "
            '"truezero": {"rank_timeout_seconds": ...} in the config, or TRUEZERO_RANK_TIMEOUT.\n'
            f"The transport said: {str(error).strip().partition(chr(10))[0]:.300}"
        )

    def _collect_reports(self) -> list[str]:
        """Ranks that wait inside truezero report through the store. Those that stay silent are the cause."""
        silent = "not inside truezero: dead, out of data, or busy or blocked in the script's own code"
        activities = [silent] * self.size
        activities[self.rank] = self.activity
        keys = [f"truezero/activity/{rank}" for rank in range(self.size)]

        def read_store() -> None:
            store = torch_private.default_store()
            store.set(keys[self.rank], self.activity)
            deadline = time.monotonic() + _REPORT_SECONDS
            while time.monotonic() < deadline and not store.check(keys):
                time.sleep(0.05)
            for rank, key in enumerate(keys):
                if store.check([key]):
                    activities[rank] = store.get(key).decode()

        if self._asks_for_reports:  # The store may have died or frozen with its rank.
            concurrent.futures.wait([in_background(read_store)], 2 * _REPORT_SECONDS)
        return list(activities)
