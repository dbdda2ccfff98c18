"""The host's work in a step grows in proportion to the units. It is counted in executed lines."""

import sys
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.pool import pooled
from support.training import adamw, config, start

DEFAULT_LIMITS = {"stage3_max_reuse_distance": 10**9, "stage3_prefetch_bucket_size": 5 * 10**7}
SETTINGS = {
    "all weights fit": lambda units: config(3, **DEFAULT_LIMITS),
    "half of them fit": lambda units: config(3, **DEFAULT_LIMITS, stage3_max_live_parameters=10 * units),
    "budget": lambda units: config(3, accumulation=2, **DEFAULT_LIMITS) | {"truezero": {"memory_budget": "100%"}},
}


class Chain(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def lines_in_a_step(settings, units):
    """By function."""
    engine = start(Chain(nn.Linear(4, 4) for _ in range(units)), settings, adamw)
    lines = Counter()

    def count(frame, event, arg):
        lines[frame.f_code.co_qualname] += 1
        return count

    def step():
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(torch.ones(2, 4)).sum())
            engine.step()

    for _ in range(3):
        step()
    sys.settrace(count)
    try:
        step()
    finally:
        sys.settrace(None)
    engine.destroy()
    return lines


@pytest.mark.parametrize("name", SETTINGS)
@pooled(ranks=1)
def test_six_times_the_units_cost_no_function_much_over_six_times_the_lines(name):
    few, many = (lines_in_a_step(SETTINGS[name](units), units) for units in (10, 60))
    assert many["GatherScheduler._unshard"] > 5 * few["GatherScheduler._unshard"] > 0
    # A function that walked over the units for each unit would grow nearly 36 times.
    assert not {function: lines for function, lines in many.items() if lines > 9 * few[function] + 400}
