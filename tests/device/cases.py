"""Turns a function that runs on every rank into a test, on whichever devices the `devices` fixture gives.

That is the simulator in `make test`, and cards in `make gpu-check`. See conftest.py and docs/simulator.md.
"""

import functools
import inspect
import os

import pytest
import torch

from support.training import Stack, seeded

HOST = {"device": "cpu"}
DISK = {"device": "nvme", "nvme_path": "offloaded"}


def case(body=None, **options):
    """`ranks` and `nodes` size the job. NCCL gets fewer where cards are short, so `body` must work with 1 or 2 too.

    On cards a case runs under each of the delays in `delays.py`, unless `delayed` is false.
    """
    if body is None:
        return functools.partial(case, **options)

    @functools.wraps(body)
    def test(devices, **arguments):
        devices.run(body, arguments, **options)

    names = ["devices", *inspect.signature(body).parameters]
    test.__signature__ = inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
    return test


def variants(name, usual, slow=None):
    """Parametrizes a case over the values of two dicts, whose keys name them. `make test` runs only the first."""
    values = [pytest.param(value, id=label) for label, value in usual.items()]
    values += [pytest.param(value, id=label, marks=pytest.mark.slow) for label, value in (slow or {}).items()]
    return pytest.mark.parametrize(name, values)


def device():
    kind = os.environ["DS_ACCELERATOR"]
    return torch.device("cpu") if kind == "cpu" else torch.device(kind, torch.accelerator.current_device_index())


def plain_on_device(build=Stack):
    return seeded(build).to(device())
