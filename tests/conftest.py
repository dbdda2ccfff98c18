import gc
import os
import signal
import sys
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

# Set before torch loads: ranks are forked, and a forked thread pool hangs.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Forked ranks cannot use CUDA. tests/device gives the cards back to the processes that it starts.
os.environ.setdefault("HIDDEN_CUDA_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest

# Every optimizer imports this on first use; loaded here, forked ranks inherit it.
import torch._dynamo

# Autograd counts devices at its first pass. After a compilation a CUDA build would find a fake one, start a thread for
# it, and refuse to run in any rank that is forked later.
torch.ones(1, requires_grad=True).backward()

# A shell starts background jobs with SIGINT ignored. Launchers under test would inherit that, and never see Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

# With more ranks than cores, gloo's I/O thread preempts the thread that holds its lock, and spins until it is free.
# Threads of this policy do not preempt when they wake.
if sys.platform == "linux":
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

pytest.register_assert_rewrite("support")


def pytest_collection_finish():
    gc.freeze()  # Collections then skip all that the imports left behind.


@pytest.fixture(scope="module", autouse=True)
def _pooled_ranks_end_with_their_test_file():
    yield
    if pool := sys.modules.get("support.pool"):
        pool.close_pools()


QUICK = tomllib.loads(Path(__file__).with_name("quick.toml").read_text())


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector, name):
    """Of a test that quick.toml lists, the variants that it does not name are slow."""
    variants = yield
    if patterns := QUICK.get(collector.path.parent.name, {}).get(collector.path.stem, {}).get(name):
        chosen = {
            pattern: [each for each in variants if fnmatchcase(each.callspec.id, pattern)] for pattern in patterns
        }
        if stale := [pattern for pattern, found in chosen.items() if not found]:
            raise pytest.UsageError(f"quick.toml names variants that {name} does not have: {stale}")
        for each in set(variants).difference(*chosen.values()):
            each.add_marker(pytest.mark.slow)
    return variants
