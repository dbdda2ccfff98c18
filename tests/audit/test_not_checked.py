"""The audit reaches compiled code below the engine's own wrappers, and names whatever it could not check."""

import pytest
import torch

from support import language
from support.auditing import Block, Net, audited, engine_for, failure, report, second_is
from support.pool import pooled
from support.training import config, on_ranks, seeded, squared, start, train


def checks(folder):
    return report(folder)["steps"][0]["checks"]


def loss_of_text(engine, rank, step):
    return engine(**language.text(rank, step)).loss


def spoiling(graph, inputs):
    """A faulty back end: it scales each floating-point result of a graph that computes a cross entropy."""
    factor = 1.5 if "cross_entropy" in graph.code else 1.0
    return lambda *args: [each * factor if each.is_floating_point() else each for each in graph(*args)]


def test_a_wrongly_compiled_loss_is_found_below_the_chunked_loss(tmp_path, warm_compiler):
    build = language.language_model(num_hidden_layers=1)

    def run():
        engine = start(seeded(build), audited(language.settings(chunked_loss=8), tmp_path))
        engine.compile(backend=spoiling)
        found = failure(engine, tmp_path, loss_of_text)
        assert (found["check"], found["module"]) == ("compilation", "the loss")

    on_ranks(run, 1)


@pytest.mark.slow
def test_a_soundly_compiled_loss_passes_below_the_chunked_loss(tmp_path, warm_compiler):
    build = language.language_model(num_hidden_layers=1)

    def run():
        engine = start(seeded(build), audited(language.settings(chunked_loss=8), tmp_path))
        engine.compile(backend="aot_eager")
        train(engine, [0], loss_of_text)
        assert checks(tmp_path)["compilation"]["result"] == "ok"

    on_ranks(run, 1)


@pytest.mark.slow
def test_compiled_blocks_that_communicate_are_named(tmp_path, warm_compiler):
    build = language.language_model(num_hidden_layers=1)

    def run():
        engine = start(seeded(build), audited(language.settings(sequence_parallel=2), tmp_path))
        engine.compile(backend="aot_eager")
        train(engine, [0], lambda engine, rank, step: loss_of_text(engine, 0, step))
        assert checks(tmp_path)["compilation"]["not_checked"] == {"it communicates": ["model.layers.0"]}

    on_ranks(run)


def test_a_compiled_function_that_turned_up_during_the_only_call_is_named(tmp_path, warm_compiler):
    def run():
        compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")
        train(engine_for(tmp_path, config(3), second_is(lambda: Block(noise=compiled), depth=2)), [0])
        assert list(checks(tmp_path)["compilation"]["not_checked"].values()) == [["blocks.1"]]

    on_ranks(run, 1)


@pooled
def test_a_step_that_overflows_does_not_count_as_checked(tmp_path):
    train(engine_for(tmp_path, config(3), Net), [0], lambda *given: squared(*given) * torch.inf)
    found = checks(tmp_path)
    assert [found[check]["result"] for check in ("gradients", "learning")] == ["-", "-"]
    assert "head.weight" in found["gradients"]["not_checked"]["not finite"]
    assert list(found["update"]["counts"]) == ["sampled pieces are unchanged after an overflow"]


@pytest.mark.slow
def test_compiled_blocks_on_compact_tokens_are_checked(tmp_path, warm_compiler):
    build = language.language_model(num_hidden_layers=1)

    def run():
        engine = start(seeded(build), audited(language.settings(remove_padding=True), tmp_path))
        engine.compile(backend="aot_eager")
        train(engine, [0], lambda engine, rank, step: engine(**language.text(rank, step, "right padded")).loss)
        assert checks(tmp_path)["compilation"]["result"] == "ok"

    on_ranks(run, 1)
