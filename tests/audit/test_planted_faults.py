"""Each fault is planted for real, on 2 or more ranks. The audit must stop them all in the same step, and say where."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support import auditing
from support.auditing import Block, Net, audited, dropout, failure, flip_bit
from support.training import GLOO, both_transports, config, masters, on_ranks, seeded, sgd, squared, start, train
from truezero.sharding.flat import Flat
from truezero.sharding.places import fetch
from truezero.sharding.registry import slot_of
from truezero.transport import quantize, reduce

VICTIM = "blocks.1.up.weight"


def engine_for(folder, settings, build=Net, before=None, optimizer=sgd):
    model = seeded(build)
    if before:
        before(model.get_parameter(VICTIM))
    engine = start(model, audited(settings, folder), optimizer)
    torch.manual_seed(dist.get_rank())
    return engine


def victim(engine):
    return slot_of(engine.module.get_parameter(VICTIM))


def where(finding):
    return finding["check"], finding["step"], finding["rank"], finding["parameter"] or finding["module"]


def second_is(special, **others):
    """A model whose middle block is `special`."""

    def build():
        model = Net(**others)
        model.blocks[1] = special()
        return model

    return build


def after_backward(engine, action):
    """Do `action` between backward and the step."""
    step = engine.step
    engine.step = lambda: (action(), step())


# Weights.


def test_hpz_cache_left_stale_by_a_load(tmp_path):
    def run():
        engine = engine_for(tmp_path, config(3, zero_hpz_partition_size=2))
        train(engine, range(3))
        squared(engine, 0, 0)
        flat = victim(engine).flat
        stale = flat.secondary
        engine.module.load_state_dict(seeded(Net, seed=1).state_dict())
        engine._sharded.synchronize("settling the load")
        flat.secondary, stale.version = stale, flat.version
        found = failure(engine, tmp_path)
        assert where(found) == ("weights", 4, 0, VICTIM)
        assert "hpZ" in found["cause"]

    on_ranks(run, 4, per_node=2, env=GLOO)


def test_lowest_bit_of_a_gathered_weight(tmp_path):
    def run():
        engine = engine_for(tmp_path, config(3))
        before = masters(engine.module)

        def damage(module, args):
            if dist.get_rank() == 1:
                flip_bit(module.weight, element=5)

        engine.module.blocks[1].up.register_forward_pre_hook(damage)
        found = failure(engine, tmp_path)
        assert where(found) == ("weights", 1, 1, VICTIM)
        assert 0 < found["difference"] < 1e-7
        torch.testing.assert_close(masters(engine.module), before, rtol=0, atol=0)

    on_ranks(run, env=GLOO)


@both_transports
def test_bit_in_the_16_bit_copy(tmp_path, env):
    def run():
        engine = engine_for(tmp_path, config(1, precision="bf16"))
        slot = victim(engine)
        if dist.get_rank() == 0:
            flat = slot.flat
            flip_bit(flat.region.shared if flat.region else flat.copy.buffer, flat.layout.offsets[slot.index])
        dist.barrier()
        assert where(failure(engine, tmp_path)) == ("weights", 1, 0, VICTIM)

    on_ranks(run, env=env)


def test_bit_in_an_offloaded_master_too_low_to_reach_its_copies(tmp_path):
    def run():
        disk = {"device": "nvme", "nvme_path": str(tmp_path)}
        engine = engine_for(tmp_path, config(3, precision="bf16", offload_optimizer=disk))
        if dist.get_rank() == 0:
            flip_bit(victim(engine).local_weight())
        found = failure(engine, tmp_path)
        assert where(found) == ("weights", 1, 0, VICTIM)
        assert "master weight changed" in found["problem"]

    on_ranks(run, env=GLOO)


def test_resident_copy_that_the_update_does_not_refresh(tmp_path, monkeypatch):
    monkeypatch.setattr(Flat, "refresh_resident_copy", lambda flat, *_: setattr(flat.copy, "version", flat.version))
    on_ranks(lambda: failure(engine_for(tmp_path, config(2)), tmp_path), env=GLOO)


def test_quantisation_beyond_its_bound(tmp_path, monkeypatch):
    step_size = quantize.step_size
    monkeypatch.setattr(quantize, "step_size", lambda values, bits: 2 * step_size(values, bits))

    def run():
        found = failure(engine_for(tmp_path, config(3, zero_quantized_weights=True)), tmp_path)
        assert "half a step" in found["problem"]

    on_ranks(run, env=GLOO)


def test_replicas_drift_under_an_optimizer_that_draws(tmp_path):
    class Noisy(torch.optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.data.add_(param.grad + 1e-6 * torch.randn_like(param), alpha=-0.1)

    def run():
        engine = engine_for(tmp_path, config(0), optimizer=lambda model: Noisy(model.parameters()))
        found = failure(engine, tmp_path)
        assert where(found) == ("weights", 1, 1, "stem.weight")
        assert "drifted" in found["cause"]

    on_ranks(run)


def test_learning_rates_differ_between_ranks(tmp_path):
    def run():
        engine = engine_for(tmp_path, config(2))
        engine.optimizer.param_groups[0]["lr"] /= 1 + dist.get_rank()
        assert "lr of group 0 is 0.025 here and 0.05 on rank 0" in failure(engine, tmp_path)["problem"]

    on_ranks(run)


# Recomputation.


class OwnGenerator:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, values):
        return values * (torch.rand(values.shape, generator=self.generator) > 0.3)


def other_draws(graph, inputs):
    """Like inductor, this back end draws other numbers from the same state than eager code does."""
    return lambda *args: (torch.rand(1), graph(*args))[1]


@pytest.mark.parametrize("backend", [other_draws, pytest.param("inductor", marks=pytest.mark.slow)])
def test_hand_written_checkpoint_around_compiled_dropout(tmp_path, warm_compiler, backend):
    def run():
        engine = engine_for(tmp_path, config(1), second_is(lambda: Block(auditing.hand_written, dropout)))
        engine.module.blocks[1].compile(backend=backend)  # This reaches the function's forward, but not its backward.
        found = failure(engine, tmp_path)
        assert where(found) == ("recomputation", 1, 0, "blocks.1")
        assert "another dropout mask" in found["cause"]

    on_ranks(run)


@both_transports
def test_recomputations_that_draw_anew(tmp_path, env):
    forgetful = [
        functools.partial(kind, preserve_rng_state=False) for kind in (auditing.reentrant, auditing.non_reentrant)
    ]
    careful = [auditing.reentrant, auditing.non_reentrant, auditing.hand_written]
    cases = [(checkpoint, dropout, "other random numbers") for checkpoint in forgetful]
    cases += [(checkpoint, OwnGenerator(), "generator of its own") for checkpoint in careful]

    def run():
        for checkpoint, noise, cause in cases:
            inside = second_is(functools.partial(Block, checkpoint, noise))
            around = second_is(functools.partial(Block, None, noise), around=checkpoint)
            for build in (inside, around):
                found = failure(engine_for(tmp_path, config(3), build), tmp_path)
                assert (found["check"], found["module"], cause in found["cause"]) == ("recomputation", "blocks.1", True)

    on_ranks(run, env=env)


@pytest.mark.parametrize("checkpoint", [auditing.reentrant, auditing.hand_written_with_hooks])
def test_state_changes_between_forward_and_backward(tmp_path, checkpoint):
    def run():
        temperature = torch.ones(())
        engine = engine_for(
            tmp_path, config(2), second_is(lambda: Block(checkpoint, lambda x: (x / temperature).tanh()))
        )

        def loss_of(*args):
            loss = squared(*args)
            temperature.data.mul_(1.01 if dist.get_rank() == 1 else 1)
            return loss

        assert where(failure(engine, tmp_path, loss_of)) == ("recomputation", 1, 1, "blocks.1")

    on_ranks(run)


def test_lowest_bit_of_a_recomputed_activation(tmp_path):
    def run():
        engine, calls = engine_for(tmp_path, config(3), lambda: Net(around=auditing.non_reentrant)), []

        def damage_the_second_time(module, args):
            calls.append(module)
            if len(calls) == 2 and dist.get_rank() == 1:
                flip_bit(args[0])

        engine.module.blocks[1].down.register_forward_pre_hook(damage_the_second_time)
        assert where(failure(engine, tmp_path)) == ("recomputation", 1, 1, "blocks.1")

    on_ranks(run)


# Gradients.


@both_transports
@pytest.mark.parametrize("stage", [1, 3])
def test_gradient_that_never_reaches_the_reduction(tmp_path, env, stage):
    def run():
        engine = engine_for(tmp_path, config(stage))
        if dist.get_rank() == 1:
            victim(engine).param._post_accumulate_grad_hooks.clear()
        found = failure(engine, tmp_path)
        assert where(found) == ("gradients", 1, 1, VICTIM)
        assert "hook on this parameter is gone" in found["cause"]

    on_ranks(run, env=env)


def test_hooks_that_take_or_reduce_a_gradient(tmp_path):
    def take(param):
        param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))

    def flip_lowest_bit(param):
        param.register_post_accumulate_grad_hook(lambda param: flip_bit(param.grad))

    def reduce_too(param):
        param.register_post_accumulate_grad_hook(lambda param: dist.all_reduce(param.grad) and None)

    def run():
        found = failure(engine_for(tmp_path, config(2), before=take), tmp_path)
        assert (found["parameter"], found["problem"][:34]) == (VICTIM, "No gradient reached the reduction.")
        found = failure(engine_for(tmp_path, config(2), before=reduce_too), tmp_path)
        assert (found["parameter"], found["problem"][:23]) == (VICTIM, "The gradient is 2 times")
        engine = engine_for(tmp_path, config(2))
        if dist.get_rank() == 1:
            take(victim(engine).param)
        assert where(failure(engine, tmp_path)) == ("gradients", 1, 1, VICTIM)
        engine = engine_for(tmp_path, config(2), before=flip_lowest_bit if dist.get_rank() == 1 else None)
        assert where(failure(engine, tmp_path)) == ("gradients", 1, 1, VICTIM)

    on_ranks(run)


@both_transports
def test_bit_of_a_gradient_in_transit(tmp_path, env, monkeypatch):
    fill = reduce.Contribution.fill

    def damaging(self, buffer, start=0):
        filled = fill(self, buffer, start)
        if dist.get_rank() == 1 and filled.numel():
            flip_bit(filled, element=3, bit=6)
        return filled

    monkeypatch.setattr(reduce.Contribution, "fill", damaging)

    def run():
        found = failure(engine_for(tmp_path, config(2)), tmp_path)
        assert where(found) == ("gradients", 1, 0, "stem.weight")
        assert "element 3" in found["problem"]

    on_ranks(run, env=env)


def test_bit_of_a_total_is_not_hidden_by_the_scripts_clipping(tmp_path):
    def run():
        engine = engine_for(tmp_path, config(3))

        def damage_and_clip():
            if dist.get_rank() == 0:
                flip_bit(fetch(victim(engine).flat.gradient.total), victim(engine).piece.in_shard.start, bit=12)
            nn.utils.clip_grad_norm_(engine.module.parameters(), 0.01)

        after_backward(engine, damage_and_clip)
        assert where(failure(engine, tmp_path)) == ("gradients", 1, 0, VICTIM)

    on_ranks(run, env=GLOO)


def test_micro_batch_that_is_lost(tmp_path):
    def run():
        engine = engine_for(tmp_path, config(1, accumulation=2))
        train(engine, [0])
        victim(engine).flat.gradient.waiting.pop(victim(engine).index)
        assert where(failure(engine, tmp_path, steps=[1])) == ("gradients", 1, 0, VICTIM)

    on_ranks(run)


def test_update_that_forgets_to_average(tmp_path):
    def run():
        engine = engine_for(tmp_path, config(2), optimizer=auditing.training.adamw)
        update = engine.optimizer.updater.update
        engine.optimizer.updater.update = lambda members, divisor: update(members, divisor / 2)
        assert "As the optimizer got it: The gradient is 2 times" in failure(engine, tmp_path)["problem"]

    on_ranks(run)


def test_quantised_gradients_from_which_a_rank_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "from_int4", lambda payload, unpack=quantize.from_int4: 0 * unpack(payload))

    def run():
        assert failure(engine_for(tmp_path, config(2, zero_quantized_gradients=True)), tmp_path)["check"] == "gradients"

    on_ranks(run, env=GLOO)


# Compilation.


class Miscompiled(Block):
    """Right when run eagerly."""

    def __init__(self, fault, noise=None):
        super().__init__(noise=noise)
        self.fault = fault

    def forward(self, x):
        weight, compiled = self.up.weight, torch.compiler.is_compiling()
        if compiled and self.fault == "gradient":
            weight = weight.detach() + 1.01 * (weight - weight.detach())
        change = self.down(torch.tanh(nn.functional.linear(x, weight, self.up.bias)))
        change = self.noise(change) if self.noise else change
        return x + (1.01 * change if compiled and self.fault == "output" else change)


@pytest.mark.parametrize(
    ("fault", "noise", "how", "place"),
    [
        ("output", None, "block", "blocks.1"),
        ("gradient", None, "engine", VICTIM),
        ("gradient", dropout, "block", VICTIM),
    ],
)
def test_compiler_faults(tmp_path, warm_compiler, fault, noise, how, place):
    def run():
        engine = engine_for(tmp_path, config(3), second_is(lambda: Miscompiled(fault, noise)))
        (engine if how == "engine" else engine.module.blocks[1]).compile(backend="eager")
        found = failure(engine, tmp_path)
        assert where(found) == ("compilation", 1, 0, place)
        assert 1e-3 < found["difference"] < 2e-2

    on_ranks(run, env=GLOO)


def test_back_end_that_flips_a_bit_on_one_rank(tmp_path, warm_compiler):
    def faulty(graph, inputs):
        def run(*args):
            outputs = graph(*args)
            flip_bit(outputs[0], element=7, bit=20)
            return outputs

        return run if dist.get_rank() == 1 else graph

    def run():
        engine = engine_for(tmp_path, config(2))
        engine.compile(backend=faulty)
        assert where(failure(engine, tmp_path)) == ("compilation", 1, 1, "blocks.0")

    on_ranks(run)
