"""`generate` at stage 3 under a memory budget: the same tokens, few all-gathers, and no more memory than there is."""

import contextlib
import gc
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist

from device import internals
from device.cases import case, device, variants
from device.test_budget import capped
from support.language import language_model, settings, text
from support.training import close, masters, seeded, start, train
from truezero.core.flat_param import FlatParam
from truezero.zero import GatheredParameters


def loss_of(model, rank, step):
    return model(**text(rank, step, device=device())).loss


def generate(model, tokens=6, rows=3, length=8):
    prompts = torch.randint(3, 61, (rows, length), generator=torch.manual_seed(dist.get_rank())).to(device())
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False, "use_cache": True}
    generated = model.eval().generate(input_ids=prompts, **options)
    model.train()
    return generated.tolist()


@contextlib.contextmanager
def counting(method):
    calls, plain = [], getattr(FlatParam, method)
    with mock.patch.object(FlatParam, method, lambda *args: (calls.append(1), plain(*args))[1]):
        yield calls


def with_lora():
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(language_model(reentrant=False)(), lora).train()


@variants("lora", {"full": False}, {"lora": True})
@case(ranks=3)
def test_training_and_generating_in_turn_gives_the_numbers_of_no_budget(lora):
    build = with_lora if lora else language_model(reentrant=False)

    def run(**ours):
        engine, generated = start(seeded(build), settings(**ours)), []
        for step in range(5):
            generated.append(generate(engine, tokens=2 + (dist.get_rank() + step) % 3, length=4 + 4 * (step % 2)))
            train(engine, [step], loss_of)
        weights = masters(engine.module)
        engine.destroy()
        return generated, weights

    with internals.spending(weights=1, activations=1):
        (tokens, weights), (expected_tokens, expected_weights) = run(memory_budget="90%"), run()
    assert tokens == expected_tokens
    close(weights, expected_weights)


@case
def test_each_weight_is_gathered_and_bound_once_however_many_tokens_follow():
    engine = start(seeded(language_model()), settings(memory_budget="90%"))
    flats = engine._sharded.flats
    with counting("start_all_gather") as gathers:
        generate(engine)
    assert len(gathers) <= 2 * len(flats)  # The prompt is measured first.
    with counting("start_all_gather") as gathers, counting("_bind") as bindings:
        generate(engine)
    assert len(gathers) == len(bindings) == len(flats) and not any(flat.buffer for flat in flats)


@case
def test_weights_that_training_keeps_are_not_gathered_again():
    with internals.spending(weights=1, activations=1):
        engine = start(seeded(with_lora), settings(memory_budget="90%"))
        for step in range(4):
            generate(engine), train(engine, [step], loss_of)
        frozen = [flat for flat in engine._sharded.flats if not flat.placement.trainable]
        buffers = [flat.buffer for flat in frozen]
        generate(engine)
    assert all(buffers) and buffers == [flat.buffer for flat in frozen]


@case
def test_a_scripts_hooks_run_for_each_token_and_keep_their_places():
    engine, calls = start(seeded(language_model()), settings(memory_budget="90%")), []
    block = engine.module.model.layers[1]
    block.register_forward_pre_hook(lambda *_: calls.append(1))
    before = [*block._forward_pre_hooks], [*block._forward_hooks]
    generate(engine)
    assert len(calls) == 6 and ([*block._forward_pre_hooks], [*block._forward_hooks]) == before


@case
def test_an_error_leaves_the_weights_sharded_and_a_write_is_kept():
    def edit_and_stop(ids, scores):
        if ids.shape[1] == 11:
            engine.module.model.layers[0].mlp.up_proj.weight.fill_(0.5)
            raise KeyError
        return scores

    engine = start(seeded(language_model()), settings(memory_budget="90%"))
    prompts = text(0, 0, length=8, device=device())["input_ids"]
    with pytest.raises(KeyError):
        engine.eval().generate(prompts, min_new_tokens=6, max_new_tokens=6, logits_processor=[edit_and_stop])
    assert not any(flat.is_unsharded for flat in engine._sharded.flats)
    assert masters(engine.module)["model.layers.0.mlp.up_proj.weight"].eq(0.5).all()


@case
def test_inside_gathered_parameters_the_blocks_have_nothing_to_do():
    engine = start(seeded(language_model()), settings())
    expected = generate(engine)
    with GatheredParameters(engine.parameters()), counting("unshard") as calls:
        assert generate(engine) == expected
    assert len(calls) == 6  # The root's, for each token.


@pytest.mark.usefixtures("only_simulated")
@case(delayed=False)
def test_weights_make_way_for_a_growing_cache_and_for_a_longer_prompt():
    """The device has room for what the plain config needs at its peak, and only the last rank's rows grow long."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    calls = [{"tokens": 2}, {"tokens": 40 if is_last else 3}, {"tokens": 2, "length": 16 if is_last else 8}]

    def run(room, **ours):
        config = settings(**ours)
        config["zero_optimization"]["stage3_prefetch_bucket_size"] = 0
        engine = start(seeded(language_model(num_hidden_layers=6, intermediate_size=128)), config)
        train(engine, range(1), loss_of)
        while gc.collect():  # Earlier engines.
            pass
        floor = torch.accelerator.memory_allocated()
        with capped(floor + room), counting("_bind") as bindings:
            torch.accelerator.reset_peak_memory_stats()
            generated = [generate(engine, rows=12, **call) for call in calls]
            rise = torch.accelerator.max_memory_allocated() - floor
        engine.destroy()
        return generated, len(bindings), rise, floor

    expected, plain_bindings, rise, floor = run(10**9)
    dist.all_reduce(largest := torch.tensor([rise, floor], device=device()), dist.ReduceOp.MAX)
    room, floor = int(largest[0]) + 4096, int(largest[1])  # The budget has fingerprints of the buffers.
    generated, bindings, *_ = run(room, memory_budget=f"{int(0.9 * (floor + room))}B")
    assert generated == expected and bindings < plain_bindings, (bindings, plain_bindings)
