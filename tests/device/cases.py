"""Turns a function that runs on every rank into a test, on whichever devices the `devices` fixture gives.

Here that is the simulator. tests/gpu collects the same cases, and gives them cards.
"""

import functools
import inspect
import os
from pathlib import Path

import pytest
import torch
from simulator import build

from device.pool import Job, Launch, Pool
from support.training import Stack, seeded

HOST = {"device": "cpu"}
DISK = {"device": "nvme", "nvme_path": "offloaded"}


class Devices:
    """Keeps a pool for each launch in use. `choose(ranks, nodes)` gives the launch for what a test asks for."""

    def __init__(self, choose):
        self._choose, self._pools = choose, {}

    def run(self, body, arguments=None, *, ranks=2, nodes=1, delayed=True):
        """Call `body(**arguments)` on every rank. An error or a race on any rank raises `RankFailure`."""
        launch = self._choose(ranks, nodes)
        if launch not in self._pools:
            self._pools[launch] = Pool(launch)
        try:
            self._pools[launch].run(Job(Path(inspect.getfile(body)).stem, body.__name__, arguments or {}, delayed))
        except BaseException:
            self._pools.pop(launch).close()
            raise

    def close(self):
        while self._pools:
            self._pools.popitem()[1].close()


def simulated_devices(backend="simccl"):
    """Skips the test where the simulator cannot be built, or fails it if TRUEZERO_REQUIRE_SIMULATOR=1."""
    if reason := build.why_unavailable():
        if os.environ.get("TRUEZERO_REQUIRE_SIMULATOR") == "1":
            pytest.fail(f"{reason} TRUEZERO_REQUIRE_SIMULATOR=1 forbids skipping.", pytrace=False)
        pytest.skip(reason)
    build.library()
    return Devices(functools.partial(Launch, "sim", backend))


def case(body=None, **options):
    """`ranks` and `nodes` size the simulated job. Cards come in other numbers, so `body` must work with any.

    On cards a case runs under each of the delays in `delays.py`, unless `delayed` is false.
    """
    if body is None:
        return functools.partial(case, **options)

    @functools.wraps(body)
    def test(devices, **arguments):
        devices.run(body, arguments, **options)

    names = ["devices", *inspect.signature(body).parameters]
    test.__signature__ = inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
    test.is_case = True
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
