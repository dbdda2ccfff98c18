import os

# Set before torch loads: ranks are forked, and a forked thread pool hangs.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import pytest

# Every optimizer imports this on first use; loaded here, forked ranks inherit it.
import torch._dynamo  # noqa: F401

pytest.register_assert_rewrite("support")
