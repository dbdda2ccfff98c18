"""Offload changes where things are kept, and nothing else."""

import copy

import pytest
import torch
import torch.distributed as dist

import truezero
from support.pool import pooled
from support.training import (
    Stack,
    adamw,
    close,
    config,
    masters,
    parity,
    same_weights,
    seeded,
    squared,
    start,
    train,
    train_plain,
    trainable,
)
from truezero.core.disk import DiskTensor
from truezero.core.runtime import info_of
from truezero.optim.lamb import Lamb
from truezero.optim.muon import Muon


def offload(folder, optimizer="none", param="none", **options):
    return {
        "offload_optimizer": {"device": optimizer, "nvme_path": str(folder), **options},
        "offload_param": {"device": param, "nvme_path": str(folder)},
    }


def partly_frozen():
    model = Stack()
    model.blocks[1].requires_grad_(False)
    return model


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def assert_no_files_left(folder):
    dist.barrier()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("device", ["cpu", "nvme"])
@pytest.mark.parametrize("stage", [0, 1, 2])
@pooled(ranks=3)
def test_an_offloaded_optimizer_gives_the_numbers_of_one_process(stage, device, tmp_path):
    parity(Stack, config(stage, accumulation=2, clip=0.3, **offload(tmp_path, device)))
    assert_no_files_left(tmp_path)


@pytest.mark.parametrize(
    ("optimizer", "param"), [("cpu", "cpu"), ("nvme", "none"), ("none", "nvme"), ("cpu", "nvme"), ("nvme", "nvme")]
)
@pooled(ranks=3)
def test_every_placement_at_stage_3_gives_the_numbers_of_one_process(optimizer, param, tmp_path):
    settings = config(3, accumulation=2, clip=0.3, **offload(tmp_path, optimizer, param))
    parity(partly_frozen, settings, optimizer=adamw)
    assert_no_files_left(tmp_path)


@pytest.mark.parametrize(("optimizer", "param"), [("nvme", "nvme"), ("nvme", "none"), ("cpu", "nvme")])
@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"zero_hpz_partition_size": 2},
        pytest.param({"zero_quantized_weights": True}, marks=pytest.mark.slow),
        pytest.param({"mics_shard_size": 1}, marks=pytest.mark.slow),
    ],
    ids=lambda extra: next(iter(extra), "plain"),
)
@pooled
def test_sixteen_bit_training_is_the_same_to_the_bit(extra, tmp_path, optimizer, param):
    def trained(**places):
        model = seeded(partly_frozen)
        engine = start(model, config(3, 2, 0.3, "bf16", **extra, **places), adamw)
        return train(engine, range(6)), masters(model)

    assert_identical(trained(**offload(tmp_path, optimizer, param)), trained())


@pooled
def test_state_is_in_files_and_a_step_claims_no_more_room(tmp_path):
    engine = start(seeded(partly_frozen), config(3, precision="bf16", **offload(tmp_path, "nvme", "nvme")), adamw)
    model = engine._sharded
    claimed = [disk._end for disk in model.storage.disks]
    train(engine, range(2))
    engine.backward(squared(engine, 0, 0))
    for flat in model.flats:
        assert isinstance(flat.master.stored, DiskTensor)
        assert isinstance(flat.grad.sharded_grad, DiskTensor) == flat.placement.trainable
        assert isinstance(flat.master._rounded, DiskTensor) == flat.placement.trainable
    moments = [value for info in model.infos.values() for key, value in info.state.values.items() if key != "step"]
    assert moments and all(isinstance(value, DiskTensor) for value in moments)
    assert [disk._end for disk in model.storage.disks] == claimed
    assert not any(extents for disk in model.storage.disks for extents in disk._free.values())


@pytest.mark.parametrize("ratio", [0.0, 0.25, 0.5, 1.0])
@pooled
def test_ratio_offloads_that_share(tmp_path, ratio):
    engine = parity(lambda: Stack(depth=8), config(3, **offload(tmp_path, "nvme", ratio=ratio)), steps=2)
    sizes = {flat: sum(flat.layout.numels) for flat in engine._sharded.flats}
    offloaded = sum(size for flat, size in sizes.items() if isinstance(flat.master.stored, DiskTensor))
    assert 0 <= offloaded - ratio * sum(sizes.values()) < max(sizes.values())


@pooled(ranks=3)
def test_a_model_built_under_init_lies_on_disk_and_trains(tmp_path):
    settings = config(3, **offload(tmp_path, "nvme", "nvme"))

    plain = seeded(Stack)
    with truezero.zero.Init(config_dict_or_path=settings):
        model = seeded(Stack)
    assert all(isinstance(info_of(p).flat.master.stored, DiskTensor) for p in model.parameters())
    close(train(start(model, settings, adamw), range(3)), train_plain(plain, adamw(plain), range(3)))
    same_weights(model, plain)


@truezero.utils.declare_tensor_wise
class Normalized(torch.optim.Optimizer):
    """Counts its calls, and rebinds its state where others write in place."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            state["trace"] = 0.9 * state.get("trace", 0.0) + param.grad / param.grad.norm()
            param -= self.param_groups[0]["lr"] / self.calls * state["trace"]


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("kind", [Lamb, torch.optim.Adafactor, Normalized])
@pooled
def test_optimizers_of_whole_tensors(kind, stage, tmp_path):
    settings = config(stage, **offload(tmp_path, "nvme", "nvme" if stage == 3 else "none"))
    parity(Stack, settings, optimizer=lambda model: kind(trainable(model)))


@pooled
def test_muon_on_disk_is_the_same_to_the_bit(tmp_path):
    results = []
    for places in ({}, offload(tmp_path, "nvme")):  # Muon rounds to 16 bits, so it is compared with itself.
        model = seeded(Stack)
        train(start(model, config(3, **places), lambda model: Muon(trainable(model))), range(3))
        results.append(masters(model))
    assert_identical(*results)


@pooled
def test_checkpoints_move_between_placements(tmp_path):
    on_disk, in_memory = (config(3, **places) for places in (offload(tmp_path / "nvme", "nvme", "nvme"), {}))
    plain = seeded(Stack)
    expected = train_plain(plain, adamw(plain), range(6))
    for leg, settings in enumerate((on_disk, in_memory, on_disk)):
        model = seeded(Stack, seed=leg)
        engine = start(model, settings, adamw)
        if leg:
            engine.load_checkpoint(tmp_path / "run")
        close(train(engine, range(2 * leg, 2 * leg + 2)), expected[2 * leg : 2 * leg + 2])
        engine.save_checkpoint(tmp_path / "run")
    same_weights(model, plain)


@pooled
def test_an_optimizer_on_disk_loads_its_own_state_dict(tmp_path):
    engine = start(seeded(Stack), config(3, **offload(tmp_path, "nvme", "nvme")), adamw)
    train(engine, range(2))
    state = copy.deepcopy(engine.optimizer.state_dict())
    engine.optimizer.load_state_dict(state)
    assert_identical(engine.optimizer.state_dict()["state"], state["state"])
