"""Parity cases for a GPU. `test_parity.py` starts this file once for each rank: CUDA does not survive a fork."""

import contextlib
import faulthandler
import functools
import itertools
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import truezero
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
from truezero.optim.lamb import Lamb
from truezero.sharding import places as side_work
from truezero.transport.group import Group
from truezero.transport.world import current_device

CASES = {}
HOST = {"device": "cpu"}
DISK = {"device": "nvme", "nvme_path": "offloaded"}
# About a millisecond, which is long beside any kernel of these models.
DELAY_CYCLES = 2_000_000
# A case that hangs shows where, while the check still has time to say so.
CASE_SECONDS = 90


def case(function):
    CASES[function.__name__] = function
    return function


def on_cuda():
    return current_device().type == "cuda"


def delay():
    if on_cuda():
        torch.cuda._sleep(DELAY_CYCLES)


@contextlib.contextmanager
def late_side_streams():
    """Copies and collectives start late, so whatever fails to wait for them reads old values."""
    side_stream, start_collective = side_work.side_stream, Group._start

    def late_stream(*args):
        with (stream := side_stream(*args)):
            delay()
        return stream

    def late_collective(self, *args):
        if self.is_gloo:
            return start_collective(self, *args)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            delay()
            return start_collective(self, *args)

    side_work.side_stream, Group._start = late_stream, late_collective
    try:
        yield
    finally:
        side_work.side_stream, Group._start = side_stream, start_collective


@contextlib.contextmanager
def late_compute():
    """The host and the side streams run ahead, so whatever reuses a buffer too early spoils it."""

    def hook(module, args, output):
        if isinstance(module, nn.Tanh):
            delay()
            if output.requires_grad:
                output.register_hook(lambda gradient: delay())

    with nn.modules.module.register_module_forward_hook(hook):
        yield


def with_delays(function):
    @functools.wraps(function)
    def run():
        for timing in (late_side_streams, late_compute):
            with timing():
                function()

    return run


def plain_on_device(build=Stack):
    return seeded(build).to(current_device())


def partly_frozen():
    model = Stack()
    model.blocks[1].requires_grad_(False)
    return model


@case
@with_delays
def stages():
    for stage, optimizer in itertools.product(range(4), (sgd, adamw)):
        parity(Stack, config(stage, accumulation=2, clip=0.3, reduce_bucket_size=1), optimizer=optimizer)


@case
@with_delays
def offload():
    for accumulation, (stage, optimizer, param) in itertools.product(
        (1, 2),
        [
            (0, HOST, {}),
            (2, HOST, {}),
            (2, HOST | {"pin_memory": False}, {}),
            (2, DISK, {}),
            (3, HOST, {}),
            (3, HOST | {"ratio": 0.5}, HOST),
            (3, {}, HOST),
            (3, DISK, DISK),
        ],
    ):
        places = {"offload_optimizer": optimizer, "offload_param": param}
        parity(partly_frozen, config(stage, accumulation, 0.3, reduce_bucket_size=1, **places), squared, adamw, 2)


@case
@with_delays
def sixteen_bits():
    plain = plain_on_device()
    train_plain(plain, sgd(plain), range(3))
    for precision, (stage, places) in itertools.product(
        ("bf16", "fp16"), [(2, {}), (3, {}), (2, {"offload_optimizer": HOST}), (3, {"offload_optimizer": HOST})]
    ):
        model = seeded(Stack)
        engine = start(model, config(stage, precision=precision, **places))
        train(engine, range(3))
        assert not engine.skipped_steps
        close(masters(model), dict(plain.named_parameters()), torch.finfo(engine.settings.dtype).eps)


@case
def an_overflow_skips_the_step():
    for places in ({}, {"offload_optimizer": HOST}):
        model = seeded(Stack)
        engine = start(model, config(3, precision="fp16", **places))
        before = masters(model)
        engine.backward(squared(engine, dist.get_rank(), 0) * (torch.inf if dist.get_rank() == 0 else 1))
        engine.step()
        assert engine.skipped_steps == 1
        close(masters(model), before, 0)


@case
@with_delays
def ranks_on_different_paths():
    parity(
        Stack, config(3), lambda model, rank, step: squared(model, rank, step, path=[2, 0, 1][: 1 + (rank + step) % 3])
    )


@case
@with_delays
def backward_on_the_device_thread():
    model, plain = seeded(Stack), plain_on_device()
    engine = start(model, config(3, offload_optimizer=HOST, reduce_bucket_size=1))
    for step in range(3):
        squared(engine, dist.get_rank(), step).backward()
        engine.step()
    train_plain(plain, sgd(plain), range(3))
    same_weights(model, plain)


@case
@with_delays
def zero_plus_plus():
    ranks = dist.get_world_size()
    for param in ({}, HOST):
        parity(Stack, config(3, accumulation=2, zero_hpz_partition_size=min(ranks, 2), offload_param=param))
    plain = plain_on_device()
    engine = start(seeded(Stack), config(3, zero_quantized_weights=True, zero_quantized_gradients=True))
    torch.testing.assert_close(train(engine, range(3)), train_plain(plain, sgd(plain), range(3)), rtol=0.1, atol=0)


@case
@with_delays
def whole_tensor_optimizer():
    for place in ({}, HOST, DISK):
        parity(Stack, config(3, offload_optimizer=place), optimizer=lambda model: Lamb(trainable(model)))


@case
def init_and_edits():
    settings, plain = config(3, offload_param=HOST, offload_optimizer=HOST), plain_on_device()
    with truezero.zero.Init(config_dict_or_path=settings):
        model = seeded(Stack)
    engine, optimizer = start(model, settings), sgd(plain)
    for steps in (range(2), range(2, 4)):
        close(train(engine, steps), train_plain(plain, optimizer, steps))
        for edited in (model, plain):
            edited.head.weight.data.neg_()
    same_weights(model, plain)


@case
@with_delays
def checkpoints():
    plain = plain_on_device()
    expected = train_plain(plain, adamw(plain), range(6))
    for leg, settings in enumerate((config(3), config(2, offload_optimizer=HOST), config(3))):
        engine = start(seeded(Stack, seed=leg), settings, adamw)
        if leg:
            engine.load_checkpoint("saved")
        close(train(engine, range(2 * leg, 2 * leg + 2)), expected[2 * leg : 2 * leg + 2])
        engine.save_checkpoint("saved")


@case
def offload_states():
    def wide():
        return Stack(width=512)

    model, plain = seeded(wide), plain_on_device(wide)
    engine, optimizer = start(model, config(3)), sgd(plain)
    state = 2 * sum(param.nbytes for param in plain.parameters()) / dist.get_world_size()
    for step, reloads in enumerate((True, False, True, False)):
        close(train(engine, [step]), train_plain(plain, optimizer, [step]))
        held = torch.cuda.memory_allocated()
        engine.offload_states()
        assert not on_cuda() or step == 2 or held - torch.cuda.memory_allocated() > 0.95 * state
        if reloads:
            engine.reload_states()
    same_weights(model, plain)


class Recomputing(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = x + truezero.checkpointing.checkpoint(block, x)
        return self.head(x)


@case
@with_delays
def cpu_checkpointing():
    parity(Recomputing, config(3) | {"activation_checkpointing": {"cpu_checkpointing": True}})
    truezero.checkpointing.configure(checkpoint_in_cpu=False)


@case
def recomputed_dropout_without_positional_arguments():
    x = torch.ones(1000, device=current_device(), requires_grad=True)
    y = truezero.checkpointing.checkpoint(lambda: nn.functional.dropout(x))
    y.sum().backward()
    close(x.grad, y.detach())


class Recurrent(Stack):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(11, 11)

    def forward(self, x):
        self.recurrent.flatten_parameters()
        return super().forward(self.recurrent(x)[0])


@case
def recurrent_layers():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for stage in range(4):
            parity(Recurrent, config(stage))


class Rotating(Stack):
    def __init__(self):
        super().__init__()
        self.phases = nn.ParameterList([torch.randn(3, dtype=torch.complex64)])

    def forward(self, x):
        return (super().forward(x) * self.phases[0]).abs()


@case
def complex_parameters():
    for stage in range(4):
        parity(Rotating, config(stage))


@case
def compiled():
    parity(Recomputing, config(3), prepare=lambda engine: engine.compile("inductor" if on_cuda() else "aot_eager"))


@case
def forward_and_backward_never_wait_for_the_device():
    watched = dist.get_backend() == "nccl"
    for stage in range(4):
        engine = start(seeded(Stack), config(stage, reduce_bucket_size=1))
        train(engine, range(2))
        inputs = batch(dist.get_rank(), 2).to(engine.device)
        if watched:
            torch.cuda.set_sync_debug_mode("error")
        engine.backward(engine(inputs).square().mean())
        if watched:
            torch.cuda.set_sync_debug_mode("default")
        engine.step()
        assert engine.was_step_applied()


def main(backend, store, *names):
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if on_cuda():
        torch.cuda.set_device(current_device())
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=90), world_size=ranks, rank=rank)
    # Fills every new buffer with NaN.
    torch.use_deterministic_algorithms(True, warn_only=True)
    for name in names:
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
        CASES[name]()
        dist.barrier()
        Path(f"{name}.passed.{rank}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
