"""Compilation and recomputation."""

import copy

import torch
from torch import nn
from torch._dynamo.utils import counters

import truezero
from support.pool import pooled
from support.training import (
    Stack,
    batch,
    close,
    config,
    forget_earlier_graphs,
    on_ranks,
    parity,
    seeded,
    start,
    train,
)


@pooled(ranks=1)
def test_graphs_grow_with_neither_depth_nor_learning_rates():
    forget_earlier_graphs()
    engine = start(Stack(depth=12), config(3))
    engine.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(engine.optimizer, 0.9)
    engine.compile("aot_eager")
    train(engine, range(4))
    assert engine.is_compiled
    assert counters["stats"]["unique_graphs"] == 2  # The first block's input needs no gradient.


@pooled(ranks=1)
def test_blocks_compile_while_their_parameters_have_gradients():
    """As for a new shape in the middle of an accumulation window."""
    forget_earlier_graphs()
    engine = start(Stack(), config(3))
    engine.backward(engine(batch(0, 0)).sum())
    engine.compile("eager")
    engine(batch(0, 1))
    assert counters["stats"]["unique_graphs"] == 2


@pooled(ranks=1)
def test_a_script_compiles_a_model_that_has_gradients():
    forget_earlier_graphs()
    engine, inputs = start(Stack(), config(2)), batch(0, 0)
    engine.backward(engine(inputs).sum())
    close(torch.compile(engine.module, backend="eager")(inputs), engine(inputs))
    assert counters["stats"]["unique_graphs"] > 0
    assert not engine.module.head.weight.grad.is_shared()


def test_a_block_that_cannot_be_compiled_runs_eagerly_with_one_warning(capfd):
    def refusing_relu(graph, inputs):
        if "relu" in graph.code:
            raise NotImplementedError("no relu here")
        return graph

    def build():
        model = Stack()
        model.blocks[1][1] = nn.ReLU()
        return model

    on_ranks(lambda: parity(build, config(3), prepare=lambda engine: engine.compile(refusing_relu)), 1)
    said = capfd.readouterr().err
    assert said.count("cannot be compiled") == 1
    assert "blocks.1 cannot be compiled" in said and "no relu here" in said


@pooled(ranks=1)
def test_a_pass_from_before_a_compiler_failure_is_recomputed_compiled():
    def refusing_other_shapes(graph, inputs):
        if runs:
            raise NotImplementedError("one shape only")
        return lambda *args: (runs.append(len(args)), graph(*args))[1]

    runs, engine = [], start(Stack(), config(3))
    engine.compile(refusing_other_shapes)
    block, inputs = engine.module.blocks[0], torch.ones(4, engine.module.head.in_features, requires_grad=True)
    first, second = (
        torch.utils.checkpoint.checkpoint(block, rows, use_reentrant=False) for rows in (inputs, inputs[:2])
    )
    assert len(runs) == 1
    engine.backward(first.sum() + second.sum())
    assert len(runs) == 2


def test_a_copy_of_a_compiled_model_computes_with_its_own_weights():
    def run():
        engine, plain = start(seeded(Stack), config(3)), seeded(Stack)
        engine.compile("eager")
        twin = copy.deepcopy(engine.module)
        train(engine, range(1))
        close(twin(batch(0, 0)), plain(batch(0, 0)))

    on_ranks(run)


def test_torch_is_shown_the_device_whose_generator_it_must_restore(monkeypatch):
    calls, original = [], torch.utils.checkpoint.checkpoint

    def noting(function, *args, **kwargs):
        calls.append([arg.device.type for arg in args])
        return original(function, *args, **kwargs)

    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", noting)
    monkeypatch.setattr(truezero.checkpointing, "current_device", lambda: torch.device("meta"))
    x = torch.ones(3, requires_grad=True)
    y = truezero.checkpointing.checkpoint(lambda first: first * 3, first=x, preserve_rng_state=False)
    assert calls == [["meta"]]
    assert y.tolist() == [3, 3, 3]
