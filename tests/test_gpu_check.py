"""`make gpu-check` must never look like a pass when nothing has run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu_check.py"


def check(folder, *arguments, flags=(), env=None):
    command = [sys.executable, *flags, SCRIPT, *arguments, "--json", folder / "outcome.json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    return done, json.loads((folder / "outcome.json").read_text())["parts"]


def test_a_broken_torch_and_all_missing_packages_are_named_at_once(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    done, parts = check(tmp_path, flags=["-S"], env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 1 and {part["status"] for part in parts.values()} == {"not run"}
    assert all(word in done.stdout for word in ("libcudnn.so.9", "hjson", "xxhash"))


@pytest.mark.slow
def test_a_failure_stops_no_other_part(tmp_path):
    done, parts = check(tmp_path, "--dry-run", "--sequences", "-1", "plain", "costs", "7B")
    assert done.returncode == 1 and done.stderr.endswith("NOT PASSED: plain\n")
    assert [parts[name]["status"] for name in ("costs", "7B", "plain", "fsdp2")] == [
        "passed",
        "passed",
        "failed",
        "not run",
    ]
    assert "negative" in parts["plain"]["note"]


@pytest.mark.slow
def test_the_simulated_step_stands_beside_the_measured_one(tmp_path):
    done, parts = check(tmp_path, "--dry-run", "costs", "truezero", "simulated")
    if parts["simulated"]["status"] == "not run":
        pytest.skip(parts["simulated"]["note"])
    assert done.returncode == 0 and "ms simulated with these constants" in done.stdout, done.stderr
    assert parts["simulated"]["figures"]["step_seconds"] > 0
