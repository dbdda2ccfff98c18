"""These tests run in a second process, in which `import deepspeed` gives truezero.

transformers and accelerate decide on import whether DeepSpeed exists, and the other tests need it not to. The second
process imports them once, and every rank is forked from it.
"""

import concurrent.futures
import inspect
import multiprocessing

import pytest
from ecosystem import server


@pytest.fixture(scope="session", autouse=True)
def aliased_process():
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), server.start) as process:
        yield process


def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.function).parameters}
    process = pyfuncitem.funcargs["aliased_process"]
    process.submit(server.call, f"ecosystem.{pyfuncitem.path.stem}", pyfuncitem.originalname, arguments).result()
    return True
