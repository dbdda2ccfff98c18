"""Jobs under the launcher that are preempted, or lose a rank."""

import signal

import pytest
import torch
from cli.commands import run, start, wait_until, write
from cli.test_ssh import cluster  # noqa: F401

pytestmark = pytest.mark.slow

# One process would take the same steps. At step 3 it waits for the file `go`, and rank 1 dies if there is one `die`.
JOB = """
    import os, time, torch, truezero
    torch.manual_seed(0)
    model, rows = torch.nn.Linear(4, 1), torch.randn(60, 4)
    config = {
        "train_batch_size": 6, "optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.5}},
        "zero_optimization": {"stage": 3}, "checkpoint": {"preemption_dir": "run"},
    }
    engine, _, loader, _ = truezero.initialize(model=model, config=config, training_data=rows)
    engine.load_checkpoint("run")
    open("starts", "a").write(f"{engine.global_steps} ")
    for batch in loader:
        if engine.global_steps == 3:
            open(f"waiting{engine.global_rank}", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.05)
            if engine.global_rank == 1 and os.path.exists("die"):
                os.remove("die")
                os.kill(os.getpid(), 9)
        engine.backward((engine(batch) - 1).square().mean())
        engine.step()
        if engine.global_steps == 2:
            engine.save_checkpoint("run")
    torch.save(model.weight.detach().clone(), f"weight{engine.global_rank}")
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "go").touch()
    assert run(folder, write(folder / "job.py", JOB)).returncode == 0
    return torch.load(folder / "weight0")


def preempt(folder, ranks, number, *options, env=None):
    launcher = start(folder, *options, write(folder / "job.py", JOB), env=env)
    try:
        wait_until(lambda: len(list(folder.glob("waiting*"))) == ranks)
        launcher.send_signal(number)
        with pytest.raises(Exception, match="timed out"):  # Longer than torchrun would wait.
            launcher.wait(3)
        (folder / "go").touch()
        said = launcher.communicate(timeout=120)[1]
    finally:
        launcher.kill()
    assert launcher.returncode == 75 and "Preempted" in said and "Traceback" not in said, said
    assert (folder / "run/latest").read_text() == "global_step4"
    assert (folder / "starts").read_text().split() == ["0"] * ranks


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_launcher_saves_and_does_not_restart(tmp_path, unbroken, number, monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")
    preempt(tmp_path, 2, number, "--nproc-per-node", 2, "--max-restarts", 1)
    if number == signal.SIGTERM:
        assert run(tmp_path, "job.py").returncode == 0
        torch.testing.assert_close(torch.load(tmp_path / "weight0"), unbroken)


def test_a_signal_reaches_the_ranks_over_ssh(cluster):  # noqa: F811
    folder, options, env = cluster
    preempt(folder, 3, signal.SIGTERM, *options, env=env)


def test_a_job_that_loses_a_rank_carries_on_from_latest(tmp_path, unbroken):
    (tmp_path / "go").touch(), (tmp_path / "die").touch()
    done = run(tmp_path, "--nproc-per-node", 2, "--max-restarts", 1, write(tmp_path / "job.py", JOB))
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "starts").read_text().split() == ["0", "0", "2", "2"]
    torch.testing.assert_close(torch.load(tmp_path / "weight0"), unbroken)


def test_the_cluster_check_runs_under_the_launcher(tmp_path):
    done = run(tmp_path, "--num_gpus", 2, "-m", "truezero", "report", "--check", "--folder", "run")
    assert done.returncode == 0 and done.stdout.endswith("All ranks share run.\n"), done.stderr


def test_ranks_that_fail_after_a_notice_are_not_restarted(tmp_path):
    (tmp_path / "die").touch()
    launcher = start(tmp_path, "--nproc-per-node", 2, "--max-restarts", 1, write(tmp_path / "job.py", JOB))
    try:
        wait_until(lambda: len(list(tmp_path.glob("waiting*"))) == 2)
        launcher.send_signal(signal.SIGTERM)
        (tmp_path / "go").touch()
        launcher.communicate(timeout=120)
    finally:
        launcher.kill()
    assert launcher.returncode == 143 and (tmp_path / "starts").read_text().split() == ["0", "0"]
