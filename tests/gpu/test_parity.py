"""Runs `cases.py` on CUDA. With GPU_CHECK_DRY_RUN=1 it runs them on CPU, which shows only that they are well formed."""

import functools
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).with_name("cases.py")
DRY_RUN = os.environ.get("GPU_CHECK_DRY_RUN") == "1"
WITH_CARDS = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ["HIDDEN_CUDA_DEVICES"]}
if WITH_CARDS["CUDA_VISIBLE_DEVICES"] == "all":
    del WITH_CARDS["CUDA_VISIBLE_DEVICES"]


def count_cards():
    if DRY_RUN or not torch.backends.cuda.is_built():
        return 0
    script = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", script], env=WITH_CARDS))


CARDS = count_cards()
# The back end, the ranks, and the cards that they need.
LAUNCHES = {
    "one NCCL rank": ("nccl", 1, 1),
    "gloo ranks on one card": ("gloo", 2, 0 if DRY_RUN else 1),
    "NCCL ranks": ("nccl", 4 if CARDS >= 4 else 2, 2),
}
CASES = list(runpy.run_path(str(SCRIPT))["CASES"])
SECONDS = 240
# A failure ends the ranks, and the remaining cases get a new start.
MOST_STARTS = 4


def run_until_a_failure(backend, ranks, names, folder):
    """Each rank's output."""
    paths = [str(SCRIPT.parents[1]), *(os.path.abspath(path) for path in sys.path)]
    env = WITH_CARDS | {"WORLD_SIZE": str(ranks), "PYTHONPATH": os.pathsep.join(paths), "TRUEZERO_TRANSPORT": "gloo"}
    env |= {"DS_ACCELERATOR": "cpu" if DRY_RUN else "cuda", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    command = [sys.executable, SCRIPT, backend, folder / "store", *names]
    logs, workers = [folder / f"rank{rank}.log" for rank in range(ranks)], []
    for rank, log in enumerate(logs):
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank if backend == "nccl" else 0)}
        with log.open("w") as output:
            workers.append(subprocess.Popen(command, cwd=folder, env=env | own, stdout=output, stderr=output))
    deadline = time.monotonic() + SECONDS
    while {worker.poll() for worker in workers} in ({None}, {None, 0}) and time.monotonic() < deadline:
        time.sleep(0.1)
    for worker in workers:
        worker.kill()
        worker.wait()
    return "\n".join(f"{log.stem}:\n{log.read_text()[-4000:]}" for log in logs)


@functools.cache
def failures(backend, ranks):
    found, remaining = {}, CASES
    while remaining and len(found) < MOST_STARTS:
        with tempfile.TemporaryDirectory() as name:
            output = run_until_a_failure(backend, ranks, remaining, Path(name))
            remaining = [case for case in remaining if len(list(Path(name).glob(f"{case}.passed.*"))) < ranks]
        if remaining:
            # The check may run out of time before the summary.
            print(f"\n{remaining[0]} failed:\n{output}", flush=True)
            found[remaining.pop(0)] = output
    return found | dict.fromkeys(remaining, "Not run, after too many failures.")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("launch", LAUNCHES)
def test_parity(launch, case):
    backend, ranks, cards = LAUNCHES[launch]
    if cards > CARDS:
        pytest.skip(f"needs {cards} GPU{'s' * (cards > 1)}")
    if output := failures(backend, ranks).get(case):
        pytest.fail(output, pytrace=False)
