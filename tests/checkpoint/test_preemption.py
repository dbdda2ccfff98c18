"""A signal to one rank, at any instant, makes all save and exit. The resumed run equals the unbroken one."""

import os
import random
import signal
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support.checkpoints import assert_same, batch, own_batch, tiny_engine, whole_state
from support.ranks import run_ranks
from support.training import config, train
from truezero.checkpoint import writer
from truezero.errors import CheckpointError, ConfigError, UsageError

STEPS = 12


def settings(folder, **checkpoint):
    schedule = {"type": "WarmupLR", "params": {"warmup_num_steps": 8, "warmup_max_lr": 0.01}}
    return config(3, 2) | {"scheduler": schedule, "checkpoint": {"preemption_dir": str(folder), **checkpoint}}


def job(folder, on_start=lambda: None, **options):
    """Starts or resumes. Returns its state at the end, or else the status that it exits with."""
    rows = torch.cat([batch(step, 0) for step in range(24)])
    engine = tiny_engine(settings(folder, **options), dropout=0.3, training_data=rows)
    losses = (engine.load_checkpoint(folder)[1] or {"losses": []})["losses"]
    engine.preemption_state = lambda: {"losses": losses}
    timer = on_start()
    try:
        while engine.global_steps < STEPS:
            for tokens in engine.training_dataloader:
                engine.backward(loss := engine(tokens))
                losses.append(loss.item())
                engine.step()
                if engine.global_steps == STEPS:
                    break
        return whole_state(engine) | {"losses": torch.tensor(losses)}
    except SystemExit as end:
        return end.code
    finally:
        if timer:
            timer.join()
        engine.destroy()


@pytest.mark.parametrize("instants", [range(3), pytest.param(range(3, 53), marks=pytest.mark.slow)], ids=["3", "50"])
def test_the_resumed_run_equals_the_unbroken_one(tmp_path, instants):
    def main():
        began = []
        want = job(tmp_path / "unbroken", lambda: began.append(time.monotonic()))
        seconds, stops = time.monotonic() - began[0], 0
        for seed in instants:
            draw = random.Random(seed)
            victim, number = draw.randrange(3), draw.choice([signal.SIGTERM, signal.SIGUSR1])
            options = {"async_save": draw.random() < 0.3}

            def on_start(draw=draw, victim=victim, number=number):
                arguments = os.getpid(), number if dist.get_rank() == victim else 0
                (timer := threading.Timer(draw.random() * seconds / 2, os.kill, arguments)).start()
                return timer

            got = job(tmp_path / str(seed), on_start, **options)
            if got == 75:
                stops += 1
                got = job(tmp_path / str(seed), **options)
            assert_same(got, want)
        return stops

    stops = run_ranks(main, 3, seconds=600)
    assert len(set(stops)) == 1 and stops[0] >= len(instants) / 2


def test_the_scripts_handler_still_runs_and_comes_back(tmp_path):
    def main():
        heard = []
        signal.signal(signal.SIGUSR1, own := lambda *_: heard.append(True))
        engine = tiny_engine(settings(tmp_path))
        engine.destroy()
        assert (signal.getsignal(signal.SIGUSR1), signal.getsignal(signal.SIGTERM)) == (own, signal.SIG_DFL)
        engine = tiny_engine(settings(tmp_path))
        signal.raise_signal(signal.SIGUSR1)
        train(engine, [0], own_batch)  # Half an update.
        assert heard and not os.listdir(tmp_path)
        with pytest.raises(SystemExit, match="75"):
            train(engine, [1], own_batch)

    run_ranks(main)
    assert (tmp_path / "latest").read_text() == "global_step1"


def test_a_second_engine_that_the_save_would_lose_stops_the_run(tmp_path):
    def main():
        other, engine = tiny_engine(config(3, 2)), tiny_engine(settings(tmp_path))
        train(other, range(2), own_batch)  # An earlier phase of the job is no obstacle.
        train(engine, range(4), own_batch)
        train(other, range(2), own_batch)
        with pytest.raises(UsageError, match="Another engine trains"):
            train(engine, range(2), own_batch)

    run_ranks(main)


def test_a_newer_engine_takes_over_and_two_may_not_train(tmp_path):
    def main():
        first, second = (tiny_engine(settings(tmp_path / name)) for name in ("first", "second"))
        with pytest.raises(UsageError, match="Two engines"):
            train(first, range(2), own_batch)
        first.destroy()
        heard = []
        replaced = signal.signal(signal.SIGTERM, lambda *args: (heard.append(True), replaced(*args)))
        train(second, range(2), own_batch)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit):
            train(second, range(2), own_batch)
        assert heard == [True]

    run_ranks(main)
    assert list(tmp_path.glob("*/latest")) == [tmp_path / "second/latest"]


def test_what_would_spoil_the_save_is_refused_early(tmp_path):
    def main():
        for folder in ("", "~no-such-user/run", "${NO_SUCH_VARIABLE}/run"):
            with pytest.raises(ConfigError, match="preemption_dir is"):
                tiny_engine(settings(folder))
        engine = tiny_engine(config(2) | {"checkpoint": {"preemption_dir": str(tmp_path)}})
        torch.optim.lr_scheduler.ConstantLR(engine.optimizer.optimizer)
        with pytest.raises(UsageError, match="a schedule that the engine does not know"):
            train(engine, [0], own_batch)
        engine.preemption_state = {"epoch": 1}
        with pytest.raises(UsageError, match="must be a function"):
            train(engine, [1], own_batch)

    run_ranks(main)


def test_a_schedule_without_state_is_refused_by_the_first_update(tmp_path):
    def main():
        schedule = SimpleNamespace(step=lambda: None)
        engine = tiny_engine(config(2) | {"checkpoint": {"preemption_dir": str(tmp_path)}}, lr_scheduler=schedule)
        with pytest.raises(UsageError, match="needs state_dict"):
            train(engine, [0], own_batch)

    run_ranks(main, 1)


def preempt_and_resume(engine, folder, message):
    """Returns the client state, having checked the exit and that weights and moments came back."""
    signal.raise_signal(signal.SIGUSR1)
    with pytest.raises(SystemExit, match=message):
        train(engine, range(2), own_batch)
    resumed = tiny_engine(config(1), seed=1)
    state = resumed.load_checkpoint(folder)[1]
    assert_same(whole_state(resumed), whole_state(engine))
    return state


def test_a_notice_saves_all_but_an_object_that_cannot_be_stored(tmp_path):
    def main():
        engine = tiny_engine(settings(tmp_path))
        engine.preemption_state = lambda: {"epoch": 3, "meter": threading.Lock() if dist.get_rank() else 0}
        return preempt_and_resume(engine, tmp_path, r"a part of the run is not.*client_state\['meter'\]")

    assert run_ranks(main) == [{"epoch": 3, "meter": 0}, {"epoch": 3}]


def test_a_notice_saves_the_weights_if_the_scripts_state_raises(tmp_path):
    def main():
        engine = tiny_engine(settings(tmp_path))
        engine.preemption_state = lambda: {"mean": 1 / 0}
        return preempt_and_resume(engine, tmp_path, "ZeroDivisionError")

    assert run_ranks(main, 1) == [{}]


def test_a_notice_saves_after_a_background_save_has_failed(tmp_path):
    def main():
        engine = tiny_engine(settings(tmp_path / "run", async_save=True))
        with mock.patch.object(writer._Save, "write_part", side_effect=OSError(28, "No space left on device")):
            engine.save_checkpoint(tmp_path / "elsewhere")
            assert not writer.wait_for_commit()
        return preempt_and_resume(engine, tmp_path / "run", "^75$")

    assert run_ranks(main) == [{}, {}]


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()

    def main():
        with pytest.raises(CheckpointError, match="Cannot save to"):
            tiny_engine(settings(tmp_path / "file" / "run"))

    run_ranks(main)


def test_a_variable_in_the_folder_is_expanded_and_a_load_does_not_miss_it(tmp_path):
    def run():
        engine = tiny_engine(settings("$SCRATCH/run"))
        os.kill(os.getpid(), signal.SIGUSR1)
        with pytest.raises(SystemExit):
            train(engine, range(2), own_batch)
        assert (tmp_path / "run/latest").exists()
        with pytest.raises(CheckpointError, match=f"Pass '{tmp_path}/run' instead"):
            engine.load_checkpoint("$SCRATCH/run")

    run_ranks(run, env={"SCRATCH": str(tmp_path)})
