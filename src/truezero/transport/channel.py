"""The control channel: an all-gather of small Python values between the hosts."""

import pickle
from collections.abc import Callable
from typing import Any

import torch

from truezero.transport.group import Group

_FRAME_BYTES = 256
_HEADER_BYTES = 8


class Channel:
    def __init__(self, group: Group) -> None:
        self._group = group

    def start(self, value: Any) -> Callable[[], list[Any]]:
        """Post `value`. The returned function gives every rank's value, and must be called before the next start."""
        if self._group.size == 1:
            return lambda: [value]
        payload = pickle.dumps(value)
        message = len(payload).to_bytes(_HEADER_BYTES, "little") + payload
        receive_frames = self._start_frames(message, _FRAME_BYTES)

        def receive() -> list[Any]:
            frames = receive_frames()
            longest = _HEADER_BYTES + max(int.from_bytes(frame[:_HEADER_BYTES], "little") for frame in set(frames))
            if longest > _FRAME_BYTES:
                frames = self._start_frames(message, longest)()
            values = {frame: pickle.loads(frame[_HEADER_BYTES:]) for frame in set(frames)}
            return [values[frame] for frame in frames]

        return receive

    def _start_frames(self, message: bytes, width: int) -> Callable[[], list[bytes]]:
        frames = bytearray(width * self._group.size)
        start, sent = width * self._group.index, message[:width]
        frames[start : start + len(sent)] = sent
        wait = self._group.all_gather(torch.frombuffer(frames, dtype=torch.uint8))

        def receive() -> list[bytes]:
            wait()
            received = bytes(frames)
            return [received[at : at + width] for at in range(0, len(received), width)]

        return receive
