import os
import signal
import sys
import zlib
from collections import defaultdict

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

pytest.register_assert_rewrite("support")


@pytest.fixture(scope="module", autouse=True)
def _pooled_ranks_end_with_their_test_file():
    yield
    if pool := sys.modules.get("support.pool"):
        pool.close_pools()


# These files run each test over many placements or models, which takes too long for `make test`.
THINNED = {
    "audit/test_sound_runs",
    "audit/test_update",
    "checkpoint/test_resume",
    "device/test_audit",
    "device/test_budget",
    "device/test_offload",
    "device/test_training",
    "engine/test_budget",
    "engine/test_parity",
    "long/test_memory_savers",
    "long/test_sequence_parallel",
    "models/test_any_optimizer",
    "models/test_diverging_ranks",
    "models/test_families",
    "models/test_gather_on_use",
    "models/test_loops",
    "models/test_parameters",
    "models/test_repeated_paths",
    "offload/test_placements",
    "plan/test_estimate",
    "scripts/test_optimizers",
    "scripts/test_sweep",
    "weights/test_fragments",
    "weights/test_lora",
    "weights/test_writes",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In those files `make test` takes a fixed quarter of each test's variants, and `make test-all` the rest."""
    variants = defaultdict(list)
    for item in items:
        if f"{item.path.parent.name}/{item.path.stem}" in THINNED and not item.get_closest_marker("slow"):
            variants[item.path, item.originalname].append(item)
    for found in (found for found in variants.values() if len(found) >= 3):
        kept = max(1 if len(found) < 5 else 2, len(found) // 4)
        for item in sorted(found, key=lambda item: zlib.crc32(item.name.encode()))[kept:]:
            item.add_marker(pytest.mark.slow)
