"""Kills a rank with SIGKILL at each of its file operations in a save. The old or the new checkpoint must be there."""

import itertools
import os
import shutil
import signal
import sys
import threading

import pytest
import torch.distributed as dist

from support import bucket
from support.checkpoints import assert_same, own_batch, read_tensors, tiny_engine, whole_state
from support.ranks import run_ranks
from support.training import config, train
from truezero.checkpoint import folder
from truezero.checkpoint.formats import open_checkpoint
from truezero.distributed import watchdog
from truezero.errors import TruezeroError

CHANGES = (os.fsync, os.replace, os.unlink, os.mkdir, os.rmdir)
# Of the many writes to a data file, these are kill points: the header, the first tensor, and one further on.
WRITES = {0, 1, 9}


def die_at(point):
    """Have this process killed just before its `point`-th change to the disk or, on rank 1, message to rank 0."""
    operations, writes, rank = itertools.count(), itertools.count(), dist.get_rank()

    def is_kill_point(frame, event, function):
        if event == "call":
            return rank == 1 and frame.f_code.co_name == "gathered"
        if event != "c_call" or "importlib" in frame.f_code.co_filename:
            return False
        if function is os.write:
            return next(writes) in WRITES
        return function in CHANGES or function.__qualname__ == "BufferedWriter.write"

    def observe(*event):
        if is_kill_point(*event) and next(operations) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(observe)
    sys.setprofile(observe)


def engine_after(steps, **checkpoint):
    engine = tiny_engine(config(3) | {"checkpoint": {"keep_last": 1, **checkpoint}})
    train(engine, range(steps), own_batch)
    return engine


def model_state(root):
    """Reads, and so verifies, every byte."""
    tensors = read_tensors(root)
    with open_checkpoint(root) as checkpoint:
        return checkpoint.run.global_steps, {key: value for key, value in tensors.items() if "random_state" not in key}


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("saves")
    run_ranks(lambda: [engine_after(steps).save_checkpoint(root / str(steps), "step1") for steps in (0, 1)])
    return root


def kill_everywhere(saves, tmp_path, victim, tag, mount=None, **checkpoint):
    """Returns the step that loads after each kill point: 0 for the old checkpoint, 1 for the new."""
    whole = dict(model_state(saves / str(steps)) for steps in (0, 1))

    def save(root, point):
        watchdog._REPORT_SECONDS = 0  # the survivor need not wait for the dead rank's report
        engine = engine_after(0, **checkpoint)
        engine.load_checkpoint(root)  # so that keep_last replaces this run's old checkpoint
        train(engine, [0], own_batch)
        if mount is not None:
            bucket.mount(root, **mount)
        if dist.get_rank() == victim:
            die_at(point)
        try:
            engine.save_checkpoint(root, tag)
            engine.wait_for_checkpoint()
        except TruezeroError:
            assert dist.get_rank() != victim
        sys.setprofile(None)
        return "alive"

    outcomes = []
    while True:
        point = len(outcomes)
        root = shutil.copytree(saves / "0", tmp_path / str(point))
        results = run_ranks(lambda root=root, point=point: save(root, point), may_die=True, seconds=60)
        steps, tensors = model_state(root)
        assert_same(tensors, whole[steps])
        for other in folder.tags_in(root):
            model_state(root / other)
        if results[victim] == "alive":
            assert steps == 1
            return outcomes
        outcomes.append(steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "tag"),
    [(0, "step1"), (1, "step1"), (0, "step2")],
)
def test_after_kill_9_at_any_point_the_old_or_the_new_checkpoint_is_whole(saves, tmp_path, victim, tag):
    outcomes = kill_everywhere(saves, tmp_path, victim, tag)
    assert outcomes == sorted(outcomes) and outcomes[0] == 0 and (victim == 1 or outcomes[-1] == 1)
    assert len(outcomes) >= (20 if victim == 0 else 10)

    def recover():
        """An engine loads what a kill left, and its next save clears the remains."""
        expected = [whole_state(engine_after(1))["weight/fc1.weight"]]
        engine = engine_after(1)
        for root in sorted(tmp_path.iterdir())[::7]:
            engine.load_checkpoint(root)
            train(engine, range(engine.global_steps, 1), own_batch)
            assert_same([whole_state(engine)["weight/fc1.weight"]], expected)
            engine.save_checkpoint(root, "step2")
            assert len(list(root.rglob("*"))) == 6, list(root.rglob("*"))

    run_ranks(recover)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_background_save_may_be_killed_at_any_point(saves, tmp_path, victim):
    outcomes = kill_everywhere(saves, tmp_path, victim, "step1", async_save=True)
    assert len(outcomes) > 5 and outcomes == sorted(outcomes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tag", "mount"), [("step1", {"deletes": True}), ("step2", {"overwrites": True}), ("step1", {})]
)
def test_a_save_to_a_bucket_may_be_killed_at_any_point(saves, tmp_path, tag, mount):
    outcomes = kill_everywhere(saves, tmp_path, 0, tag, mount)
    assert outcomes == sorted(outcomes) and (outcomes[0], outcomes[-1]) == (0, 1)
