"""Writes a large file at the disk's speed: one buffer is filled while the other goes out, past the page cache."""

import contextlib
import errno
import fcntl
import mmap
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

BUFFER_BYTES = 8 << 20
_DIRECT = getattr(os, "O_DIRECT", 0)


class Stream:
    def __init__(self, path: Path) -> None:
        # Anonymous mappings are aligned to pages, as direct writes require.
        self._filling, self._leaving = (memoryview(mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)) for _ in range(2))
        self._filled = self.written = 0
        self._worker = ThreadPoolExecutor(1, "truezero-checkpoint-disk")
        self._sending: Future[None] | None = None
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o666)
        self._direct = False
        with contextlib.suppress(OSError):  # not every file system allows it
            self._set_direct(bool(_DIRECT))

    def write(self, data: memoryview) -> None:
        self.written += len(data)
        while data:
            count = min(len(data), len(self._filling) - self._filled)
            self._filling[self._filled : self._filled + count] = data[:count]
            self._filled, data = self._filled + count, data[count:]
            if self._filled == len(self._filling):
                self._wait()
                self._filling, self._leaving, self._filled = self._leaving, self._filling, 0
                self._start_sending()

    def flush(self) -> None:
        """Put everything on the disk. Nothing may be written afterwards."""
        self._wait()
        self._set_direct(False)  # the end of the file is not a whole number of sectors
        self._send(self._filling[: self._filled])
        os.fsync(self._descriptor)

    def close(self) -> None:
        self._worker.shutdown()
        os.close(self._descriptor)

    def _start_sending(self) -> None:
        try:
            self._sending = self._worker.submit(self._send, self._leaving)
        except RuntimeError as error:
            if "shutdown" not in str(error):
                raise
            self._send(self._leaving)  # a background save may outlast the script, and then gets no more threads

    def _wait(self) -> None:
        sending, self._sending = self._sending, None
        if sending:
            sending.result()

    def _send(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except OSError as error:
                if not self._direct or error.errno != errno.EINVAL:
                    raise
                self._set_direct(False)

    def _set_direct(self, direct: bool) -> None:
        if direct != self._direct:
            flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | _DIRECT if direct else flags & ~_DIRECT)
            self._direct = direct
