import errno
import mmap
import os
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from models.kit import whole_flats

from support.ranks import run_ranks
from support.training import TRANSPORTS, Stack, adamw, config, on_ranks, parity, start, train
from truezero.distributed import shared_memory
from truezero.errors import ConfigError, RankError
from truezero.params.sums import Sum

SHARED = TRANSPORTS["shared"]


def transport_of(engine):
    return engine._sharded.mesh.transport


@pytest.fixture
def small_rings(monkeypatch):
    monkeypatch.setattr(shared_memory, "_BYTES_PER_RANK", 0)
    monkeypatch.setattr(shared_memory, "_SMALLEST_SLOT", mmap.PAGESIZE)


@pytest.mark.parametrize("stage", [2, 3])
def test_messages_larger_than_a_ring_go_through_in_turns(small_rings, stage):
    def run():
        assert transport_of(parity(lambda: Stack(width=150), config(stage, 2, reduce_bucket_size=1))) == "shared memory"

    on_ranks(run, 3, env=SHARED)


@pytest.mark.parametrize("bucket", [1, 10**6], ids=["a round for each flat", "many flats in a round"])
@pytest.mark.parametrize(("owner", "method"), [(shared_memory._Peer, "_signal"), (Sum, "add")])
def test_no_slot_is_read_early_or_overwritten_while_a_rank_lags(small_rings, owner, method, bucket):
    def run():
        prompt = getattr(owner, method)
        if dist.get_rank() == 1:
            setattr(owner, method, lambda *args: time.sleep(0.0002) or prompt(*args))
        engine = parity(lambda: Stack(width=150), config(3, reduce_bucket_size=bucket), steps=2)
        assert transport_of(engine) == "shared memory"

    on_ranks(run, 3, env=SHARED)


@pytest.mark.parametrize("env", TRANSPORTS.values(), ids=TRANSPORTS)
def test_each_transport_gathers_and_releases(env):
    def run():
        engine = start(Stack(), config(3))
        seen = []
        engine.module.blocks[2][0].register_forward_hook(lambda *_: seen.append(whole_flats(engine.module)))
        train(engine, range(1))
        assert seen == [["blocks.2", "model"]] and whole_flats(engine.module) == []

    on_ranks(run, env=env)


def test_too_little_shared_memory_falls_back_with_a_message(monkeypatch, capfd):
    def no_room(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def run():
        assert transport_of(parity(Stack, config(3))) == "gloo"

    monkeypatch.setattr(os, "posix_fallocate", no_room)
    on_ranks(run, env=SHARED)
    assert "--shm-size" in capfd.readouterr().err


def test_the_rings_have_no_name_and_a_killed_rank_is_noticed(monkeypatch, tmp_path):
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

    monkeypatch.setattr(shared_memory, "FOLDER", str(tmp_path))
    assert run_ranks(run, env=SHARED, may_die=True) == ["noticed", None]


def test_an_unknown_transport_is_refused():
    def run():
        with pytest.raises(ConfigError, match="TRUEZERO_TRANSPORT is 'glo'"):
            start(Stack(), config(3))

    on_ranks(run, env={"TRUEZERO_TRANSPORT": "glo"})
