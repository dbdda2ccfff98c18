"""The control channel: an all-gather of small Python values between the hosts."""

import pickle
from collections.abc import Callable
from typing import Any

import torch

from truezero.distributed.group import Group
from truezero.distributed.transfer import Wait
from truezero.torch_private import unobserved

_FRAME_BYTES = 256
_HEADER_BYTES = 8


class Channel:
    """Sends pickles in fixed frames, so that a usual message takes one collective. A longer one takes two."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def start(self, value: Any) -> Callable[[], list[Any]]:
        """Post `value`. The returned function gives every rank's value, and must be called before the next start."""
        if self._group.size == 1:
            return lambda: [value]
        payload = pickle.dumps(value)
        message = len(payload).to_bytes(_HEADER_BYTES, "little") + payload
        with unobserved():  # A dispatch mode of the script's must not see or refuse these messages.
            receive_frames = self._start_frames(message, _FRAME_BYTES)

        @unobserved()
        def receive() -> list[Any]:
            frames = receive_frames()
            if len(message) <= _FRAME_BYTES and frames.count(frames[0]) == len(frames):
                return [pickle.loads(payload)] * len(frames)
            longest = _HEADER_BYTES + max(int.from_bytes(frame[:_HEADER_BYTES], "little") for frame in set(frames))
            if longest > _FRAME_BYTES:
                frames = self._start_frames(message, longest)()
            values = {frame: pickle.loads(frame[_HEADER_BYTES:]) for frame in set(frames)}
            return [values[frame] for frame in frames]

        return receive

    def _start_frames(self, message: bytes, width: int) -> Callable[[], list[bytes]]:
        if self._group.is_large:
            return self._start_doubling(message[:width].ljust(width, b"\0"))
        frames = bytearray(width * self._group.size)
        start, sent = width * self._group.index, message[:width]
        frames[start : start + len(sent)] = sent
        wait = self._group.all_gather(torch.frombuffer(frames, dtype=torch.uint8))

        def receive() -> list[bytes]:
            wait()
            received = bytes(frames)
            return [received[at : at + width] for at in range(0, len(received), width)]

        return receive

    def _start_doubling(self, frame: bytes) -> Callable[[], list[bytes]]:
        """Bruck's all-gather: 10 hops for 1,024 ranks, where gloo's ring takes 1,023."""
        size, index, width = self._group.size, self._group.index, len(frame)
        frames = bytearray(frame) * size
        rows = torch.frombuffer(frames, dtype=torch.uint8).view(size, width)

        def hop(known: int) -> Wait:
            count = min(known, size - known)
            return self._group.shift(rows[:count], rows[known : known + count], known)

        wait_for_first = hop(1)

        def receive() -> list[bytes]:
            wait_for_first()
            for power in range(1, (size - 1).bit_length()):
                hop(1 << power)()
            if frames == frame * size:
                return [frame] * size
            received = bytes(frames)
            from_here_on = [received[at : at + width] for at in range(0, len(received), width)]
            return from_here_on[size - index :] + from_here_on[: size - index]

        return receive
