"""The state of torch's generators, for computations that run twice or must differ between ranks."""

import contextlib
from collections.abc import Iterator

import torch
import xxhash
from torch import Tensor

from truezero import torch_private


class RandomState:
    """That of the host's generator and of the device's, as they are now."""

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


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draw from `seed` inside. Outside, the generators move on by one draw if any was made, and else not at all.

    So ranks that draw different amounts inside stay in step outside, and a model without dropout leaves no trace.
    """
    outside = RandomState(device)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    fresh = RandomState(device).digest
    try:
        yield
    finally:
        has_drawn = RandomState(device).digest != fresh
        outside.restore()
        if has_drawn:
            with torch_private.unobserved():
                torch.rand(1, device=device)
