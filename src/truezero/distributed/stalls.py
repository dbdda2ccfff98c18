"""Says which ranks are missing, and shows their Python stacks, when a wait goes on for long. It stops nothing.

Each rank has a thread that looks at its watchdog. A rank that has had no contact with the others for half a minute
posts its stack in the store, and after a minute the lowest waiting rank prints them. While steps go on, none posts.

A rank that is in C code and holds the GIL cannot post. So a waiting rank of the same host sends it SIGURG, on which
`faulthandler` writes the stack to a file that the sender reads through /proc. The rank's thread keeps touching that
file, so a rank that runs Python is never signalled.
"""

import atexit
import contextlib
import faulthandler
import functools
import json
import os
import re
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from truezero import log, torch_private
from truezero.distributed.watchdog import Watchdog, name_ranks

# The first report comes after this long a wait, and each further one after `_BACKOFF` times as long as the last.
REPORT_SECONDS, _BACKOFF = 60.0, 8
_POLLS_PER_REPORT = 12
_MOST_FRAMES, _MOST_STACKS = 12, 8
# Frames that only pass a call on, and the innermost frames of threads that have nothing to do.
_PLUMBING = re.compile(r'(torch/nn/modules/module|_dynamo/eval_frame|contextlib|launch/worker)\.py"|runpy')
_IDLE = re.compile(r'/(threading|selectors|queue|thread|connection|stalls|queues)\.py"')
_NO_STACK = "No stack: it is busy with other ranks, has died, or holds the GIL and no rank on its host can signal it."


class Address(NamedTuple):
    """Where a rank runs, and the file into which it writes its stack on SIGURG, if the script has no handler."""

    host: str
    process: int
    descriptor: int
    inode: int


class _Post(NamedTuple):
    # What the rank is doing, if it waits for others. Otherwise it has a stack.
    waits_in: str = ""
    stack: str = ""


def own_address() -> Address:
    return _address_of(os.getpid())


@functools.cache
def _address_of(process: int) -> Address:
    host = socket.gethostname()
    if not hasattr(os, "memfd_create") or callable(signal.getsignal(signal.SIGURG)):
        return Address(host, process, -1, 0)
    faulthandler.unregister(signal.SIGURG)  # A forked rank has inherited its parent's file.
    faulthandler.register(signal.SIGURG, descriptor := os.memfd_create("truezero-stack"))
    return Address(host, process, descriptor, os.fstat(descriptor).st_ino)


class StallWatch:
    """One rank's thread. It ends with the default process group."""

    def __init__(self, watchdog: Watchdog, addresses: Sequence[Address]) -> None:
        self._watchdog, self._addresses, self._rank = watchdog, addresses, watchdog.rank
        self._group_id, self._seconds = id(dist.group.WORLD), REPORT_SECONDS
        self._has_posted, self._ended = False, threading.Event()
        self._shown: set[frozenset[tuple[int, str]]] = set()
        self._thread = threading.Thread(target=self._watch, name="truezero-stalls", daemon=True)
        self._thread.start()
        atexit.register(self._end)

    def _end(self) -> None:
        """A thread that returns from the store's C++ while Python ends would abort the process."""
        self._ended.set()
        self._thread.join(1)

    @functools.cached_property
    def _store(self) -> dist.Store:
        """A connection of its own, since a wait of the script's would hold the default one."""
        return torch_private.default_store().clone()  # type: ignore[attr-defined]

    def _watch(self) -> None:
        watchdog, since, reports = self._watchdog, 0.0, 0
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # If the store has gone, the wait will say so.
            while not self._beat_and_sleep() and id(dist.group.WORLD) == self._group_id and not watchdog.has_failed:
                if since != watchdog.last_contact:
                    since, reports = watchdog.last_contact, 0
                quiet, is_waiting = time.perf_counter() - since, watchdog.is_waiting
                if quiet >= self._seconds / 2:
                    self._post(self._rank, _Post(watchdog.activity) if is_waiting else _Post(stack=_own_stack()))
                    self._has_posted = True
                elif self._has_posted:
                    self._store.set(_key(self._rank), "")
                    self._has_posted = False
                if is_waiting and quiet >= self._seconds * _BACKOFF**reports:
                    reports += 1
                    self._report(since, is_repeat=reports > 1)

    def _beat_and_sleep(self) -> bool:
        if (descriptor := self._addresses[self._rank].descriptor) >= 0:
            # A handler that the script has set since must never get the signal.
            until = time.time() + (1e9 if callable(signal.getsignal(signal.SIGURG)) else 0)
            os.utime(descriptor, (until, until))
        return self._ended.wait(self._seconds / _POLLS_PER_REPORT)

    def _post(self, rank: int, post: _Post) -> None:
        self._store.set(_key(rank), json.dumps(post))

    def _read(self, ranks: Sequence[int]) -> dict[int, _Post]:
        texts = {rank: self._store.get(_key(rank)) for rank in ranks if self._store.check([_key(rank)])}
        return {rank: _Post(*json.loads(text)) for rank, text in texts.items() if text}

    def _is_first_waiting(self, ranks: Sequence[int]) -> bool:
        earlier = (self._read([rank]).get(rank) for rank in ranks if rank < self._rank)
        return not any(post and post.waits_in for post in earlier)

    def _report(self, since: float, *, is_repeat: bool) -> None:
        everyone, host = range(len(self._addresses)), self._addresses[self._rank].host
        neighbours = [rank for rank in everyone if self._addresses[rank].host == host]
        if not self._is_first_waiting(neighbours):
            return
        silent = set(neighbours) - self._read(neighbours).keys()
        stacks = {
            rank: stack for rank in silent if (stack := _signalled_stack(self._addresses[rank], self._seconds / 4))
        }
        for rank, stack in stacks.items():
            self._post(rank, _Post(stack=stack))
        self._beat_and_sleep()  # The other hosts do the same meanwhile.
        if self._watchdog.last_contact == since and self._is_first_waiting(everyone):
            posts = self._read(everyone)
            # A wait that comes back, as for a rank that evaluates alone, is shown again only if it gets long.
            place = frozenset((rank, post.waits_in) for rank, post in posts.items())
            if is_repeat or place not in self._shown:
                self._shown.add(place)
                log.logger.warning(self._describe(posts, time.perf_counter() - since))
        self._beat_and_sleep()
        for rank in stacks:
            self._store.set(_key(rank), "")

    def _describe(self, posts: dict[int, _Post], seconds: float) -> str:
        waiting: dict[str, list[int]] = {}
        missing: dict[str, list[int]] = {}
        for rank in range(len(self._addresses)):
            post = posts.get(rank, _Post(stack=_NO_STACK))
            (waiting if post.waits_in else missing).setdefault(post.waits_in or post.stack, []).append(rank)
        absent = sorted(rank for ranks in missing.values() for rank in ranks)
        lines = [
            f"The ranks have waited {seconds:.0f} s for {name_ranks(absent) if absent else 'a collective'}. "
            f"They go on waiting, up to {self._watchdog.timeout.total_seconds():g} s."
        ]
        lines += [f"  {name_ranks(ranks)}: waiting while {activity}" for activity, ranks in waiting.items()]
        for stack, ranks in list(missing.items())[:_MOST_STACKS]:
            hosts = list(dict.fromkeys(self._addresses[rank].host for rank in ranks))
            lines.append(f"  {name_ranks(ranks)} on {', '.join(hosts[:8])}, most recent call first:")
            lines += [f"    {line}" for line in stack.splitlines()]
        return "\n".join(lines)


def _key(rank: int) -> str:
    return f"truezero/stall/{rank}"


def _own_stack() -> str:
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        return _shortened(file.read())
    return "No stack: the temporary folder cannot be written."


def _signalled_stack(address: Address, seconds_untouched: float) -> str:
    with contextlib.suppress(OSError):
        path = f"/proc/{address.process}/fd/{address.descriptor}"
        status = os.stat(path)  # In another container, that id may be another process's.
        if status.st_ino == address.inode and time.time() - status.st_mtime > seconds_untouched:
            with open(path, "rb") as file:
                file.seek(0, os.SEEK_END)
                os.kill(address.process, signal.SIGURG)
                time.sleep(0.3)
                return _shortened(file.read())
    return ""


def _shortened(dump: bytes) -> str:
    """The main thread's frames from faulthandler's dump, after those of other busy threads, such as autograd's.

    A frame is a file, a line and a function. No value of a variable, and no line of source, leaves the rank.
    """
    threads = [re.findall(r"File .*", part) for part in dump.decode(errors="replace").split("\n\n")]
    *others, main = [frames for frames in threads if frames] or [[]]
    busy = [frames for frames in others if not _IDLE.search(frames[0])]
    shown = ([frame for frame in frames if not _PLUMBING.search(frame)] for frames in [*busy[:3], main])
    return "\n(another thread)\n".join("\n".join(_ends(frames)) for frames in shown)


def _ends(frames: list[str]) -> list[str]:
    """The innermost frames say what blocks, and the outermost where in the script."""
    return frames if len(frames) <= _MOST_FRAMES + 1 else [*frames[: _MOST_FRAMES - 3], "...", *frames[-3:]]
