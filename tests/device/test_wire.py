"""What gradients, weights and whole tensors cost on their way between the ranks."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn

import simulator
from device import internals
from device.cases import case, device, variants
from simulator.readings import launched
from support.training import Stack, close, config, masters, parity, seeded, start, train
from truezero.distributed import quantize
from truezero.features.memory.meter import Capacity

pytestmark = pytest.mark.usefixtures("only_simulated")
CAPACITY = "truezero.features.memory.gradient_dtype.capacity"


def counted(name, work):
    before = simulator.counts()[name]
    work()
    return simulator.counts()[name] - before


def bytes_and_masters(settings, build=Stack):
    engine = start(seeded(build), settings)
    steps = settings["gradient_accumulation_steps"]
    train(engine, range(2 * steps))
    return counted("bytes sent", lambda: train(engine, range(steps))), masters(engine.module)


def same_sums_in_fewer_bytes(settings):
    wide = functools.partial(Stack, 40)
    with internals.with_a_slow_link():
        plain_bytes, want = bytes_and_masters(settings | {"communication_data_type": "fp32"}, wide)
        narrow_bytes, got = bytes_and_masters(settings, wide)
    # Sums in bf16 would be a thousand times further off.
    close(got, want, 1e-8)
    assert narrow_bytes < 0.9 * plain_bytes


@variants("stage", {"2": 2}, {"1": 1, "3": 3})
@case(ranks=3)
def test_16_bit_gradients_are_summed_in_fp32(stage):
    same_sums_in_fewer_bytes(config(stage, 1 + (stage > 1), precision="bf16"))


@case(ranks=4, nodes=2)
def test_16_bit_gradients_are_summed_within_the_node_first():
    same_sums_in_fewer_bytes(config(2, precision="bf16"))


@case
def test_a_resumed_run_sends_gradients_as_the_saved_one_did():
    with internals.with_a_slow_link():
        engine = start(seeded(Stack), config(2, precision="bf16"))
        train(engine, range(2))
        engine.save_checkpoint(".")
        resumed = start(seeded(Stack), config(2, precision="bf16"))
        assert internals.uses_the_reducer_of_nccl(resumed)
        resumed.load_checkpoint(".")
    assert not internals.uses_the_reducer_of_nccl(resumed)


@case
def test_deterministic_runs_keep_one_order_of_sums():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with internals.with_a_slow_link():
            engine = start(seeded(Stack), config(2, precision="bf16"))
            train(engine, range(3))
    finally:
        torch.use_deterministic_algorithms(False)
    assert internals.uses_the_reducer_of_nccl(engine)


@variants("free", {"enough": 1.2e9, "too little": 0.4e9})
@case
def test_16_bit_gradients_need_room_for_each_peer_and_a_refusal_says_so(free):
    def capacity(world):
        return Capacity(total=int(8e9), free=int(free if world.rank else 7e9), reserved=0)

    with internals.with_a_slow_link(), mock.patch(CAPACITY, capacity), mock.patch("truezero.log.inform") as inform:
        engine = start(seeded(Stack), config(2, precision="bf16"))
        train(engine, range(2))
    is_refused = "536.9 MB more free memory" in str(inform.call_args_list)
    assert internals.uses_the_reducer_of_nccl(engine) == is_refused == (free < 1e9)


@case
def test_what_loading_left_in_the_cache_does_not_prevent_16_bit_gradients():
    def capacity(world):
        reserved = torch.accelerator.memory_reserved()
        return Capacity(total=int(1e9), free=before + int(0.65e9) - reserved, reserved=reserved)

    torch.accelerator.empty_cache()
    before = torch.accelerator.memory_reserved()
    torch.empty(int(1e8), dtype=torch.uint8, device=device())
    with internals.with_a_slow_link(), mock.patch(CAPACITY, capacity):
        engine = start(seeded(Stack), config(2, precision="bf16"))
        train(engine, range(2))
    assert not internals.uses_the_reducer_of_nccl(engine)


@variants("zero", {"stage 0": {"stage": 0}, "MiCS": {"stage": 3, "mics_shard_size": 1}})
@case
def test_replicas_honour_the_communication_dtype(zero):
    plain_bytes, want = bytes_and_masters(config(**zero))
    narrow_bytes, got = bytes_and_masters(config(**zero) | {"communication_data_type": "bf16"})
    assert narrow_bytes == plain_bytes // 2
    close(got, want, 2e-3)


def gathered_before(module, run):
    """The all-gathers that were launched when `module` began, and when `run` had ended."""
    counts = [simulator.counts()["collectives"]]
    with module.register_forward_hook(lambda *_: counts.append(simulator.counts()["collectives"])):
        run()
    return counts[1] - counts[0], simulator.counts()["collectives"] - counts[0]


@case
def test_a_unit_over_the_live_limit_is_prefetched():
    engine = start(seeded(Stack), config(3, stage3_max_live_parameters=1))
    train(engine, range(1))
    x = torch.ones(4, 11, device=device())
    # The root, block 0 itself, and block 1.
    assert gathered_before(engine.module.blocks[0][0], lambda: engine(x)) == (3, 4)


class FusedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(11, 11) for _ in range(2))
        self.head = nn.Linear(11, 9000, bias=False)

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x)) @ self.head.weight.T


@case
def test_a_weight_that_the_loss_takes_directly_is_prefetched():
    engine = parity(FusedLoss, config(3, stage3_prefetch_bucket_size=1))
    x = torch.ones(4, 11, device=device())
    assert gathered_before(engine.module.blocks[1], lambda: engine(x)) == (3, 3)


def adapted():
    model = Stack(60, 8).requires_grad_(False)
    for block in model.blocks:
        block[0].bias.requires_grad_(True)
    return model


@case
def test_adapters_add_no_collectives_to_each_unit():
    engine = parity(adapted, config(3, stage3_param_persistence_threshold=1))
    # Each unit is gathered twice at most. All adapters share one reduction and one gather.
    assert counted("collectives", lambda: train(engine, range(1))) <= 2 * 9 + 2


def muon(model):
    return torch.optim.Muon([param for param in model.parameters() if param.ndim == 2], lr=0.01)


@case(ranks=3)
def test_whole_tensors_travel_in_batches():
    engine = start(seeded(functools.partial(Stack, depth=24)), config(2), muon)
    before = launched.copy()
    train(engine, range(1))
    # Weights, gradients and new weights, for eight batches in place of 49 matrices.
    assert sum(count for (_, name), count in (launched - before).items() if name == "all_to_all") <= 3 * 8


@case(ranks=1)
def test_the_kernels_of_qgz_do_not_grow_with_the_ranks():
    def kernels(ranks):
        values, generator = torch.ones(ranks, 4 * quantize.BLOCK, device=device()), torch.Generator(device())
        return counted("kernels", lambda: quantize.add_int4(values[0], quantize.to_int4(values, generator), 0))

    assert kernels(2) == kernels(64) < 40
