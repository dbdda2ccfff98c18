"""The state of torch's generators, for computations that run twice or must differ between ranks."""

import contextlib
from collections.abc import Iterator

import torch
import xxhash
from torch import Tensor

from truezero import torch_private


class RandomState:
    """The current states of the host's generator and of the device's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with torch_private.unobserved():
            self._states: list[Tensor] = [torch.get_rng_state()]
            if device.type != "cpu":
                self._states.append(torch.get_device_module(device).get_rng_state(device))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for state in self._states[1:]:
            torch.get_device_module(self._device).set_rng_state(state, self._device)

    def as_bytes(self) -> list[bytes]:
        with torch_private.unobserved():
            return [state.numpy().tobytes() for state in self._states]

    def from_bytes(self, states: list[bytes]) -> "RandomState":
        self._states = [torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in states]
        return self

    @property
    def digest(self) -> int:
        return xxhash.xxh32_intdigest(b"".join(self.as_bytes()))

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw the same numbers again, and leave the generators as they were."""
        present = RandomState(self._device)
        self.restore()
        try:
            yield
        finally:
            present.restore()


class OwnRandomNumbers:
    """Inside, draws depend on the generators' state and on `variant`. Afterwards the generators have moved on by one
    draw if any was made, and else not at all.

    So ranks that draw different amounts inside stay in step outside, and a model without dropout leaves no trace.
    """

    def __init__(self, device: torch.device, variant: int) -> None:
        self._device, self._variant = device, variant

    @torch_private.never_compiled
    def __enter__(self) -> None:
        self._outside = RandomState(self._device)
        torch.default_generator.manual_seed(seed := self._outside.digest + self._variant)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).manual_seed(seed)
        self._fresh = RandomState(self._device).digest

    @torch_private.never_compiled
    def __exit__(self, *error: object) -> None:
        has_drawn = RandomState(self._device).digest != self._fresh
        self._outside.restore()
        if has_drawn:
            with torch_private.unobserved():
                torch.rand(1, device=self._device)
