"""Saves and restores the global random generators: Python's, NumPy's, torch's on the host, and a device's."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from truezero import torch_private

# By "python", "numpy", "cpu" and the device's type. Checkpoints hold it as it is.
GeneratorStates = dict[str, Any]
_HOST = torch.device("cpu")


def capture(device: torch.device = _HOST) -> GeneratorStates:
    return {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)} | capture_torch(device)


def capture_torch(device: torch.device) -> GeneratorStates:
    """Only torch's generators, which is fast enough for every call of a module."""
    with torch_private.unobserved():
        states = {"cpu": torch.get_rng_state()}
        if device.type != "cpu":
            states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def torch_digest(device: torch.device) -> int:
    """A number that changes when torch draws."""
    with torch_private.unobserved():
        return xxhash.xxh32_intdigest(b"".join(state.numpy().tobytes() for state in capture_torch(device).values()))


def restore(states: GeneratorStates, device: torch.device = _HOST) -> None:
    """A checkpoint may come from another kind of device or of NumPy generator. Those are then left as they are."""
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states and states["numpy"]["bit_generator"] == np.random.get_state(legacy=False)["bit_generator"]:
        np.random.set_state(states["numpy"])
    if "cpu" in states:
        torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def are_equal(first: Any, second: Any) -> bool:
    """Compare the states of any generators."""
    with torch_private.unobserved():
        return _plain(first) == _plain(second)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else value


@contextlib.contextmanager
def starting_from(states: GeneratorStates, device: torch.device = _HOST) -> Iterator[None]:
    """Inside, the generators start from `states`, or from where they are. Afterwards they are as before."""
    before = capture(device)
    try:
        restore(states, device)
        yield
    finally:
        restore(before, device)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, the host's generators start from `seed`."""
    with starting_from({}):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield


class OwnRandomNumbers:
    """Inside, torch's draws depend on its generators' state and on `variant`. Afterwards the generators have moved on
    by one draw if any was made, and else not at all.

    So ranks that draw different amounts inside stay in step outside, and a model without dropout leaves no trace.
    """

    def __init__(self, device: torch.device, variant: int) -> None:
        self._device, self._variant = device, variant

    @torch_private.never_compiled
    def __enter__(self) -> None:
        self._outside = capture_torch(self._device)
        torch.default_generator.manual_seed(seed := torch_digest(self._device) + self._variant)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).manual_seed(seed)
        self._fresh = torch_digest(self._device)

    @torch_private.never_compiled
    def __exit__(self, *error: object) -> None:
        has_drawn = torch_digest(self._device) != self._fresh
        restore(self._outside, self._device)
        if has_drawn:
            with torch_private.unobserved():
                torch.rand(1, device=self._device)
