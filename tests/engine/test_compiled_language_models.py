"""Every block trains compiled, and a budget skips the recomputation of compiled and reentrant blocks."""

import peft
import pytest
import torch
from torch._dynamo.utils import counters

from support.language import language_model, settings, text
from support.pool import pooled
from support.training import close, forget_earlier_graphs, on_ranks, seeded, start, train
from truezero.features.memory.kept_activations import KeptActivations
from truezero.transforms.compile import Region


def loss_of(model, rank, step):
    return model(**text(rank, step)).loss


def counting(calls):
    def backend(graph, inputs):
        is_block = len(graph.graph.nodes) > 30 or "checkpoint" in graph.code
        return lambda *args: (calls.append(is_block), graph(*args))[1]

    return backend


@pytest.mark.parametrize("habit", ["generates", "leaves the cache on"])
@pooled(ranks=1)
def test_every_block_trains_compiled(habit):
    forget_earlier_graphs()
    Region._with_graphs.clear()
    build = language_model(num_hidden_layers=4, use_cache=True, reentrant=False if habit == "generates" else None)
    engine, calls = start(seeded(build), settings()), []
    engine.compile(counting(calls))
    with torch._dynamo.config.patch(recompile_limit=2):
        if habit == "generates":
            engine.eval().generate(text(0, 0)["input_ids"], max_new_tokens=2, min_new_tokens=2)
            assert not calls
        loss_of(engine.train(), 0, 0)
    assert sum(calls) == 4


def test_a_block_that_reaches_the_limit_is_named(capfd):
    def run():
        engine = start(seeded(language_model(num_hidden_layers=1)), settings())
        engine.compile("eager", {"dynamic": False})
        with torch._dynamo.config.patch(recompile_limit=1), torch.no_grad():
            for length in (4, 5, 6):
                engine(text(0, 0, length=length)["input_ids"])

    on_ranks(run, 1)
    assert capfd.readouterr().err.count("model.layers.0 has reached Dynamo's recompile_limit") == 1


def with_dropout(reentrant):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.3, init_lora_weights=False)
    return peft.get_peft_model(language_model(reentrant=reentrant)(), lora).train()


def products_in_a_step(engine, step):
    with torch.profiler.profile() as profile:
        train(engine, [step], loss_of)
    return sum(event.name == "aten::mm" for event in profile.events())


@pytest.mark.parametrize(("reentrant", "backend"), [(True, None), (False, "aot_eager"), (True, "aot_eager")])
@pooled
def test_a_budget_skips_recomputation_with_the_same_masks_and_graphs(reentrant, backend):
    forget_earlier_graphs()
    plain = start(seeded(lambda: with_dropout(reentrant)), settings())
    expected, recomputing = train(plain, range(7), loss_of), products_in_a_step(plain, 7)
    engine = start(seeded(lambda: with_dropout(reentrant)), settings(memory_budget="90%"))
    if backend:
        engine.compile(backend)
    losses, graphs = train(engine, range(1), loss_of), counters["stats"]["unique_graphs"]
    losses += train(engine, range(1, 5), loss_of)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KeptActivations, "allow", lambda self, nbytes: self.drop())
        losses += train(engine, range(5, 7), loss_of)
    close(losses, expected)
    assert products_in_a_step(engine, 7) < 0.8 * recomputing
    assert counters["stats"]["unique_graphs"] == graphs
    engine.destroy()


@pooled
def test_a_reentrant_checkpoint_still_gives_no_gradient_through_a_hook():
    def losses(**ours):
        model, seen = seeded(language_model(reentrant=True)), []
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: seen.append(output))

        def with_penalty(model, rank, step):
            seen.clear()
            return loss_of(model, rank, step) + seen[0].square().mean()

        found = train(engine := start(model, settings(**ours)), range(4), with_penalty)
        engine.destroy()
        return found

    close(losses(memory_budget="90%"), losses())
