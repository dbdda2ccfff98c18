"""Faults in the compilation, planted for real. The audit must stop all ranks in the same step, and say where."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.auditing import VICTIM, Block, Net, dropout, engine_for, failure, flip_bit, second_is, where
from support.training import config, on_ranks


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

    on_ranks(run)


def test_large_blocks_that_share_a_graph_take_turns(tmp_path, warm_compiler, monkeypatch):
    monkeypatch.setattr("truezero.features.audit.compilation._SMALL", 0)

    class Skewed(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("skew", torch.ones(()))

        def forward(self, x):
            change = self.inner(x)
            return change.detach() + (change - change.detach()) * (self.skew if torch.compiler.is_compiling() else 1)

    def run():
        engine = engine_for(tmp_path, config(2), lambda: Net(Skewed))
        engine.module.blocks[1].skew.fill_(1.01)
        engine.compile(backend="eager")
        found = failure(engine, tmp_path, steps=range(2))
        assert (found["step"], found["module"]) == (2, "blocks.1")

    on_ranks(run, 1)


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
