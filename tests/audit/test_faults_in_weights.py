"""Faults in the weights, planted for real. The audit must stop all ranks in the same step, and say where."""

import torch
import torch.distributed as dist

from support.auditing import VICTIM, Net, engine_for, failure, flip_bit, victim, where
from support.pool import pooled
from support.training import config, masters, on_ranks, seeded, squared, train
from truezero.core.flat_param import FlatParam
from truezero.distributed import quantize


def test_hpz_cache_left_stale_by_a_load(tmp_path):
    def run():
        engine = engine_for(tmp_path, config(3, zero_hpz_partition_size=2))
        train(engine, range(3))
        squared(engine, 0, 0)
        flat = victim(engine).flat
        hpz = flat._all_gathers[flat.pass_precision]
        stale = hpz.secondary
        engine.module.load_state_dict(seeded(Net, seed=1).state_dict())
        engine._sharded.synchronize("committing the load")
        hpz.secondary = stale._replace(version=flat.master.version)
        found = failure(engine, tmp_path)
        assert where(found) == ("weights", 4, 0, VICTIM)
        assert "hpZ" in found["cause"]

    on_ranks(run, 4, per_node=2)


@pooled
def test_lowest_bit_of_a_gathered_weight(tmp_path):
    engine = engine_for(tmp_path, config(3))
    train(engine, [0])  # In the first step the engine itself would find it.
    before = masters(engine.module)

    def damage(module, args):
        if dist.get_rank() == 1:
            flip_bit(module.weight, element=5)

    engine.module.blocks[1].up.register_forward_pre_hook(damage)
    found = failure(engine, tmp_path)
    assert where(found) == ("weights", 2, 1, VICTIM)
    assert 0 < found["difference"] < 1e-7
    torch.testing.assert_close(masters(engine.module), before, rtol=0, atol=0)


@pooled
def test_bit_in_the_16_bit_copy(tmp_path):
    engine = engine_for(tmp_path, config(1, precision="bf16"))
    train(engine, [0])
    info = victim(engine)
    if dist.get_rank() == 0:
        flat = info.flat
        flip_bit(flat.buffer.data, flat.layout.offsets[info.index])
    dist.barrier()
    assert where(failure(engine, tmp_path)) == ("weights", 2, 0, VICTIM)


@pooled
def test_weight_changed_on_one_rank_for_one_forward(tmp_path):
    engine = engine_for(tmp_path, config(3))
    block = engine.module.blocks[1]

    def negate(*_):
        if dist.get_rank() == 1:
            block.up.weight.data[0].neg_()

    block.register_forward_pre_hook(negate)
    block.down.register_forward_pre_hook(negate)
    assert where(failure(engine, tmp_path)) == ("weights", 1, 1, VICTIM)


@pooled
def test_bit_in_an_offloaded_master_too_low_to_reach_its_copies(tmp_path):
    disk = {"device": "nvme", "nvme_path": str(tmp_path)}
    engine = engine_for(tmp_path, config(3, precision="bf16", offload_optimizer=disk))
    if dist.get_rank() == 0:
        flip_bit(victim(engine).master_piece())
    found = failure(engine, tmp_path)
    assert where(found) == ("weights", 1, 0, VICTIM)
    assert "master weight changed" in found["problem"]


def test_persistent_weights_that_the_update_does_not_refresh(tmp_path, monkeypatch):
    def only_mark_as_fresh(flat, *args, **kwargs):
        flat.buffer.version = flat.master.version

    monkeypatch.setattr(FlatParam, "refresh_buffer", only_mark_as_fresh)
    on_ranks(lambda: failure(engine_for(tmp_path, config(2)), tmp_path))


def test_quantisation_beyond_its_bound(tmp_path, monkeypatch):
    step_size = quantize.step_size
    monkeypatch.setattr(quantize, "step_size", lambda values, bits: 2 * step_size(values, bits))

    def run():
        found = failure(engine_for(tmp_path, config(3, zero_quantized_weights=True)), tmp_path)
        assert "half a step" in found["problem"]

    on_ranks(run)


@pooled
def test_replicas_drift_after_damage_to_one_ranks_state(tmp_path):
    engine = engine_for(tmp_path, config(0))
    train(engine, [0])
    if dist.get_rank() == 1:
        victim(engine).state.values["momentum_buffer"].add_(1e-3)
    found = failure(engine, tmp_path)
    assert where(found) == ("weights", 2, 1, VICTIM)
    assert "drifted" in found["cause"]
