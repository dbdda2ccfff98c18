"""What other GPU software expects of a model: weights that CUDA IPC can share, and kernels tuned on real batches."""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
import types
import weakref
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from device.cases import case, device, variants
from support.experts import experts_of, mixture, spread, tokens_travelling
from support.language import text
from support.training import Stack, config, seeded, start, train
from truezero.zero import GatheredParameters


@pytest.mark.usefixtures("only_simulated")
@variants("stage", {"3": 3}, {"1": 1})
@case
def test_a_weight_is_shared_as_a_part_of_its_allocation(stage):
    """CUDA's allocator raises for an address inside a block. The handle here is the block's address."""

    def share(storage):
        assert storage.resizable(), "invalid device pointer"
        return 0, storage.data_ptr() - 512, storage.nbytes(), 512, "counter", 0, "event", True

    engine = start(seeded(Stack), config(stage))
    with GatheredParameters(engine.parameters()), mock.patch.object(torch.UntypedStorage, "_share_cuda_", share):
        for weight in engine.state_dict().values():
            _, handle, size, offset, *rest = weight.detach().contiguous().untyped_storage()._share_cuda_()
            assert (handle + offset, size, rest) == (weight.data_ptr(), weight.nbytes, ["counter", 0, "event", True])


@pytest.mark.skipif(os.environ.get("TRUEZERO_TEST_DEVICE") != "cuda", reason="Only CUDA has IPC.")
@case(ranks=1, delayed=False)
def test_another_process_receives_the_weights():
    engine = start(seeded(Stack), config(3))
    train(engine, range(1))
    with GatheredParameters(engine.parameters()):
        weights = [param.detach() for param in engine.parameters()]
        receiver = "import pickle, sys; print([each.tolist() for each in pickle.load(sys.stdin.buffer)])"
        printed = subprocess.check_output([sys.executable, "-c", receiver], input=ForkingPickler.dumps(weights))
        assert printed.decode().strip() == str([each.tolist() for each in weights])


class SmallAutotuner:
    """The part of Triton's class that matters here, for an environment without Triton."""

    def __init__(self, fn, arg_names, configs, key, reset_to_zero, restore_value, do_bench):
        self.fn, self.configs, self.do_bench, self.cache = fn, configs, do_bench, {}

    def _bench(self, *args, config):
        return self.do_bench(lambda: self.fn.run(*args, **config.kwargs), quantiles=None)

    def run(self, *args):
        if () not in self.cache:
            self.cache[()] = min(self.configs, key=lambda config: self._bench(*args, config=config))
        return self.fn.run(*args, **self.cache[()].kwargs)


@contextlib.contextmanager
def autotuner_module():
    if importlib.util.find_spec("triton"):
        yield importlib.import_module("triton.runtime.autotuner")
        return
    module = types.SimpleNamespace(Autotuner=SmallAutotuner, Config=lambda kwargs: types.SimpleNamespace(kwargs=kwargs))
    sys.modules["triton.runtime.autotuner"] = module
    try:
        yield module
    finally:
        del sys.modules["triton.runtime.autotuner"]


@case(delayed=False)
def test_trials_leave_the_tuning_of_kernels_to_the_first_real_batch():
    launches = []

    def kernel():
        """Triton looks for a function."""

    def seconds(call, quantiles):
        call()
        tokens, block = launches[-1]
        return [abs(tokens - block)] * 3

    kernel.run = lambda tokens, block, **options: launches.append((tokens, block))
    model = seeded(mixture())
    with autotuner_module() as triton:
        configs = [triton.Config({"block": block}) for block in (1, 16, 100)]
        tuner = triton.Autotuner(kernel, ["tokens"], configs, [], None, None, do_bench=seconds)
        find_tuner = weakref.ref(tuner)  # As with a library's kernel, its state is no part of the module's.
        kind, forward = type(experts_of(model)), type(experts_of(model)).forward

        @functools.wraps(forward)
        def launching(experts, hidden, *routing):
            find_tuner().run(len(hidden))
            return forward(experts, hidden, *routing)

        with mock.patch.object(kind, "forward", launching), tokens_travelling():
            engine = start(model, spread(dist.get_world_size(), ours={"tiled_mlp": 1024}))
            engine(**text(dist.get_rank(), 0, length=200, device=device()))
    assert {block for tokens, block in launches if tokens < 30} == {1} and launches[-1][1] == 100
