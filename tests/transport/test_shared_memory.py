import errno
import os
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from support.ranks import run_ranks
from support.training import TRANSPORTS, Stack, adamw, config, on_ranks, parity, start, train
from truezero.errors import ConfigError, RankError
from truezero.sharding.sums import Sum
from truezero.transport import reduce, shared

SHARED = TRANSPORTS["shared"]


def test_gradients_larger_than_a_tray_go_through_in_turns(monkeypatch):
    monkeypatch.setattr(reduce.ThroughSharedMemory, "_MOST_TRAY_BYTES", 8192)

    def run():
        assert parity(lambda: Stack(width=90), config(2, 2, reduce_bucket_size=1))._sharded.shares_memory

    on_ranks(run, 3, env=SHARED)


@pytest.mark.parametrize("bucket", [1, 10**6], ids=["a round for each flat", "many flats in a round"])
@pytest.mark.parametrize(("owner", "method"), [(reduce.Contribution, "fill"), (Sum, "add")])
def test_no_tray_is_read_early_or_overwritten_while_a_rank_lags(owner, method, bucket):
    def run():
        prompt = getattr(owner, method)
        if dist.get_rank() == 1:
            setattr(owner, method, lambda *args: time.sleep(0.005) or prompt(*args))
        assert parity(lambda: Stack(width=90), config(3, reduce_bucket_size=bucket))._sharded.shares_memory

    on_ranks(run, 3, env=SHARED)


def test_too_little_shared_memory_falls_back_with_a_message(monkeypatch, capfd):
    def no_room(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def run():
        assert not parity(Stack, config(3))._sharded.shares_memory

    monkeypatch.setattr(os, "posix_fallocate", no_room)
    on_ranks(run, env=SHARED)
    assert "--shm-size" in capfd.readouterr().err


def test_segments_have_no_name_and_a_killed_rank_is_noticed(monkeypatch, tmp_path):
    def run():
        engine = start(Stack(), config(3), adamw)
        train(engine, range(1))
        assert f"{tmp_path}/" in Path("/proc/self/maps").read_text()
        assert not list(tmp_path.iterdir())
        dist.barrier()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RankError, match="rank 1: not inside truezero"):
            train(engine, range(1))
        return "noticed"

    monkeypatch.setattr(shared, "FOLDER", str(tmp_path))
    assert run_ranks(run, env=SHARED, may_die=True) == ["noticed", None]


def test_an_unknown_transport_is_refused():
    def run():
        with pytest.raises(ConfigError, match="TRUEZERO_TRANSPORT is 'glo'"):
            start(Stack(), config(3))

    on_ranks(run, env={"TRUEZERO_TRANSPORT": "glo"})
