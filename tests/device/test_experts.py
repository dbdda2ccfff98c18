"""Spread experts keep the device's rules, wait for it once in a layer, and hold a bounded amount of memory."""

import gc
import importlib.util

import pytest
import torch
import torch.distributed as dist

import simulator
import truezero
from device import internals
from device.cases import HOST, case, device, variants
from support.experts import choosing, mixture, next_token, spread, tokens_travelling
from support.language import equals_one_process, text
from support.training import close, seeded, sgd, start, train, train_plain
from truezero.config import load_settings
from truezero.core.runtime import runtime
from truezero.features.memory.estimate import estimate

QWEN = mixture(reentrant=False)


@pytest.mark.slow
@variants(
    "layout",
    {"3": {}},
    {"0": {"stage": 0}, "2": {"stage": 2}, "offloaded": {"offload_optimizer": HOST, "offload_param": HOST}},
)
@case(ranks=4)
def test_equals_one_process(layout):
    with tokens_travelling():
        equals_one_process(
            QWEN, spread(min(2, dist.get_world_size()), accumulation=2, clip=0.5, **layout), tolerance=1e-4
        )


@variants("stage", {"3": 3}, {"2": 2})
@case
def test_one_loss_over_two_forward_passes(stage):
    def preference(model, rank, step):
        return next_token(model, rank, step) - 0.3 * next_token(model, rank, step + 9)

    engine, plain = start(seeded(mixture()), spread(dist.get_world_size(), stage)), seeded(mixture()).to(device())
    with tokens_travelling():
        losses = train(engine, range(2), preference)
    close(losses, train_plain(plain, sgd(plain), range(2), preference))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="It needs peft.")
@case
def test_lora_and_a_rank_that_generates_alone():
    from support.expert_lora import with_lora

    engine = equals_one_process(with_lora(QWEN), spread(dist.get_world_size()), tolerance=1e-4)
    if dist.get_rank() == 0:
        prompt = text(0, 0, length=4, device=device())["input_ids"]
        assert engine.eval().generate(prompt, min_new_tokens=3, max_new_tokens=3, synced_gpus=False).shape == (3, 7)
    dist.barrier()


@pytest.mark.usefixtures("only_simulated")
@case
def test_one_host_wait_for_each_layer_and_none_in_backward():
    waits, inputs = [], text(dist.get_rank(), 0, device=device())
    for size in (1, 2):
        engine = start(seeded(mixture(reentrant=False, experts_implementation="batched_mm")), spread(size))
        for _ in range(2):
            engine.step()
            before = simulator.counts()["host waits"]
            engine.backward(engine(**inputs).loss)
        waits.append(simulator.counts()["host waits"] - before)
    assert waits[1] == waits[0] + 2


@pytest.mark.usefixtures("only_simulated")
@case(delayed=False)
def test_an_owner_gives_its_spare_memory_back_when_another_ranks_batch_grows():
    def held_after_forward(length):
        before = torch.accelerator.memory_allocated()
        loss = engine(**text(dist.get_rank(), 0, length=length if dist.get_rank() else 16, device=device())).loss
        held = torch.accelerator.memory_allocated() - before
        engine.backward(loss), engine.step()
        return held

    gc.collect()
    in_use = max(runtime.all_gather_object("comparing memory", torch.accelerator.memory_allocated()))
    with internals.spending(activations=1):
        engine = start(choosing(seeded(QWEN), 0, 7), spread(2, ours={"memory_budget": f"{in_use + 10**6}B"}))
        _, plain, spending, yielding = map(held_after_forward, (16, 16, 16, 80))
    assert dist.get_rank() or spending > plain + 50_000 > yielding, (plain, spending, yielding)


def peak_of(work):
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    work()
    return torch.accelerator.max_memory_allocated() - before


@pytest.mark.slow
@pytest.mark.usefixtures("only_simulated")
@case(ranks=4, delayed=False)
def test_all_tokens_choosing_one_rank_take_little_more_memory_than_an_even_routing():
    build, inputs = mixture(moe_intermediate_size=256), text(dist.get_rank(), 0, length=128, device=device())
    engines = [start(model, spread(4)) for model in (seeded(build), choosing(seeded(build), 0, 1))]
    for engine in engines:
        engine(**inputs)  # The proof gathers whole layers.
    even, skewed = (peak_of(lambda engine=engine: engine.backward(engine(**inputs).loss)) for engine in engines)
    assert skewed < 1.5 * max(runtime.all_gather_object("comparing peaks", even))


@pytest.mark.slow
@pytest.mark.usefixtures("only_simulated")
@variants("stage", {"2": 2, "3": 3})
@case(ranks=4, delayed=False)
def test_no_rank_holds_all_experts_from_building_to_saving(stage):
    build, layers = mixture(num_hidden_layers=12, moe_intermediate_size=256), 12
    settings = spread(4, stage, stage3_gather_16bit_weights_on_model_save=True)

    def run():
        with truezero.zero.Init(config_dict_or_path=settings, enabled=stage == 3):
            model = build()
        start(model, settings, None).save_16bit_model(".")
        dist.barrier()

    assert peak_of(run) < 0.75 * layers * 8 * 3 * 256 * 32 * 4


@pytest.mark.slow
@pytest.mark.usefixtures("only_simulated")
@variants("layout", {"3 over 4": (4, 3), "3 over 2": (2, 3), "2 over 2": (2, 2), "0 over 2": (2, 0)})
@case(ranks=4, delayed=False)
def test_the_plan_tells_the_traffic_and_the_peak(layout):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 16, "num_hidden_layers": 4}
    build, settings = mixture(initializer_range=0.02, **sizes), spread(*layout, accumulation=2)
    while gc.collect():  # Earlier tests' models.
        pass
    before, inputs = torch.accelerator.memory_allocated(), text(dist.get_rank(), 0, length=32, device=device())
    engine = start(seeded(build), settings, lambda model: torch.optim.AdamW(model.parameters(), 1e-6, fused=True))
    for _ in range(2):
        sent = runtime.world.watchdog.sent_bytes
        torch.accelerator.reset_peak_memory_stats()
        train(engine, range(2), lambda model, rank, step: model(**inputs).loss)
    planned = estimate(build(), load_settings(settings), 4, {}, tokens=3 * 32)
    assert planned.sent == pytest.approx(runtime.world.watchdog.sent_bytes - sent, rel=0.1)
    peak = torch.accelerator.max_memory_allocated() - before
    assert planned.peak == pytest.approx(peak, rel=0.15), (planned, peak)
