import os

import pytest
import torch.distributed as dist

from support.ranks import run_ranks
from support.training import GLOO, Stack, config, start, train
from truezero.errors import RankError
from truezero.params.flat_param import FlatParam


def test_a_rank_that_fails_inside_a_gather_says_so_at_once():
    def no_memory(*args, **kwargs):
        raise MemoryError("no room for the buffer")

    def run():
        engine = start(Stack(), config(3))
        if dist.get_rank() == 0:
            with pytest.raises(RankError, match="lost a rank"):
                train(engine, range(1))
            return "stopped"
        FlatParam.start_all_gather = no_memory
        with pytest.raises(RankError, match=r"Rank 1 failed halfway.*no room for the buffer"):
            train(engine, range(1))
        os._exit(1)

    assert run_ranks(run, env=GLOO, may_die=True) == ["stopped", None]
