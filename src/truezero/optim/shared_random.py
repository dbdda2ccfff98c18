"""Gives every rank's copy of an optimizer the same random numbers, so that all make the same update."""

import contextlib
import pickle
import random
from collections.abc import Iterator

import numpy as np
import torch

from truezero.execution.runtime import runtime


@contextlib.contextmanager
def drawing_like_rank_zero(doing: str) -> Iterator[None]:
    """All ranks call this. A rank whose global generators differ from rank 0's gets its own back afterwards."""
    device = runtime.world.device
    own = _capture(device)
    first = runtime.all_gather_object(doing, own if runtime.world.rank == 0 else None)[0]
    if first == own:
        yield
        return
    _restore(first, device)
    try:
        yield
    finally:
        _restore(own, device)


def _capture(device: torch.device) -> bytes:
    of_torch = [torch.get_rng_state()]
    if device.type != "cpu":
        of_torch.append(torch.get_device_module(device).get_rng_state(device))
    of_numpy = np.random.get_state(legacy=False)
    return pickle.dumps((random.getstate(), of_numpy, [state.numpy().tobytes() for state in of_torch]))


def _restore(captured: bytes, device: torch.device) -> None:
    of_python, of_numpy, of_torch = pickle.loads(captured)
    states = [torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in of_torch]
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)
