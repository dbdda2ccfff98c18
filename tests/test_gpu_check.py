"""`make gpu-check` must never look like a pass when nothing has run."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu_check.py"


def check(folder, *arguments, flags=(), env=None):
    command = [sys.executable, *flags, SCRIPT, *arguments, "--json", folder / "outcome.json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    return done, json.loads((folder / "outcome.json").read_text())["parts"]


def test_a_broken_torch_and_the_command_for_missing_packages_are_named_at_once(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    done, parts = check(tmp_path, flags=["-S"], env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 1 and {part["status"] for part in parts.values()} == {"not run"}
    assert "libcudnn.so.9" in done.stdout and f"{sys.executable} -m pip install hjson numpy" in done.stdout
    assert "pytest" in parts["ranks"]["note"] and "pytest" not in parts["node"]["note"]
    assert "bitsandbytes" in parts["qlora"]["note"] and "bitsandbytes" not in parts["node"]["note"]


def test_a_run_fails_unless_it_has_the_results_of_the_first_with_its_weights():
    same = {"weights": "ours", "losses": [2.0, 1.0], "norms": [5.0, 4.0]}
    runs = {
        "crashed": {"error": "crashed"},
        "other weights": same | {"weights": "theirs", "losses": [9.0, 9.0]},
        "first": same,
        "rounded": same | {"losses": [2.01, 1.0]},
        "scaled": same | {"norms": [5.0, 32.0]},
    }
    runpy.run_path(SCRIPT)["compare_results"](runs)
    assert [name for name, figures in runs.items() if "error" in figures] == ["crashed", "scaled"]


@pytest.mark.slow
def test_the_parts_that_play_one_rank_pass_their_dry_run(tmp_path):
    done, parts = check(tmp_path, "--dry-run", "node", "experts", "transport")
    assert done.returncode == 0, done.stdout + done.stderr
    assert parts["node"]["runs"]["truezero+budget"]["tokens_per_second"] > 0


@pytest.mark.slow
def test_the_parts_for_qlora_pass_their_dry_run(tmp_path):
    done, parts = check(tmp_path, "--dry-run", "qlora", "70B")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {run["weights"] for run in parts["qlora"]["runs"].values()} == {"whole"}  # So they were compared.


@pytest.mark.slow
def test_a_run_that_is_out_of_time_stops_no_other_part(tmp_path):
    done, parts = check(tmp_path, "--dry-run", "--minutes", "0.02", "7B", "costs")
    assert done.returncode == 1 and done.stderr.endswith("NOT PASSED: 7B\n")
    assert "Raise --minutes" in parts["7B"]["note"] and parts["costs"]["status"] == "passed"
