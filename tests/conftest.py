import os
import sys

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

pytest.register_assert_rewrite("support")


@pytest.fixture(scope="module", autouse=True)
def _pooled_ranks_end_with_their_test_file():
    yield
    if pool := sys.modules.get("support.pool"):
        pool.close_pools()
