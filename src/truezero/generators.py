"""Saves and restores the global random generators: Python's, NumPy's, torch's on the host, and a device's."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

# By "python", "numpy", "cpu" and the device's type. Checkpoints hold it as it is.
GeneratorStates = dict[str, Any]
_HOST = torch.device("cpu")


def capture(device: torch.device = _HOST) -> GeneratorStates:
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def restore(states: GeneratorStates, device: torch.device = _HOST) -> None:
    """A checkpoint may come from another kind of device or of NumPy generator. Those are then left as they are."""
    random.setstate(states["python"])
    if states["numpy"]["bit_generator"] == np.random.get_state(legacy=False)["bit_generator"]:
        np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def are_equal(first: GeneratorStates, second: GeneratorStates) -> bool:
    return _plain(first) == _plain(second)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else value


@contextlib.contextmanager
def starting_from(states: GeneratorStates, device: torch.device = _HOST) -> Iterator[None]:
    """Inside, the generators start from `states`. Afterwards they are as before."""
    before = capture(device)
    try:
        restore(states, device)
        yield
    finally:
        restore(before, device)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, the host's generators start from `seed`."""
    with starting_from(capture()):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
