"""Whatever DeepSpeed documents for ZeRO training works with its meaning, or says that it is missing."""

import argparse
import functools
import importlib
import inspect
import re
import sys

import pytest
import torch
import torch.distributed as dist
from compat import documented
from torch import nn

import truezero
from support.pool import pooled
from support.ranks import run_ranks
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
)
from truezero import utils
from truezero.compat import alias
from truezero.compat.deepspeed import config as getters
from truezero.config.keys import Verdict
from truezero.config.review import review
from truezero.core.runtime import info_of, runtime
from truezero.errors import CheckpointError, ConfigError, UsageError
from truezero.optim.lamb import Lamb


@pytest.mark.parametrize("root", ["deepspeed", "truezero"])
def test_every_documented_path_works_or_is_refused_by_name(root):
    def check():
        sys.path.insert(0, str(alias.SITE))
        top, refused = importlib.import_module(root), []
        for path in (
            f"{module}.{name}".strip(".") for module, names in documented.PATHS.items() for name in names.split()
        ):
            try:
                functools.reduce(getattr, path.split("."), top)
            except AttributeError as error:
                assert re.match(r"deepspeed\.\S+ is not available: truezero has no ", str(error)), (path, error)
                refused.append(path.split(".")[0])
        assert set(refused) == {"checkpointing", "runtime", "moe", "monitor", "profiling", "autotuning"}
        assert len(refused) == 10

    run_ranks(check, 1)


@pooled(ranks=1)
def test_every_method_of_the_engine_and_the_optimizer_works_or_is_refused_by_name():
    engine = start(Stack(), config(3))
    for owner, names in ((engine, documented.ENGINE), (engine.optimizer, documented.OPTIMIZER)):
        for name in names:
            try:
                found = getattr(owner, name)
            except AttributeError as error:
                assert re.match(rf"DeepSpeed's \w+\.{name} is not available in truezero\. .", str(error)), error
            else:
                assert name not in getters.GETTERS or not inspect.signature(found).parameters
    assert all(getattr(engine, name)() is not NotImplemented for name in getters.GETTERS)
    with pytest.raises(AttributeError, match="truezero's engine has no attribute 'nonsense', and nor has the Stack"):
        engine.nonsense  # noqa: B018


@pooled
def test_getters_give_the_config_or_its_defaults():
    engine = start(Stack(), config(3, 2, precision="bf16", sub_group_size=7, stage3_max_live_parameters=99))
    assert (engine.zero_sub_group_size(), engine.zero_max_live_parameters(), engine.zero_reduce_scatter()) == (
        7,
        99,
        True,
    )
    assert (engine.get_data_parallel_rank(), dist.get_world_size(engine.data_parallel_group)) == (dist.get_rank(), 2)
    assert engine.communication_data_type == torch.bfloat16 and engine.module.head.bias.ds_persist is False
    for each in (engine._config, truezero.DeepSpeedConfig(engine.config)):
        assert (each.train_batch_size, each.zero_config.stage, each.zero_config.sub_group_size) == (16, 3, 7)
    with pytest.raises(ConfigError, match="would have no effect"):
        engine._config.gradient_clipping = 2


@pytest.mark.parametrize("stage", [1, 2, 3])
@pooled
def test_coalescing_reduces_once(stage):
    engine, plain = start(seeded(Stack), config(stage)), seeded(Stack)
    grad = info_of(engine.module.head.weight).flat.grad
    with engine.coalesce_grad_reduction():
        for step in range(3):
            engine.backward(squared(engine, dist.get_rank(), step) / 3)
        assert grad.reductions == 0
        with pytest.raises(UsageError, match="Leave the block"):
            engine.step()
    assert grad.reductions == 1
    engine.step(), train_plain(plain, sgd(plain), range(3), accumulation=3)
    same_weights(engine.module, plain)


@pytest.mark.parametrize("stage", [1, 3])
@pooled
def test_without_managed_accumulation_every_step_updates(stage):
    engine, plain = start(seeded(Stack), config(stage, 2) | {"managed_gradient_accumulation": False}), seeded(Stack)
    optimizer = sgd(plain)
    for steps in ([0, 1, 2], [3]):
        for step in steps:
            engine.backward(squared(engine, dist.get_rank(), step))
            assert not engine.is_gradient_accumulation_boundary()
            sum(squared(plain, rank, step) / 4 for rank in range(2)).backward()
        engine.step(), optimizer.step(), optimizer.zero_grad()
    assert (engine.global_steps, engine.global_samples) == (2, 32)
    same_weights(engine.module, plain)
    with pytest.raises(UsageError, match="no boundary to set"):
        engine.set_gradient_accumulation_boundary(True)


@pooled
def test_a_batch_ramp_makes_whole_windows_and_resumes(tmp_path):
    engine, plain = start(seeded(Stack), config(2)), seeded(Stack)
    train(engine, [0]), train_plain(plain, optimizer := sgd(plain), [0])
    engine.set_train_batch_size(24)
    train(engine, [3])
    with pytest.raises(UsageError, match="right after an update"):
        engine.set_train_batch_size(8)
    with pytest.raises(ValueError, match="multiple of the 8 samples"):
        engine.set_train_batch_size(9)
    engine.save_checkpoint(tmp_path)
    (engine := start(seeded(Stack, 1), config(2))).set_train_batch_size(24)
    engine.load_checkpoint(tmp_path)
    train(engine, [4, 5]), train_plain(plain, optimizer, [3, 4, 5], accumulation=3)
    same_weights(engine.module, plain)
    engine.set_train_micro_batch_size(5)
    assert (engine.global_steps, engine.global_samples, engine.get_batch_info()) == (2, 32, (30, 5, 3))


@pooled
def test_the_script_sets_the_rate_the_loss_scale_and_the_clipping():
    engine, plain = start(seeded(Stack), config(2)), seeded(Stack)
    optimizer = engine.optimizer
    optimizer.set_lr(0.02), optimizer.override_loss_scale(64)
    optimizer.clip_grad = 0.1
    assert (optimizer.get_lr(), optimizer.cur_scale, optimizer.dynamic_loss_scale) == (0.02, 64, False)
    engine.backward(squared(engine, dist.get_rank(), 0))
    with pytest.raises(UsageError, match="old loss scale"):
        optimizer.loss_scale = 2
    engine.allreduce_gradients(), engine.step()
    train_plain(plain, torch.optim.SGD(plain.parameters(), 0.02, weight_decay=0.01), [0], clip=0.1)
    same_weights(engine.module, plain)
    with pytest.raises(UsageError, match="different values"):
        optimizer.loss_scale = 2 + dist.get_rank()


@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_a_custom_load_function_chooses_the_weights_and_they_keep_their_fp32_bits(tmp_path, stage):
    def without_the_head(src, dst):
        dst.load_state_dict({name: values for name, values in src.items() if "head" not in name}, strict=False)

    saved = start(seeded(Stack), config(stage, precision="bf16"))
    train(saved, [0]), saved.save_checkpoint(tmp_path, client_state={"epoch": 2})
    model = seeded(Stack, 1)
    model.head = nn.Linear(11, 5)
    engine = start(model, config(stage, precision="bf16"))
    want = masters(saved.module) | {name: values for name, values in masters(model).items() if "head" in name}
    assert engine.load_checkpoint(tmp_path, custom_load_fn=without_the_head)[1]["epoch"] == 2
    close(masters(model), want, 0)
    train(engine, [1])
    assert engine.global_steps == 2


OPTIMIZERS = {"adam": adamw, "lamb": lambda model: Lamb(model.parameters(), 0.01, eps=1e-3)}


def narrow(stage, moments, **zero):
    bf16 = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": moments}
    return config(stage, **zero) | {"bf16": bf16}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(("stage", "moments"), [(1, False), (2, True), (3, True)])
@pooled(ranks=1)
def test_16_bit_masters_and_moments_are_the_rounded_fp32_update(tmp_path, stage, moments, kind):
    optimizer = OPTIMIZERS[kind]
    engine, plain = start(seeded(Stack), narrow(stage, moments), optimizer), seeded(Stack).bfloat16()
    wide = seeded(Stack)
    wide_optimizer = optimizer(wide)
    for step in range(3):
        train(engine, [step]), squared(plain, 0, step).backward()
        for master, param in zip(wide.parameters(), plain.parameters(), strict=True):
            master.data, master.grad, param.grad = param.detach().float(), param.grad.float(), None
        wide_optimizer.step(), plain.load_state_dict(wide.state_dict())
        for state in wide_optimizer.state.values() if moments else ():
            state |= {key: state[key].bfloat16().float() for key in ("exp_avg", "exp_avg_sq")}
        same_weights(engine.module, plain, 0)
        engine.save_checkpoint(tmp_path)
        (engine := start(seeded(Stack, 1), narrow(stage, moments), optimizer)).load_checkpoint(tmp_path)
    info = info_of(engine.module.head.weight)
    assert info.flat.master.dtype == torch.bfloat16
    assert info.state.values["exp_avg"].dtype == (torch.bfloat16 if moments else torch.float32)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pooled(ranks=3)
def test_16_bit_masters_give_the_same_at_every_stage(kind):
    found, optimizer = [], OPTIMIZERS[kind]
    for settings in (narrow(0, True), narrow(3, True, offload_optimizer={"device": "cpu"})):
        train(engine := start(seeded(Stack), settings, optimizer), range(2))
        found.append(masters(engine.module))
    close(*found, 2**-9)
    assert not torch.equal(found[0]["head.bias"], seeded(Stack).head.bias.bfloat16().float())


@pooled
def test_an_hpz_size_above_the_rank_count_is_accepted():
    parity(Stack, config(3, zero_hpz_partition_size=8))


@pooled(ranks=1)
def test_a_parameter_exactly_at_the_threshold_persists():
    start(model := Stack(), config(3, stage3_param_persistence_threshold=33))
    assert (model.head.weight.ds_persist, model.blocks[0][0].weight.ds_persist) == (True, False)


@pytest.mark.parametrize(("enabled", "verdict"), [(True, Verdict.IGNORED), (False, Verdict.NO_EFFECT)])
def test_a_block_that_changes_no_numbers_only_warns(enabled, verdict):
    settings, findings = review({"comet": {"enabled": enabled, "project": "p"}})
    assert settings and [finding.verdict for finding in findings] == [verdict]


@pooled(ranks=1)
def test_leaves_by_name_suffix_and_config():
    model = Stack()
    assert utils.set_z3_leaf_modules_by_name(model, ["blocks.0", "nope"], True, False) == ([model.blocks[0]], ["nope"])
    assert len(utils.set_z3_leaf_modules_by_suffix(model, ["s.1"])[0]) == 1
    with pytest.raises(ValueError, match="nope"):
        utils.set_z3_leaf_modules_by_suffix(model, ["nope"])
    start(model, config(3, leaf_module={"names": ["head"]}))
    assert utils.get_z3_leaf_modules(model) == [model.blocks[0], model.blocks[1], model.head]
    assert utils.z3_leaf_parameter(model.head.bias) and not utils.z3_leaf_parameter(model.blocks[2][0].bias)


@pooled
def test_generation_on_gathered_weights_needs_no_other_rank():
    engine = start(seeded(Stack), config(3))
    with truezero.zero.unwrap_model_for_generation(engine) as whole, torch.no_grad():
        sent = runtime.world.watchdog.sent_bytes
        for step in range(3 * dist.get_rank()):
            close(squared(whole, 0, step), squared(seeded(Stack), 0, step))
        assert runtime.world.watchdog.sent_bytes == sent


@pooled
def test_tiles_compute_the_untiled_layer_and_are_gathered_one_by_one():
    plain = seeded(lambda: nn.Linear(11, 7))
    with truezero.zero.Init():
        tiled = truezero.zero.TiledLinear(11, 7, in_splits=3, out_splits=2, init_linear=plain)
    engine = start(tiled, config(3))
    close(engine(batch(0, 0)), plain(batch(0, 0)))
    assert len({info_of(param).flat for param in tiled.parameters()}) == 6
    assert [tile.weight.shape for tile in tiled.linears[1]] == [(3, 4), (3, 4), (3, 3)]


def test_the_estimators_print_the_planners_figures(capsys):
    from truezero.compat.deepspeed import estimators

    estimators.estimate_zero3_model_states_mem_needs_all_cold(8e9, 2.5e8, 8)
    with torch.device("meta"):
        estimators.estimate_zero2_model_states_mem_needs_all_live(Stack(width=8000, depth=8), 8)
    rows = [list(map(float, row)) for row in re.findall(r"([\d.]+)GB \| +([\d.]+)GB", capsys.readouterr().out)]
    assert len(rows) == 5 and rows[2][0] == 0
    assert rows[0][1] < rows[2][1] and 16e9 / 2**30 < rows[2][1] < 20e9 / 2**30
    assert rows[4][1] > (2 + 16 / 8) * 1.02e9 / 2**30


@pytest.mark.parametrize("kind", ["OneCycle", "WarmupLR", "LRRangeTest"])
@pooled(ranks=1)
def test_schedule_arguments_make_a_block_that_builds(kind):
    schedules = importlib.import_module("truezero.runtime.lr_schedules")
    block, problem = schedules.get_config_from_args(
        schedules.add_tuning_arguments(argparse.ArgumentParser()).parse_args(["--lr_schedule", kind])
    )
    assert problem is None and schedules.get_lr_from_config(block)[0] in (0.1, 0.001)
    assert type(start(Stack(), config(0) | {"scheduler": block}, adamw).lr_scheduler).__name__ == kind


@pooled
def test_without_managed_accumulation_a_resumed_window_goes_on(tmp_path):
    settings = config(2, 2) | {"managed_gradient_accumulation": False}
    engine = start(seeded(Stack), settings)
    for step in range(2):
        engine.backward(squared(engine, dist.get_rank(), step))
    engine.save_checkpoint(tmp_path)
    (again := start(seeded(Stack, 1), settings)).load_checkpoint(tmp_path)
    for each in (engine, again):
        train(each, [2])
    assert (again.global_steps, again.global_samples) == (1, 24)
    close(masters(again.module), masters(engine.module), 0)


@pooled
def test_a_custom_load_function_that_raises_on_one_rank_stops_all_until_a_load(tmp_path):
    def fail_on_rank_1(src, dst):
        src["head.bias" if dist.get_rank() == 0 else "nope"]

    engine = start(seeded(Stack), config(3))
    engine.save_checkpoint(tmp_path)
    with pytest.raises(CheckpointError, match="custom_load_fn raised KeyError"):
        engine.load_checkpoint(tmp_path, custom_load_fn=fail_on_rank_1)
    with pytest.raises(UsageError, match="custom_load_fn"):
        train(engine, [0])
    engine.load_checkpoint(tmp_path), train(engine, [0])


@pooled(ranks=1)
def test_later_loaders_collate_as_initialize_was_told():
    engine = truezero.initialize(model=Stack(), config=config(0), collate_fn=sum)[0]
    assert list(engine.deepspeed_io(range(8), route="eval")) == [6, 22]


@pooled
def test_a_save_inside_a_coalesced_block_resumes_inside_it(tmp_path):
    engine, again = start(seeded(Stack), config(3)), start(seeded(Stack, 1), config(3))
    with engine.coalesce_grad_reduction():
        engine.backward(squared(engine, dist.get_rank(), 0)), engine.save_checkpoint(tmp_path)
    again.load_checkpoint(tmp_path)
    for each in (engine, again):
        train(each, [1])
    close(masters(again.module), masters(engine.module), 0)


@pooled
def test_a_custom_load_function_leaves_other_masters_exactly_as_they_were(tmp_path):
    def only_the_head(src, dst):
        dst.head.weight.data.copy_(src["head.weight"])

    engine = start(seeded(Stack), config(3, precision="bf16"))
    first = masters(engine.module)
    engine.save_checkpoint(tmp_path), train(engine, [0])
    want = masters(engine.module) | {"head.weight": first["head.weight"]}
    engine.load_checkpoint(tmp_path, custom_load_fn=only_the_head)
    close(masters(engine.module), want, 0)


def test_subclasses_of_tiled_layers_choose_how_tiles_are_joined():
    class Apart(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T, self.bias

    plain = nn.Linear(11, 7)
    tiled = truezero.zero.TiledLinearReturnBias(11, 7, in_splits=2, out_splits=3, linear_cls=Apart, init_linear=plain)
    close(tiled(batch(0, 0)), (batch(0, 0) @ plain.weight.T, plain.bias))
