"""A long wait is reported with the missing ranks' stacks, and the run goes on."""

import ctypes
import re
import time

import pytest
import torch.distributed as dist

from support.ranks import run_ranks
from support.training import Stack, config, seeded, start, train
from truezero.distributed import stalls


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(stalls, "REPORT_SECONDS", 1.2)


def until_reported(flag, pause):
    secret = "hunter2"
    while secret and not flag.exists():
        pause()


def stall(tmp_path, ranks, late, pause):
    """The `late` ranks are stuck until a report has been printed."""

    def run():
        engine = start(seeded(Stack), config(3))
        train(engine, range(1))
        warn = stalls.log.logger.warning
        stalls.log.logger.warning = lambda text: (warn(text), (tmp_path / "reported").touch())
        if dist.get_rank() in late:
            until_reported(tmp_path / "reported", pause)
        return train(engine, range(1, 3))

    assert all(len(losses) == 2 for losses in run_ranks(run, ranks, seconds=60))


def test_equal_stacks_are_shown_once_and_without_values(tmp_path, capfd):
    stall(tmp_path, 3, late=(0, 2), pause=lambda: time.sleep(5))
    said = capfd.readouterr().err
    assert len(re.findall(r"The ranks have waited \d+ s for ranks 0, 2\.", said)) == 1
    assert "rank 1: waiting while running a forward pass" in said
    assert re.search(r"ranks 0, 2 on \S+, most recent call first:\n.* in <lambda>\n.* in until_reported\n", said)
    assert said.count("until_reported") == 1 and "hunter2" not in said


def test_a_rank_that_holds_the_gil_in_c_code(tmp_path, capfd):
    def in_c():
        ctypes.PyDLL(None).system(f"while [ ! -e {tmp_path}/reported ]; do sleep 0.1; done".encode())

    stall(tmp_path, 2, late=(1,), pause=in_c)
    assert re.search(r"rank 1 on \S+, most recent call first:\n.* in in_c\n", capfd.readouterr().err)


def test_ranks_that_are_all_busy_are_not_reported(capfd):
    def run():
        start(Stack(), config(3))
        time.sleep(2.5)

    run_ranks(run)
    assert "have waited" not in capfd.readouterr().err
