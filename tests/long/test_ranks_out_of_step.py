"""Ranks of a sequence group that do different things get an error at once, and never each other's heads."""

import pytest
import torch
import torch.distributed as dist

from support.language import equals_one_process, language_model, settings, text
from support.pool import pooled
from support.training import on_ranks, seeded, start
from truezero.errors import RankError

LLAMA = language_model()


@pooled(ranks=4)
def test_a_rank_that_evaluates_alone_is_reported_on_all_ranks_and_training_goes_on():
    def evaluate_alone(engine):
        cause = r"(?s)rank 0: .* sequence_parallel, which needs ranks 0, 1.*ranks 1, 2, 3: calling a.*`if rank == 0`"
        with pytest.raises(RankError, match=cause), torch.no_grad():
            dist.barrier() if dist.get_rank() else engine(**text(0, 0))

    equals_one_process(LLAMA, settings(3, sequence_parallel=2), prepare=evaluate_alone, steps=1)


def test_ranks_that_backpropagate_two_passes_in_another_order_are_told():
    def script():
        engine = start(seeded(LLAMA), settings(0, sequence_parallel=2))
        losses = [engine(**text(0, step)).loss for step in range(2)]
        with pytest.raises(RankError, match="different layers or forward passes"):
            engine.backward(losses[dist.get_rank()])

    on_ranks(script)
