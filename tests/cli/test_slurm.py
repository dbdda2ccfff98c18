"""The manual's recipes on a real Slurm with `KillOnBadExit=1`, and under MPICH."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from cli.commands import wait_until, write
from cli.test_recovery import JOB, unbroken  # noqa: F401

from support.slurm import one_node

pytestmark = pytest.mark.slow
MANUAL = (Path(__file__).parents[2] / "docs/launching.md").read_text()
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with one_node(tmp_path_factory.mktemp("slurm")) as run:
        yield run


def assert_trained(folder, want):
    for rank in range(2):
        torch.testing.assert_close(torch.load(folder / f"weight{rank}"), want)


@pytest.mark.parametrize("command", ["-n 2 python", "-n 1 -c 2 truezero run --nnodes 1 --nproc-per-node 2"])
def test_srun(slurm, tmp_path, unbroken, command):  # noqa: F811
    (tmp_path / "go").touch()
    slurm("srun", *command.split(), write(tmp_path / "train.py", JOB), cwd=tmp_path, PATH=PATH)
    assert_trained(tmp_path, unbroken)


@pytest.mark.parametrize("launcher", ["truezero run", "one task for each rank"])
def test_signal_save_and_requeue(slurm, tmp_path, unbroken, launcher):  # noqa: F811
    recipe = re.search(r"```sh\n(#!/bin/bash\n#SBATCH --requeue.*?)```", MANUAL, re.S)[1]
    tasks, started = (1, "--nproc-per-node 2 train.py") if launcher == "truezero run" else (2, "python train.py")
    recipe = re.sub("train.py" if tasks == 1 else "truezero run.*", started, recipe)
    job = JOB.replace('"preemption_dir": "run"', '"preemption_dir": "$SCRATCH/run"')
    # Rank 1 is still ending when rank 0 has ended, as on any cluster.
    lingering = "\n    import atexit, os, time\n    atexit.register(time.sleep, 2 * int(os.environ['SLURM_PROCID']))"
    write(tmp_path / "train.py", lingering + job)
    variables = {"cwd": tmp_path, "PATH": PATH, "SCRATCH": str(tmp_path)}
    number = slurm("sbatch", "--parsable", "-n", tasks, write(tmp_path / "job.sh", recipe), **variables).strip()

    def state():
        return slurm("scontrol", "show", "job", number, cwd=tmp_path)

    wait_until(lambda: len(list(tmp_path.glob("waiting*"))) == 2)
    slurm("scancel", "--signal=USR1", number, cwd=tmp_path)
    time.sleep(2)  # Slurm delivers it by and by.
    (tmp_path / "go").touch()
    wait_until(lambda: re.search("JobState=(PENDING|COMPLETED|FAILED)", state()))
    assert "JobState=PENDING" in state() and (tmp_path / "run/latest").read_text() == "global_step4"
    wait_until(lambda: re.search("JobState=(COMPLETED|FAILED)", state()))
    assert (tmp_path / "starts").read_text().split() == ["0", "0", "4", "4"]
    assert_trained(tmp_path, unbroken)


@pytest.mark.skipif(not shutil.which("mpiexec.mpich"), reason="Needs: apt install mpich")
def test_mpich(tmp_path, unbroken):  # noqa: F811
    (tmp_path / "go").touch()
    command = ["mpiexec.mpich", "-n", "2", sys.executable, write(tmp_path / "train.py", JOB)]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=240)
    assert_trained(tmp_path, unbroken)
