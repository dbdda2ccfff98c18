"""The control channel: an all-gather of small Python values between the hosts."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch

from truezero.distributed.group import Group
from truezero.distributed.transfer import Wait
from truezero.torch_private import unobserved

_FRAME_BYTES = 256
_HEADER_BYTES = 8

_Receive = Callable[[], list[bytes]]


class Channel:
    """Sends pickles in fixed frames, so that a usual message takes one collective. A longer one takes two."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def start(self, value: Any, members: Sequence[int] = (), tag: int = 0) -> Callable[[], list[Any]]:
        """Post `value`. The returned function gives every rank's value, and must be called before the next start."""
        if self._group.size == 1:
            return lambda: [value]
        payload = pickle.dumps(value)
        message = len(payload).to_bytes(_HEADER_BYTES, "little") + payload
        with unobserved():  # A dispatch mode of the script's must not see or refuse these messages.
            receive_frames = self._start_frames(message, _FRAME_BYTES, members, tag)

        @unobserved()
        def receive() -> list[Any]:
            frames = receive_frames()
            if len(message) <= _FRAME_BYTES and frames.count(frames[0]) == len(frames):
                return [pickle.loads(payload)] * len(frames)
            longest = _HEADER_BYTES + max(int.from_bytes(frame[:_HEADER_BYTES], "little") for frame in set(frames))
            if longest > _FRAME_BYTES:
                frames = self._start_frames(message, longest, members, tag)()
            values = {frame: pickle.loads(frame[_HEADER_BYTES:]) for frame in set(frames)}
            return [values[frame] for frame in frames]

        return receive

    def start_among(self, members: Sequence[int], tag: int, value: Any) -> Callable[[], list[Any]]:
        """`start` among some ranks. It is ordered only with those of the same positive `tag`."""
        return self.start(value, members, tag)

    def _start_frames(self, message: bytes, width: int, members: Sequence[int], tag: int) -> _Receive:
        group = self._group
        if group.is_large and not members:
            return self._start_doubling(message[:width].ljust(width, b"\0"))
        frames = bytearray(message[:width].ljust(width, b"\0")) * (len(members) or group.size)
        rows = torch.frombuffer(frames, dtype=torch.uint8)
        wait = group.exchange(rows.view(-1, width), members, tag) if members else group.all_gather(rows)

        def receive() -> list[bytes]:
            wait()
            received = bytes(frames)
            return [received[at : at + width] for at in range(0, len(received), width)]

        return receive

    def _start_doubling(self, frame: bytes) -> _Receive:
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
