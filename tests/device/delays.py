"""A real card shows a race only when the timing is unlucky. These delays make it so."""

import contextlib

import torch
from torch import nn

from device import internals

# About a millisecond, which is long beside any kernel of the cases' models.
_CYCLES = 2_000_000


def timings(delayed):
    """A case runs once inside each of these context managers."""
    return (late_side_streams, late_compute) if delayed else (contextlib.nullcontext,)


def _delay():
    """The simulator needs none, since it finds races by the order of work and not by its timing."""
    if torch.accelerator.current_accelerator().type == "cuda":
        torch.cuda._sleep(_CYCLES)


@contextlib.contextmanager
def _on_a_late_stream():
    current = torch.accelerator.current_stream()
    stream = torch.Stream(current.device)
    stream.wait_stream(current)
    with stream:
        _delay()
        yield


@contextlib.contextmanager
def late_side_streams():
    """Copies and collectives start late, so whatever fails to wait for them reads old values."""
    with internals.before_side_copies(_delay), internals.around_device_collectives(_on_a_late_stream):
        yield


@contextlib.contextmanager
def late_compute():
    """The host and the side streams run ahead, so whatever reuses a buffer too early spoils it."""

    def hook(module, args, output):
        if isinstance(module, nn.Tanh):
            _delay()
            if output.requires_grad:
                output.register_hook(lambda gradient: _delay())

    with nn.modules.module.register_module_forward_hook(hook):
        yield
