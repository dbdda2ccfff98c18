"""Spread experts are ordinary parameters to a script: it can read, write, hook, save and load them."""

import copy
import io

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import truezero
from support.auditing import audited, failure, flip_bit, passes_unnoticed
from support.expert_lora import with_lora
from support.experts import experts_of, mixture, next_token, reasons_for_gathering, spread
from support.pool import pooled
from support.training import adamw, close, config, parity, same_weights, seeded, sgd, start, train, train_plain
from truezero import utils
from truezero.core.runtime import info_of, runtime
from truezero.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

slow = pytest.mark.slow
QWEN = mixture()
STAGES = pytest.mark.parametrize("stage", [2, pytest.param(3, marks=slow)])


def both(stage=3, size=2, build=QWEN, optimizer=sgd):
    return start(seeded(build), spread(size, stage), optimizer), seeded(build)


def same_loss(engine, plain):
    close(next_token(engine, dist.get_rank(), 0), next_token(plain, dist.get_rank(), 0))


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [((2, 3), (4, 1)), *(pytest.param(*pair, marks=slow) for pair in [((4, 0), (1, 3)), ((1, 2), (2, 0))])],
)
@pooled(ranks=4)
def test_a_checkpoint_loads_with_any_other_layout(tmp_path, saved, loaded):
    engine, plain = start(seeded(QWEN), spread(*saved), adamw), seeded(QWEN)
    other = start(seeded(QWEN, 9), spread(*loaded), adamw)
    train(other, range(1), next_token)  # So that it has gathered its own experts, which the load makes stale.
    train(engine, range(2), next_token)
    engine.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    got = train(other, range(2, 3), next_token)
    close(got, train_plain(plain, adamw(plain), range(3), next_token)[2:], 2e-4)
    same_weights(other.module, plain, 2e-4)
    close(get_fp32_state_dict_from_zero_checkpoint(tmp_path), engine.module.state_dict(), 0)


@STAGES
@pooled(ranks=4)
def test_the_saved_model_has_the_names_and_values_of_one_process(tmp_path, stage):
    settings = spread(2, stage, stage3_gather_16bit_weights_on_model_save=True)
    start(seeded(QWEN), settings).save_16bit_model(tmp_path, "model.safetensors")
    dist.barrier()
    close(safetensors.torch.load_file(tmp_path / "model.safetensors"), dict(seeded(QWEN).state_dict()), 0)


@STAGES
@pooled(ranks=4)
def test_every_kind_of_write_reaches_the_owners_before_the_next_pass(stage):
    engine, plain = both(stage)
    same_loss(engine, plain)
    for model in (engine.module, plain):
        experts_of(model).down_proj.data[5] *= 3
    same_loss(engine, plain)
    experts_of(plain).gate_up_proj.data[2] = 0.5
    with truezero.zero.GatheredParameters(experts_of(engine.module).gate_up_proj, modifier_rank=1):
        if dist.get_rank() == 1:
            experts_of(engine.module).gate_up_proj.data[2] = 0.5
    same_loss(engine, plain)
    utils.safe_set_full_fp32_param(experts_of(engine.module, 1).down_proj, experts_of(plain, 1).down_proj.data.neg_())
    same_loss(engine, plain)
    engine.module.load_state_dict((plain := seeded(QWEN, 5)).state_dict())
    same_loss(engine, plain)


@slow
@pooled(ranks=4)
def test_the_safe_functions_give_whole_gradients_and_moments():
    engine, plain = both(optimizer=adamw)
    train(engine, range(1), next_token)
    train_plain(plain, optimizer := adamw(plain), range(1), next_token)
    param, want = experts_of(engine.module).gate_up_proj, experts_of(plain).gate_up_proj
    close(utils.safe_get_full_optimizer_state(param, "exp_avg"), optimizer.state[want]["exp_avg"])
    engine.backward(next_token(engine, dist.get_rank(), 1))
    utils.safe_set_full_grad(param, torch.arange(param.numel()).view(param.shape) / 100)
    close(utils.safe_get_full_grad(param), torch.arange(param.numel()).view(param.shape) / 100)


@slow
@pooled(ranks=4)
def test_inside_gathered_parameters_a_rank_needs_no_other():
    engine, plain = both()
    with truezero.zero.GatheredParameters(engine.module.parameters()), torch.no_grad():
        rounds = runtime.world.coordinator.rounds
        same_loss(engine, plain)
        assert runtime.world.coordinator.rounds == rounds


@STAGES
@pooled(ranks=4)
def test_a_penalty_on_the_experts_weights_adds_to_the_tokens_gradient(stage):
    def loss_of(model, rank, step):
        return next_token(model, rank, step) + experts_of(model).down_proj[2 * rank].square().sum()

    parity(QWEN, spread(2, stage, 2, clip=0.5), loss_of, steps=2)


def masking_a_gradient(model):
    experts_of(model).down_proj.register_hook(lambda grad: grad * (torch.arange(8) % 3 == 0)[:, None, None])


def scaling_an_activation(model):
    experts_of(model).act_fn.register_forward_hook(lambda module, args, output: output / output.norm())


@slow
@pytest.mark.parametrize(
    ("hook", "reason"), [(masking_a_gradient, "parameter's hook"), (scaling_an_activation, "hook")]
)
@pooled(ranks=4)
def test_hooks_see_what_they_would_in_one_process(hook, reason):
    def build():
        hook(model := QWEN())
        return model

    with reasons_for_gathering() as reasons:
        parity(build, spread(2), next_token, steps=2)
    assert len(reasons) == 2 and reason in reasons[0]


@slow
@pooled(ranks=4)
def test_autograd_grad_gives_this_ranks_gradient_and_leaves_none_behind():
    found = []
    for model in both(2):
        inner = getattr(model, "module", model)
        for target in (inner.model.embed_tokens.weight, experts_of(inner).down_proj):
            found.append(torch.autograd.grad(next_token(model, dist.get_rank(), 0), target))
        assert all(param.grad is None for param in inner.parameters())
    close(found[:2], found[2:])


@slow
@pooled(ranks=4)
def test_frozen_experts_and_one_frozen_weight_of_two():
    def build():
        model = QWEN()
        experts_of(model).requires_grad_(False)
        experts_of(model, 1).down_proj.requires_grad_(False)
        return model

    parity(build, spread(2, clip=0.5), next_token, steps=2)


@slow
@pytest.mark.parametrize("stage", [1, 3])
@pooled(ranks=4)
def test_the_model_stays_usable_after_its_engine_and_under_the_next(stage):
    engine, plain = both(stage)
    engine.destroy()
    same_loss(engine.module, plain)
    same_loss(copy.deepcopy(engine.module), plain)
    for settings in (spread(4, 2), config(stage), spread(2, 3)):
        engine = start(engine.module, settings)
        close(train(engine, range(1), next_token), train_plain(plain, sgd(plain), range(1), next_token))
    same_weights(engine.module, plain)


@slow
@pytest.mark.parametrize("size", [1, 2])
@pooled(ranks=4)
def test_a_pickled_model_is_an_ordinary_one(size):
    engine, plain = both(size=size)
    torch.save(engine.module, file := io.BytesIO())
    same_loss(loaded := torch.load(io.BytesIO(file.getvalue()), weights_only=False), plain)
    assert loaded.generate.__self__ is loaded and not any(map(info_of, loaded.parameters()))


@slow
@pytest.mark.parametrize("stage", [2, 3])
@pooled(ranks=4)
def test_a_merged_adapter_counts_once(stage):
    engine, plain = both(stage, build=with_lora(QWEN))
    engine.module.merge_adapter()
    same_loss(engine, plain)
    with engine.module.disable_adapter(), plain.disable_adapter():
        same_loss(engine, plain)
    same_loss(engine.module.merge_and_unload(), plain)


@slow
@pooled(ranks=4)
def test_a_model_that_was_built_under_zero_init():
    with truezero.zero.Init(config_dict_or_path=spread(2)):
        model = seeded(QWEN)
    engine, plain = start(model, spread(2)), seeded(QWEN)
    close(train(engine, range(2), next_token), train_plain(plain, sgd(plain), range(2), next_token))


AUDITED = {
    "checkpoints": (mixture(reentrant=False), spread(2, 3, 2, clip=0.5), None),
    "stage 0": (QWEN, spread(2, 0, 2), None),
    "reentrant lora": (with_lora(mixture(reentrant=True)), spread(4, 2), None),
    "bf16 with zero++": (QWEN, spread(2, precision="bf16", zero_quantized_gradients=True), None),
    "compiled": (mixture(reentrant=False), spread(2), lambda engine: engine.compile("aot_eager")),
}


@pytest.mark.parametrize(
    "name", [name if name == "checkpoints" else pytest.param(name, marks=slow) for name in AUDITED]
)
@pooled(ranks=4)
def test_the_audit_passes_and_changes_nothing(tmp_path, name):
    build, settings, prepare = AUDITED[name]
    counts = passes_unnoticed(build, settings, tmp_path, next_token, steps=2, prepare=prepare)
    assert counts["gradients"]["pieces arrived as autograd made them"]


@slow
@pytest.mark.parametrize("check", ["weights", "gradients"])
@pooled(ranks=4)
def test_the_audit_finds_damage_in_an_owners_experts(tmp_path, check):
    engine = start(seeded(QWEN), audited(spread(2, 2), tmp_path))
    flat = info_of(experts_of(engine.module).gate_up_proj).flat

    def loss_of(model, rank, step):
        loss = next_token(model, rank, step)
        if rank == 1 and check == "weights":
            (cache,) = (each._caches[flat] for each in runtime.executor.services.values() if flat in each._caches)
            flip_bit(cache.values(flat.infos[0]), 3)
        if rank == 1 and check == "gradients":
            reduce = flat.grad.start_reduce_expert_shards
            flat.grad.start_reduce_expert_shards = lambda grads, factor: reduce(
                {i: 2 * grads[i] for i in grads}, factor
            )
        return loss

    found = failure(engine, tmp_path, loss_of)
    assert found["check"] == check and "layers.0.mlp.experts" in found["parameter"]
