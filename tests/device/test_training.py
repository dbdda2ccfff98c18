"""Training on a device gives the numbers of one plain process on that device."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import simulator
import truezero
from device.cases import DISK, HOST, case, device, plain_on_device, variants
from support.training import (
    Stack,
    adamw,
    batch,
    close,
    config,
    masters,
    parity,
    same_weights,
    seeded,
    sgd,
    squared,
    start,
    train,
    train_plain,
    trainable,
)

STAGES = range(4)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.mark.parametrize("stage", STAGES)
@variants("optimizer", {"sgd": sgd, "adamw": adamw})
@case(ranks=3)
def test_a_stage_equals_plain_training(stage, optimizer):
    settings = config(stage, accumulation=2, clip=0.3, reduce_bucket_size=1)
    assert parity(Stack, settings, optimizer=optimizer, steps=2).device == device()


@pytest.mark.parametrize("stage", STAGES)
@case(ranks=1)
def test_unclipped_gradients_in_one_bucket(stage):
    parity(Stack, config(stage))


@case
def test_weights_that_stay_gathered_are_refreshed_after_a_step():
    parity(Stack, config(3, stage3_param_persistence_threshold=20, stage3_max_reuse_distance=10**9))


@pytest.mark.parametrize("precision", DTYPES)
@variants(
    "zero",
    {"2": {"stage": 2}, "3": {"stage": 3}, "3-offload": {"stage": 3, "offload_optimizer": HOST}},
    slow={"0": {"stage": 0}, "1": {"stage": 1}, "2-offload": {"stage": 2, "offload_optimizer": HOST}},
)
@case
def test_16_bits_stay_within_one_rounding_of_fp32(precision, zero):
    model, plain = seeded(Stack), plain_on_device()
    engine = start(model, config(precision=precision, **zero))
    train(engine, range(3))
    train_plain(plain, sgd(plain), range(3))
    assert not engine.skipped_steps
    close(masters(model), dict(plain.named_parameters()), torch.finfo(DTYPES[precision]).eps)


@variants("place", {"device": {}, "host": HOST})
@case
def test_an_overflow_on_one_rank_skips_the_step(place):
    model = seeded(Stack)
    engine = start(model, config(3, precision="fp16", offload_optimizer=place))
    before = masters(model)
    engine.backward(squared(engine, dist.get_rank(), 0) * (torch.inf if dist.get_rank() == 0 else 1))
    engine.step()
    assert engine.skipped_steps == 1
    close(masters(model), before, 0)


def on_own_path(model, rank, step):
    return squared(model, rank, step, path=[2, 0, 1][: 1 + (rank + step) % 3])


@variants(
    "zero",
    {"1": {"stage": 1}, "3": {"stage": 3}, "3-offload": {"stage": 3, "offload_optimizer": HOST, "offload_param": HOST}},
    slow={"0": {"stage": 0}, "2": {"stage": 2}},
)
@case(ranks=3)
def test_ranks_on_different_paths(zero):
    parity(Stack, config(accumulation=2, clip=0.3, reduce_bucket_size=1, **zero), on_own_path, steps=2)


@variants("place", {"device": {}, "host": HOST})
@case
def test_a_bare_backward_reduces_from_the_device_thread(place):
    model, plain = seeded(Stack), plain_on_device()
    engine = start(model, config(3, offload_optimizer=place, reduce_bucket_size=1))
    for step in range(3):
        squared(engine, dist.get_rank(), step).backward()
        engine.step()
    train_plain(plain, sgd(plain), range(3))
    same_weights(model, plain)


def lamb(model):
    from truezero.ops.lamb import FusedLamb

    return FusedLamb(trainable(model))


@variants("place", {"device": {}, "host": HOST, "disk": DISK})
@case
def test_a_whole_tensor_optimizer(place):
    parity(Stack, config(3, offload_optimizer=place), optimizer=lamb, steps=2)


class Recomputing(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = x + truezero.checkpointing.checkpoint(block, x)
        return self.head(x)


@case
def test_dropout_is_recomputed_without_a_tensor_argument_to_name_the_device():
    x = torch.ones(1000, device=device(), requires_grad=True)
    y = truezero.checkpointing.checkpoint(lambda: nn.functional.dropout(x))
    y.sum().backward()
    close(x.grad, y.detach())


@pytest.mark.slow
@case(delayed=False)
def test_compiled_blocks():
    backend = "inductor" if device().type == "cuda" else "aot_eager"
    parity(Recomputing, config(3), prepare=lambda engine: engine.compile(backend))


class Recurrent(Stack):
    def __init__(self):
        super().__init__(depth=1)
        self.recurrent = nn.LSTM(11, 11)

    def forward(self, x):
        self.recurrent.flatten_parameters()
        return super().forward(self.recurrent(x)[0])


@variants("stage", {"3": 3}, slow={"0": 0, "1": 1, "2": 2})
@case(delayed=False)
def test_recurrent_layers(stage):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        parity(Recurrent, config(stage), steps=2)


class Rotating(Stack):
    def __init__(self):
        super().__init__(depth=1)
        self.phases = nn.ParameterList([torch.randn(3, dtype=torch.complex64)])

    def forward(self, x):
        return (super().forward(x) * self.phases[0]).abs()


@variants("stage", {"0": 0, "3": 3}, slow={"1": 1, "2": 2})
@case(delayed=False)
def test_complex_parameters(stage):
    parity(Rotating, config(stage))


@contextlib.contextmanager
def no_host_waits():
    """gloo moves its data on the host, so there the block only runs."""
    if dist.get_backend() == "simccl":
        before = simulator.counts()["host waits"]
        yield
        waits = simulator.counts()["host waits"] - before
        assert not waits, f"the host waited for the device {waits} times"
    elif dist.get_backend() == "nccl":
        torch.cuda.set_sync_debug_mode("error")
        yield
        torch.cuda.set_sync_debug_mode("default")
    else:
        yield


@pytest.mark.parametrize("stage", STAGES)
@case(delayed=False)
def test_forward_and_backward_never_wait_for_the_device(stage):
    engine = start(seeded(Stack), config(stage, reduce_bucket_size=1))
    train(engine, range(2))
    inputs = batch(dist.get_rank(), 2).to(device())
    with no_host_waits():
        engine.backward(engine(inputs).square().mean())
    engine.step()
    assert engine.was_step_applied()
