import csv
import shutil
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from truezero.config import load_settings
from truezero.device_memory import memory_in_use
from truezero.errors import ConfigError
from truezero.features.monitor import Monitor, StepRecord
from truezero.features.monitor.step_meter import Slowest

RECORD = StepRecord(
    step=10,
    samples=80,
    loss=2.5,
    learning_rate=1e-4,
    grad_norm=0.75,
    loss_scale=None,
    step_seconds=0.5,
    samples_per_second=16.0,
    part_seconds={"data": 0.1, "compute": 0.4},
    call_seconds={"forward": 0.125},
    memory_bytes=2**30,
)


def monitor(rank=0, **config):
    return Monitor(load_settings(config), rank)


def block(folder):
    return {"enabled": True, "output_path": str(folder), "job_name": "run"}


def rows(path):
    return list(csv.reader(path.read_text().splitlines()))


@pytest.mark.parametrize("rank", [0, 1])
def test_due_only_when_something_is_reported(rank, tmp_path):
    def due(**config):
        return [step for step in range(1, 5) if monitor(rank, **config).due(step)]

    assert due() == due(steps_per_print=float("inf")) == []
    assert due(steps_per_print=2) == due(steps_per_print=2, wall_clock_breakdown=True) == [2, 4]
    assert due(wall_clock_breakdown=True) == due(csv_monitor=block(tmp_path), steps_per_print=2) == [1, 2, 3, 4]


def test_console(capsys):
    monitor(rank=1, steps_per_print=5).report(RECORD)
    monitor(steps_per_print=3).report(RECORD)
    assert capsys.readouterr().err == ""
    monitor(steps_per_print=5).report(RECORD)
    more = {"tokens_per_second": 43100, "tflops": 301.6, "utilization": 0.3, "slowest": Slowest(3, 0.2, "data")}
    monitor(wall_clock_breakdown=True).report(replace(RECORD, loss=None, grad_norm=None, loss_scale=65536.0, **more))
    assert capsys.readouterr().err.replace("[truezero] ", "").splitlines() == [
        "step 10 | loss 2.5 | lr 0.0001 | grad norm 0.75 | 16.0 samples/s | 500 ms: data 20%, compute 80% "
        "| peak 1.1 GB",
        "step 10 | lr 0.0001 | loss scale 65536 | 16.0 samples/s, 43,100 tokens/s, 302 TFLOP/s a rank, MFU 30% "
        "| 500 ms: data 20%, compute 80% | slowest rank 3, +200 ms in data | forward 125 ms | peak 1.1 GB",
    ]


def test_csv_is_written_by_rank_0_and_appended_on_resume(tmp_path):
    for rank, samples in [(0, 80), (1, 80), (0, 88)]:
        monitor(rank, csv_monitor=block(tmp_path)).report(replace(RECORD, samples=samples))
    assert rows(tmp_path / "run/Train_Samples_train_loss.csv") == [["step", "train_loss"], ["80", "2.5"], ["88", "2.5"]]
    assert not (tmp_path / "run/Train_Samples_loss_scale.csv").exists()


def test_event_names_stay_text(tmp_path):
    monitor(csv_monitor=block(tmp_path)).write_events([("../=1+1, x", torch.tensor(3), 8)])
    (path,) = tmp_path.rglob("*.csv")
    assert path.parent == tmp_path / "run"
    assert rows(path) == [["step", "'=1+1, x"], ["8", "3.0"]]


def test_failed_write_warns_and_goes_on(tmp_path, capsys):
    watching = monitor(csv_monitor=block(tmp_path))
    shutil.rmtree(tmp_path / "run")
    watching.report(RECORD)
    watching.report(RECORD)
    assert capsys.readouterr().err.count("Training goes on") == 1


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    watching = monitor(tensorboard=block(tmp_path), wall_clock_breakdown=True)
    watching.report(RECORD)
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    watching.close()
    for name, value in [("train_loss", 2.5), ("grad_norm", 0.75), ("elapsed_time_ms_forward", 125)]:
        assert [(event.step, event.value) for event in events.Scalars(f"Train/Samples/{name}")] == [(80, value)]


@pytest.fixture
def wandb(monkeypatch):
    def init(**options):
        module.run = module.init.return_value
        return module.run

    monkeypatch.setitem(sys.modules, "wandb", module := Mock(run=None, init=Mock(side_effect=init)))
    return module


@pytest.mark.parametrize(("block", "project"), [({"project": "p"}, "p"), ({}, "from the environment")])
def test_wandb(wandb, monkeypatch, block, project):
    monkeypatch.setenv("WANDB_PROJECT", "from the environment")
    for rank in (0, 1):
        watching = monitor(rank, wandb={"enabled": True, "team": "t"} | block)
        watching.write_events([("a", 1, 8), ("b", 2, 8)])
        watching.close()
        watching.close()
    wandb.init.assert_called_once_with(project=project, group=None, entity="t")
    wandb.run.log.assert_called_once_with({"a": 1, "b": 2}, step=8)
    wandb.run.finish.assert_called_once()


def test_a_wandb_run_that_trainer_starts_after_initialize_keeps_its_steps_and_stays_open(wandb):
    watching = monitor(wandb={"enabled": True})
    wandb.run = run = Mock()
    for samples, run.step in [(8, 0), (16, 1), (24, 1)]:
        watching.write_events([("a", 1, samples)])
    wandb.run = None
    watching.write_events([("a", 1, 32)])
    watching.close()
    rows = [(call.args[0].get("Train/samples_seen"), call.kwargs["commit"]) for call in run.log.mock_calls]
    assert rows == [(8, False), (16, False), (None, True), (24, False)]
    assert not wandb.init.called and not run.finish.called


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_hears_of_a_missing_package_or_a_bad_folder(rank, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match="pip install wandb"):
        monitor(rank, wandb={"enabled": True})
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"csv_monitor\.output_path"):
        monitor(rank, csv_monitor=block(tmp_path / "file"))


def test_memory_follows_a_large_tensor():
    before = memory_in_use(torch.device("cpu"))
    tensor = torch.ones(2**26, dtype=torch.uint8)
    assert memory_in_use(tensor.device) - before == pytest.approx(tensor.nbytes, rel=0.1)
