"""Moves bytes between the CPU ranks of one host, through shared memory.

Each rank has a ring of slots for every peer. It copies a message into the ring slot by slot, and the peer copies it
out. A pipe in each direction carries one byte for every slot that was filled or emptied, and wakes a waiting rank.
Messages need no tags, because all ranks launch their collectives in one order.

The memory and the pipes have no names: peers open them through the owner's entry in /proc. So only the same user can
reach them, and they vanish with the processes, however those end.
"""

import contextlib
import ctypes
import mmap
import os
import select
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

from torch import Tensor

from truezero import log

FOLDER = "/dev/shm"
_BYTES_PER_RANK = 4 << 20
_SLOTS = 8
_SMALLEST_SLOT = 16 << 10
_FILLED, _EMPTIED = b"f", b"e"
_LONGEST_POLL_SECONDS = 3600.0


class _Chunk(NamedTuple):
    """As much of a message as fits in a slot. It keeps its tensor alive."""

    address: int
    nbytes: int
    tensor: Tensor


class _Peer:
    """The two rings and the two pipes between this rank and one other."""

    def __init__(self, send_ring: mmap.mmap, receive_ring: mmap.mmap, reader: Any, writer: Any) -> None:
        self.reader, self._writer = reader, writer
        self._rings = send_ring, receive_ring
        self._send_at, self._receive_at = (ctypes.addressof(ctypes.c_char.from_buffer(ring)) for ring in self._rings)
        self._slot_bytes = len(send_ring) // _SLOTS
        self.to_send: deque[_Chunk] = deque()
        self.to_receive: deque[_Chunk] = deque()
        # Chunks that this rank has copied so far.
        self.sent = self.received = 0
        self._free_slots, self._filled_slots = _SLOTS, 0
        self.has_left = False

    def chunks(self, tensor: Tensor) -> list[_Chunk]:
        assert tensor.is_cpu and tensor.is_contiguous()
        starts = range(0, tensor.nbytes, self._slot_bytes)
        return [_Chunk(tensor.data_ptr() + at, min(self._slot_bytes, tensor.nbytes - at), tensor) for at in starts]

    def copy_what_is_ready(self) -> bool:
        """Never blocks. Returns whether anything was copied."""
        signals = self.reader.read(2 * _SLOTS)  # None if there is nothing to read.
        self.has_left |= signals == b""
        self._filled_slots += (signals or b"").count(_FILLED)
        self._free_slots += (signals or b"").count(_EMPTIED)
        before = self.sent + self.received
        while self.to_send and self._free_slots:
            chunk = self.to_send.popleft()
            ctypes.memmove(self._send_at + self.sent % _SLOTS * self._slot_bytes, chunk.address, chunk.nbytes)
            self.sent, self._free_slots = self.sent + 1, self._free_slots - 1
            self._signal(_FILLED)
        while self.to_receive and self._filled_slots:
            chunk = self.to_receive.popleft()
            ctypes.memmove(chunk.address, self._receive_at + self.received % _SLOTS * self._slot_bytes, chunk.nbytes)
            self.received, self._filled_slots = self.received + 1, self._filled_slots - 1
            self._signal(_EMPTIED)
        return self.sent + self.received > before

    def _signal(self, signal: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # A peer may end once it has sent all. If it owes more, reads tell.
            self._writer.write(signal)


@dataclass
class _Work:
    """Messages under way, with the `wait` of torch's own work objects."""

    rings: "SharedMemoryRings"
    # For each peer, its count of received chunks at which the message is complete.
    complete_at: dict[_Peer, int]

    def wait(self, timeout: timedelta) -> None:
        self.rings.copy_until(lambda peer: peer.received >= self.complete_at.get(peer, 0), timeout)


class SharedMemoryRings:
    """This rank's connections to all others. There is no thread: bytes move only inside `start` and `wait`."""

    def __init__(self, peers: Mapping[int, _Peer]) -> None:
        self._peers = peers
        self._interrupted = False

    def start(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], timeout: timedelta) -> _Work:
        """Send to and receive from the given global ranks.

        It returns only once no peer needs this rank any more: all is sent, and what is still to come fits in the
        rings. So the caller may then block in anything else without holding a peer up.
        """
        for rank, peer in self._peers.items():
            peer.to_send.extend(peer.chunks(sends[rank]) if rank in sends else ())
            peer.to_receive.extend(peer.chunks(receives[rank]) if rank in receives else ())
        work = _Work(self, {peer: peer.received + len(peer.to_receive) for peer in self._peers.values()})
        self.copy_until(lambda peer: not peer.to_send and len(peer.to_receive) <= _SLOTS, timeout)
        return work

    def copy_until(self, is_done: Callable[[_Peer], bool], timeout: timedelta) -> None:
        """Raises `RuntimeError` on a timeout or a lost peer, as torch's back ends do."""
        if self._interrupted:
            raise RuntimeError("An earlier transfer through shared memory was interrupted.")
        self._interrupted = True  # An exception between a copy and its signal would shift all later messages.
        deadline = time.monotonic() + timeout.total_seconds()
        while pending := [peer for peer in self._peers.values() if not is_done(peer)]:
            busy = [peer for peer in self._peers.values() if peer.to_send or peer.to_receive]
            if sum(peer.copy_what_is_ready() for peer in busy):
                continue
            if any(peer.has_left for peer in pending):
                raise RuntimeError("A rank has closed its end of the shared memory.")
            if (seconds := deadline - time.monotonic()) <= 0:
                raise RuntimeError("Timed out waiting for a rank in shared memory.")
            poll = select.poll()
            for peer in busy:
                if not peer.has_left:
                    poll.register(peer.reader, select.POLLIN)
            poll.poll(1000 * min(seconds, _LONGEST_POLL_SECONDS))
        self._interrupted = False


class _Address(NamedTuple):
    """How a peer opens one of this process's descriptors."""

    path: str
    inode: int

    @classmethod
    def of(cls, file: Any) -> "_Address":
        return cls(f"/proc/{os.getpid()}/fd/{file.fileno()}", os.fstat(file.fileno()).st_ino)

    def open(self, mode: str) -> Any:
        if os.stat(self.path).st_ino != self.inode:
            raise OSError("it lives in another container")
        return open(self.path, mode, buffering=0)


def connect(rank: int, size: int, all_gather_object: Callable[[Any], list[Any]]) -> SharedMemoryRings | None:
    """All ranks call this. If any of them cannot use shared memory, all get None and a warning says why."""
    others = [other for other in range(size) if other != rank]
    slot_bytes = max(_BYTES_PER_RANK // (len(others) * _SLOTS) // mmap.PAGESIZE * mmap.PAGESIZE, _SMALLEST_SLOT)
    ring_bytes = _SLOTS * slot_bytes
    peers, problem, own = {}, None, None
    with contextlib.ExitStack() as temporary:
        try:
            memory = temporary.enter_context(tempfile.TemporaryFile(dir=FOLDER))
            # Without this, running out of room later would be a bus error.
            os.posix_fallocate(memory.fileno(), 0, ring_bytes * len(others))
            readers = {other: _new_pipe(temporary) for other in others}
            own = _Address.of(memory), {other: _Address.of(reader) for other, reader in readers.items()}
        except OSError as error:
            needed = ring_bytes * len(others) * size / 2**20
            problem = f"{FOLDER} cannot hold {needed:,.0f} MiB ({error.strerror}; in Docker, raise --shm-size)"
        addresses = all_gather_object(own)
        try:
            for other in others if all(addresses) else ():
                their_memory, their_pipes = addresses[other]
                theirs = temporary.enter_context(their_memory.open("r+b"))
                # A rank's file holds the rings that it sends through, in the order of its peers.
                send_ring = mmap.mmap(memory.fileno(), ring_bytes, offset=(other - (other > rank)) * ring_bytes)
                receive_ring = mmap.mmap(theirs.fileno(), ring_bytes, offset=(rank - (rank > other)) * ring_bytes)
                peers[other] = _Peer(send_ring, receive_ring, readers[other], their_pipes[rank].open("wb"))
        except OSError as error:
            problem = f"rank {rank} cannot map the memory of its peers ({error})"
        problems = [found for found in all_gather_object(problem) if found]
    if problems:
        log.warn(f"Not using shared memory, and so slower: {problems[0]}.")
        return None
    return SharedMemoryRings(peers)


def _new_pipe(temporary: contextlib.ExitStack) -> Any:
    """Returns the reading end. Once `temporary` has closed ours, only the peer writes, so its death shows as EOF."""
    reader, writer = os.pipe()
    temporary.callback(os.close, writer)
    os.set_blocking(reader, False)
    return open(reader, "rb", buffering=0)
