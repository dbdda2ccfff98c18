"""Chooses the devices that the cases run on, by the variable TRUEZERO_TEST_DEVICE.

"sim", the default, is the simulator. "cuda" is this machine's cards. "cpu" is a dry run of "cuda" as with one card,
which shows only that the cases and their launches are well formed.
TRUEZERO_TEST_BACKEND keeps only "nccl" or "gloo", and TRUEZERO_TEST_STRIDE=10 only every tenth case.
"""

import contextlib
import os
import subprocess
import sys

import pytest

from device.pool import Devices, Launch, visible_cards
from simulator import build

BACKENDS = {"sim": ["simccl"], "cuda": ["nccl", "gloo"], "cpu": ["nccl", "gloo"]}
DEVICE = os.environ.get("TRUEZERO_TEST_DEVICE", "sim")
if DEVICE not in BACKENDS:
    raise pytest.UsageError(f"TRUEZERO_TEST_DEVICE is {DEVICE!r}. Choose from {', '.join(BACKENDS)}.")


@pytest.fixture(scope="session", params=os.environ.get("TRUEZERO_TEST_BACKEND", "").split() or BACKENDS[DEVICE])
def devices(request):
    launcher = simulated_launcher() if DEVICE == "sim" else card_launcher(request.param)
    with contextlib.closing(Devices(launcher)) as chosen:
        yield chosen


@pytest.fixture
def only_simulated():
    if DEVICE != "sim":
        pytest.skip("Only the simulator finds a race on every run.")


@pytest.fixture
def only_accelerators():
    if DEVICE == "cpu":
        pytest.skip("A dry run has no device beside the host.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items[:] = items[:: int(os.environ.get("TRUEZERO_TEST_STRIDE", "1"))]


def simulated_launcher():
    """Skips the test where the simulator cannot be built, or fails it if TRUEZERO_REQUIRE_SIMULATOR=1."""
    if reason := build.why_unavailable():
        if os.environ.get("TRUEZERO_REQUIRE_SIMULATOR") == "1":
            pytest.fail(f"{reason} TRUEZERO_REQUIRE_SIMULATOR=1 forbids skipping.", pytrace=False)
        pytest.skip(reason)
    build.library()
    return lambda ranks, nodes: Launch("sim", "simccl", ranks, nodes)


def card_launcher(backend):
    """gloo ranks share one card, so a case gets all that it asks for. NCCL needs a card for each rank."""
    cards = count_cards() if DEVICE == "cuda" else 1
    if not cards:
        pytest.fail("TRUEZERO_TEST_DEVICE is cuda, and torch sees no CUDA GPU.", pytrace=False)

    def launch(ranks, nodes):
        if backend == "nccl" and ranks > cards:
            ranks = min(cards, 2)
        return Launch(DEVICE, backend if DEVICE == "cuda" else "gloo", ranks, min(nodes, ranks))

    return launch


def count_cards():
    """In another process, because the cards are hidden from this one."""
    script = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", script], env=visible_cards()))
