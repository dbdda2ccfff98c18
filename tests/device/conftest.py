import contextlib

import pytest

from device.cases import simulated_devices


@pytest.fixture(scope="module")
def devices():
    with contextlib.closing(simulated_devices()) as simulated:
        yield simulated
