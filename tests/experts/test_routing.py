"""Uneven routing, uneven batches and ranks on different paths."""

import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from support.expert_lora import with_lora
from support.experts import (
    choosing,
    experts_of,
    mixture,
    next_token,
    reasons_for_gathering,
    spread,
    tokens_travelling,
)
from support.language import text
from support.pool import pooled
from support.training import adamw, close, parity, same_weights, seeded, sgd, start, train, train_plain
from truezero.core.flat_param import FlatParam
from truezero.core.runtime import info_of, runtime
from truezero.transforms.experts.local_experts import LocalExperts
from truezero.transforms.experts.routes import wave_bounds

slow = pytest.mark.slow
QWEN, EAGER = mixture(), mixture(experts_implementation="eager")
STAGES = pytest.mark.parametrize("stage", [3, pytest.param(1, marks=slow)])


@pooled(ranks=4)
def test_idle_experts_decay_and_ranks_without_tokens_join_backward():
    with tokens_travelling():
        engine = parity(lambda: choosing(QWEN(), 0, 1), spread(4), next_token, adamw, steps=2)
    assert not torch.equal(experts_of(engine.module).down_proj[7], experts_of(seeded(QWEN)).down_proj[7])


@pooled(ranks=4)
def test_an_owner_that_all_tokens_choose_works_through_them_in_bounded_pieces():
    engine, sizes, compute = start(choosing(seeded(QWEN), 0, 1), spread(4)), [], LocalExperts.compute

    def counting(experts, hidden, *rest):
        sizes.append(len(hidden))
        return compute(experts, hidden, *rest)

    engine(**text(0, 0))  # The proof has passes of its own.
    with mock.patch.object(LocalExperts, "compute", counting):
        engine.backward(engine(**text(dist.get_rank(), 0, length=64)).loss)
    own = 3 * 64 * 2
    assert max(sizes, default=0) <= 1.5 * own and sum(sizes) == (dist.get_rank() == 0) * 4 * own * 2 * 2


@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 2**32))
def test_waves_cover_every_chunk_and_stay_within_the_bound(owners, tiles, seed):
    random = np.random.default_rng(seed)
    slots = random.multinomial(200, random.dirichlet([0.3] * owners), (owners, owners * tiles))
    bounds = wave_bounds(slots)
    assert bounds[0] == 0 and bounds[-1] == owners * tiles and bounds == sorted(set(bounds))
    assert np.add.reduceat(slots.sum(0), bounds[:-1]).max() <= 1.5 * 200 * owners


@slow
@pooled(ranks=4)
def test_a_slot_that_is_switched_off_adds_nothing_and_leaks_no_gradient():
    def build(kernels):
        return choosing(mixture(experts_implementation=kernels)(), 3, 8)

    engine, plain = start(seeded(lambda: build("grouped_mm")), spread(2)), seeded(lambda: build("eager"))
    close(train(engine, range(2), next_token), train_plain(plain, sgd(plain), range(2), next_token))
    same_weights(engine.module, plain)


@slow
@pooled(ranks=4)
def test_a_rank_with_no_token_at_all():
    def loss_of(model, rank, step):
        hidden = torch.randn(1, 5 * rank, 32, generator=torch.Generator().manual_seed(rank))
        block = model.get_decoder().layers[0].mlp
        _, routing, chosen = block.gate(hidden)
        return block.experts(hidden[0], top_k_weights=routing, top_k_index=chosen).square().sum() + 0 * routing.sum()

    with tokens_travelling():
        parity(EAGER, spread(2, 2), loss_of, steps=2)


def skipping(layers_of):
    def loss_of(model, rank, step):
        decoder = model.get_decoder()
        layers, decoder.layers = decoder.layers, torch.nn.ModuleList(decoder.layers[at] for at in layers_of(rank, step))
        try:
            return next_token(model, rank, step)
        finally:
            decoder.layers = layers

    return loss_of


@STAGES
@pooled(ranks=4)
def test_ranks_that_skip_or_swap_layers_fall_into_step_again(stage):
    build = mixture(num_hidden_layers=3, reentrant=False)
    with reasons_for_gathering() as reasons:
        parity(build, spread(2, stage), skipping(lambda rank, step: [0, 2] if rank == 1 else [0, 1, 2]), steps=1)
    assert len(reasons) == (dist.get_rank() != 1)  # Only for the backward pass of layer 1.
    paths = [[2, 1, 0], [0], [1, 1, 2], []]
    parity(build, spread(4, stage, 2), skipping(lambda rank, step: paths[(rank + step) % 4]), steps=2)


@slow
@pytest.mark.parametrize("stage", [1, 2, 3])
@pooled(ranks=4)
def test_ranks_with_more_passes_than_others(stage):
    def run(model, backward, rank):
        for number in range(rank):
            backward(next_token(model, rank, number))

    engine, plain = start(seeded(QWEN), spread(2, stage)), seeded(QWEN)
    run(engine, engine.backward, dist.get_rank())
    engine.step()
    for rank in range(4):
        run(plain, lambda loss: (loss / 4).backward(), rank)
    sgd(plain).step()
    same_weights(engine.module, plain)


@STAGES
@pytest.mark.parametrize("adapted", [False, pytest.param(True, marks=slow)])
@pooled(ranks=4)
def test_generation_of_different_lengths_gathers_no_expert(stage, adapted):
    build, rank = with_lora(QWEN) if adapted else QWEN, dist.get_rank()
    engine, plain = start(seeded(build), spread(2, stage)).eval(), seeded(build).eval()
    options = {"min_new_tokens": 1 + 2 * rank, "max_new_tokens": 1 + 2 * rank, "use_cache": True, "synced_gpus": False}
    flats = {info_of(param).flat for name, param in engine.named_parameters() if name.endswith("down_proj")}
    with torch.no_grad():
        engine(**text(0, 0))  # The proof gathers them once.
    with mock.patch.object(
        FlatParam, "start_all_gather", autospec=True, side_effect=FlatParam.start_all_gather
    ) as gather:
        got = engine.generate(text(rank, 0, length=4)["input_ids"], **options)
    assert torch.equal(got, plain.generate(text(rank, 0, length=4)["input_ids"], **options))
    assert flats.isdisjoint(each.args[0] for each in gather.call_args_list)


@slow
@STAGES
@pooled(ranks=4)
def test_one_rank_evaluates_alone_in_another_mode_while_the_others_wait(stage):
    build = with_lora(QWEN)
    engine, plain = start(seeded(build), spread(2, stage)), seeded(build)
    if dist.get_rank() == 1:
        with torch.inference_mode():
            close(next_token(engine.eval(), 0, 0), next_token(plain.eval(), 0, 0))
            with engine.module.disable_adapter(), plain.disable_adapter():
                close(next_token(engine, 0, 0), next_token(plain, 0, 0))
    dist.barrier()
    assert engine.training == (dist.get_rank() != 1) and experts_of(engine.module).get_base_layer().num_experts == 8


@slow
@pooled(ranks=4)
def test_ranks_in_different_modes_at_the_same_layer():
    def loss_of(model, rank, step):
        adapted = getattr(model, "module", model)
        adapted.base_model.set_adapter("other" if rank % 2 else "default")
        for name, param in adapted.named_parameters():
            param.requires_grad_("lora_" in name)
        return next_token(model, rank, step)

    def build():
        model = with_lora(QWEN)()
        model.add_adapter("other", model.peft_config["default"])
        for name, param in model.named_parameters():
            param.requires_grad_("lora_" in name)
        return model

    parity(build, spread(2, 2), loss_of, steps=2)


@slow
@pooled(ranks=4)
def test_ranks_in_the_same_layer_of_different_models():
    engines = [start(seeded(QWEN, seed), spread(2, 2), None) for seed in range(2)]
    with torch.no_grad():
        for seed in [0, 0, 1] if dist.get_rank() % 2 else [0, 1]:
            close(next_token(engines[seed], 0, 0), next_token(seeded(QWEN, seed), 0, 0))
    dist.barrier()


@slow
@pooled(ranks=4)
def test_owners_compute_with_the_attributes_that_the_caller_had_in_forward():
    def loss_of(model, rank, step):
        experts_of(model).limit = 0.1 + rank % 2 * step
        loss = next_token(model, rank, step)
        experts_of(model).limit = 7.0
        return loss

    parity(mixture("gpt_oss", num_local_experts=4, sliding_window=5), spread(2, 2), loss_of, steps=2)


@slow
@pooled(ranks=4)
def test_a_layer_waits_for_ranks_that_are_busy_in_their_subgroup_but_not_for_one_that_waits_for_it():
    engine, pairs = start(seeded(QWEN), spread(2, 1)), dist.new_subgroups(2)[0]
    loss = next_token(engine, dist.get_rank(), 0)
    for number in range(12 if dist.get_rank() >= 2 else 0):
        time.sleep(0.04 * (number % 2 == dist.get_rank() % 2))  # Long enough for the other to join a round.
        dist.barrier(pairs)
    with tokens_travelling():
        engine.backward(loss)
    if dist.get_rank() == 0:
        assert next_token(engine, 0, 0).isfinite()
    dist.barrier(pairs)
    dist.barrier()


def doubling_the_adapters(model):
    for name, param in model.named_parameters():
        if "experts.lora_B" in name:
            param.data.mul_(2)
    return lambda: [param.data.div_(2) for name, param in model.named_parameters() if "experts.lora_B" in name]


def hooking_the_activation(model):
    return experts_of(model).get_base_layer().act_fn.register_forward_hook(lambda module, args, out: 0 * out).remove


@slow
@pytest.mark.parametrize("change", [doubling_the_adapters, hooking_the_activation])
@pytest.mark.parametrize("running", [[0], [1], [0, 1, 2, 3]], ids=str)
@pooled(ranks=4)
def test_what_one_rank_changes_for_a_while_applies_to_its_own_tokens_only(change, running):
    engine, plain = start(seeded(with_lora(QWEN)), spread(2, 2)), seeded(with_lora(QWEN))
    undo = [change(model) for model in (engine.module, plain) if dist.get_rank() == 0]
    if dist.get_rank() in running:
        with torch.no_grad():
            close(next_token(engine, 0, 0), next_token(plain, 0, 0))
    dist.barrier()
    for each in undo:
        each()


@slow
@pooled(ranks=4)
def test_a_rank_serves_while_stand_ins_replace_its_experts():
    engine, plain = start(seeded(QWEN), spread(2)), seeded(QWEN)
    stand_ins = {"model.layers.1.mlp.experts.down_proj": torch.ones(8, 32, 16)} if dist.get_rank() == 0 else {}
    got, want = (torch.func.functional_call(each, stand_ins, (), text(0, 0)).loss for each in (engine.module, plain))
    close(got, want)


@pooled(ranks=4)
def test_the_monitor_reports_the_load_on_the_experts():
    engine = start(choosing(seeded(QWEN), 0, 1), spread(2) | {"steps_per_print": 1})
    with mock.patch.object(engine.monitor, "report") as report:
        train(engine, range(1), next_token)
    record = report.call_args.args[0]
    assert record.extra_metrics == {"busiest_expert_load": 4, "busiest_rank_load": 2, "idle_expert_share": 0.75}
    assert "busiest expert load 4" in record.line(with_calls=False)
    assert ("Train/Samples/busiest_rank_load", 2, 16) in record.events(with_calls=False)


@slow
@pooled(ranks=4)
def test_an_even_routing_sends_each_token_once_to_an_owner():
    engine = start(seeded(mixture(num_experts_per_tok=8)), spread(4, 2))
    with torch.no_grad():
        engine(**text(0, 0, length=64))  # The proof has passes of its own.
        before = runtime.world.watchdog.sent_bytes
        engine(**text(0, 0, length=64))
    rows = 2 * 2 * 3 * 3 * 64  # Layers, out and back, other owners, and tokens.
    assert rows * 32 * 4 < runtime.world.watchdog.sent_bytes - before < 1.5 * rows * 32 * 4
