"""Hypothesis draws models, paths, loops, stages and rank counts. Each must give the weights of one process."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.pool import remote
from support.training import adamw, batch, config, parity, sgd

WIDTH = 9
MOVES = {
    "call": lambda block, x: block(x),
    "checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "borrow": lambda block, x: F.linear(F.linear(x, block[0].weight), block[0].weight.T),
    "borrow in a checkpoint": lambda block, x: checkpoint(block.forward, x, use_reentrant=False),
    "no_grad": lambda block, x: torch.no_grad()(block)(x),
    "discard": lambda block, x: (block(x), x)[1],
}
OPTIMIZERS = {"SGD": sgd, "AdamW": adamw, "Adafactor": lambda model: torch.optim.Adafactor(model.parameters())}


class Drawn(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.9))
        self.blocks = nn.ModuleList()
        for hidden, habit in blocks:
            block = nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH))
            {"frozen": block, "half frozen": block[0]}.get(habit, nn.Identity()).requires_grad_(False)
            if habit == "tied" and self.blocks:
                block[2].bias = self.blocks[0][2].bias
            self.blocks.append(block)

    def forward(self, x, path):
        x = x * self.gain
        for index, move in path:
            x = x + 0.5 * MOVES[move](self.blocks[index], x)
        return x


@st.composite
def runs(draw, rank_counts):
    habits = st.sampled_from(["plain", "plain", "tied", "frozen", "half frozen"])
    blocks = draw(st.lists(st.tuples(st.sampled_from([1, 8, 13]), habits), min_size=1, max_size=4))
    ranks, accumulation, steps = draw(st.sampled_from(rank_counts)), draw(st.integers(1, 2)), draw(st.integers(2, 3))
    path = st.lists(st.tuples(st.integers(0, len(blocks) - 1), st.sampled_from(list(MOVES))), max_size=5)
    # Drawing from few paths lets ranks agree for a while, and makes the prefetch hint right now and then.
    paths = st.sampled_from(draw(st.lists(path, min_size=2, max_size=4)))
    stage = draw(st.sampled_from([3, 3, 3, 2, 1, 0]))
    zero = {"reduce_bucket_size": draw(st.sampled_from([1, 400, 10**8]))}
    if stage == 3:
        zero |= {
            f"stage3_{key}": draw(st.sampled_from(values))
            for key, values in {
                "param_persistence_threshold": [0, 10],
                "max_reuse_distance": [0, 600, 10**9],
                "max_live_parameters": [10**9, 600, 0],
                "prefetch_bucket_size": [10**8, 1, 0],
            }.items()
        }
    return {
        "ranks": ranks,
        "blocks": blocks,
        "paths": [[draw(paths) for _ in range(ranks)] for _ in range(steps * accumulation)],
        "settings": config(stage, accumulation, draw(st.sampled_from([0.0, 0.3])), **zero),
        "optimizer": draw(st.sampled_from(list(OPTIMIZERS))),
    }


@remote
def compare_with_one_process(blocks, paths, settings, optimizer):
    def loss_of(model, rank, step):
        return (model(batch(rank, step, WIDTH), paths[step][rank]).tanh() - 0.5).square().mean()

    steps = len(paths) // settings["gradient_accumulation_steps"]
    parity(lambda: Drawn(blocks), settings, loss_of, OPTIMIZERS[optimizer], steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("examples", "rank_counts"), [(25, [2, 3, 1]), pytest.param(400, [2, 3, 4, 1], marks=pytest.mark.slow)]
)
def test_drawn_runs_equal_one_process(examples, rank_counts):
    @settings(max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
    @given(runs(rank_counts))
    def check(run):
        arguments = {key: value for key, value in run.items() if key != "ranks"}
        compare_with_one_process(arguments, run["ranks"])

    check()
