import json
import os

import pytest
import torch.distributed as dist

from support.ranks import run_ranks
from support.training import Stack, config, start, train
from truezero.cli.launch import failures
from truezero.core.flat_param import FlatParam
from truezero.distributed.watchdog import Watchdog
from truezero.errors import RankError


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

    assert run_ranks(run, may_die=True) == ["stopped", None]


def test_an_error_of_the_transport_itself_leads_the_message(tmp_path):
    watchdog = Watchdog(3, 8)
    with pytest.raises(RankError) as caught, watchdog.communicating():
        raise dist.DistBackendError("NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'")
    message = str(caught.value)
    assert message.startswith("DistBackendError: NCCL error") and "out of memory" in message and "lost" not in message
    record = {"rank": 3, "host": "", "time": 0, "error": f"RankError: {message}", "traceback": ""}
    (tmp_path / "3.json").write_text(json.dumps(record))
    assert failures.recorded(tmp_path)[3].blame == failures.Blame.RAISED
