"""Runs the `truezero` command as a user would."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

TRUEZERO = [sys.executable, "-m", "truezero"]


def write(path, source):
    path.write_text(textwrap.dedent(source))
    return path


def run(folder, *arguments, env=None):
    command = [*TRUEZERO, "run", *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=os.environ | (env or {}), capture_output=True, text=True, timeout=240
    )


def start(folder, *arguments, env=None):
    command = [*TRUEZERO, "run", *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, env=os.environ | (env or {}), stderr=subprocess.PIPE, text=True)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


# Each rank writes what it was given to rank<N>.json.
REPORTER = """
    import importlib.metadata, importlib.util, json, os, sys
    seen = {
        "argv": sys.argv[1:], "env": dict(os.environ), "name": __name__, "path": sys.path[0],
        "cores": sorted(os.sched_getaffinity(0)), "torch_loaded": "torch" in sys.modules,
        "deepspeed": [importlib.metadata.version("deepspeed"), importlib.util.find_spec("deepspeed").origin],
    }
    with open(f"rank{os.environ['RANK']}.json", "w") as file:
        json.dump(seen, file)
"""

# Each rank writes its process id to pid<N>, and waits.
SLEEPER = """
    import os, time
    with open("writing" + os.environ["RANK"], "w") as file:
        file.write(str(os.getpid()))
    os.rename(file.name, "pid" + os.environ["RANK"])
    time.sleep(600)
"""

AWKWARD_ARGUMENTS = [
    "--log",
    "a b",
    "",
    "--",
    "it's",
    '"q"',
    "$(touch x)",
    "`touch x`; touch x",
    "$$",
    "${local_rank}",
    "é\n*",
]
