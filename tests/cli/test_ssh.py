"""Jobs over ssh, with a stand-in for ssh that gives the command to a local shell in a bare environment."""

import json
import os
import signal
import sys

import pytest
from cli.commands import AWKWARD_ARGUMENTS, REPORTER, SLEEPER, is_running, run, start, wait_until, write

from support.ranks import free_port

MOCK_SSH = f"""\
    #!{sys.executable}
    import json, os, subprocess, sys
    *options, host, command = sys.argv[1:]
    with open(os.path.join(os.path.dirname(__file__), "calls"), "a") as calls:
        print(json.dumps(sys.argv[1:]), file=calls)
    if host == "down":
        print("ssh: connect to host down port 22: Connection refused", file=sys.stderr)
        sys.exit(255)
    if command == "hostname -I":
        print("127.0.0.1 ::1")
        sys.exit()
    kept = {{name: value for name, value in os.environ.items() if name in ("PATH", "PYTHONPYCACHEPREFIX")}}
    sys.exit(subprocess.call(["sh", "-c", command], cwd="/", env=kept | {{"MOCK_HOST": host}}))
"""


@pytest.fixture
def cluster(tmp_path):
    """The folder of a job, its launcher's options, and its environment."""
    folder = tmp_path / "a job's $folder"
    (folder / "bin").mkdir(parents=True)
    write(folder / "bin/ssh", MOCK_SSH).chmod(0o755)
    write(folder / "hosts", "one slots=1\ntwo slots=2\n")
    env = {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    return folder, ["--hostfile", "hosts", "--master_port", free_port()], env


@pytest.mark.slow
def test_arguments_and_variables_travel_as_text(cluster):
    folder, options, env = cluster
    write(folder / ".deepspeed_env", "TOKEN=$(touch x) secret\n")
    script = write(folder / "reporter.py", REPORTER + "    print('from', os.environ['MOCK_HOST'])\n")
    options = [*options, "--ssh_port", 2222, "--audit", "--fast", "--memory-budget", "90%"]
    done = run(folder, *options, script.name, *AWKWARD_ARGUMENTS, env=env)
    assert done.returncode == 1 and "--audit checked nothing" in done.stderr
    assert (done.stdout.count("one"), done.stdout.count("two")) == (1, 2)
    for rank, (host, local_rank) in enumerate([("one", 0), ("two", 0), ("two", 1)]):
        seen = json.loads((folder / f"rank{rank}.json").read_text())
        assert seen["argv"] == [f"--local_rank={local_rank}", *AWKWARD_ARGUMENTS]
        assert seen["deepspeed"][0] == "0.20.3+truezero"
        wanted = {"MOCK_HOST": host, "WORLD_SIZE": "3", "TOKEN": "$(touch x) secret", "TRUEZERO_AUDIT": "1"}
        assert wanted.items() <= seen["env"].items() and seen["env"]["TRUEZERO_MEMORY_BUDGET"] == "90%"
        assert seen["env"]["TRUEZERO_FAST"] == "1"
    calls = (folder / "bin/calls").read_text()
    assert calls.count('"-p", "2222"') == 3 and "secret" not in calls and "touch" not in calls


@pytest.mark.slow
@pytest.mark.parametrize("others", ["time.sleep(600)", "sys.exit()"])
def test_an_error_on_one_host_ends_all_and_is_shown_once(cluster, others):
    folder, options, env = cluster
    source = f"""
        import os, sys, time
        if os.environ["RANK"] != "2":
            {others}
        time.sleep(1)
        raise KeyError("the " + "cause")
    """
    done = run(folder, *options, write(folder / "fails.py", source), env=env)
    assert done.returncode == 1
    assert done.stderr.endswith("KeyError: 'the cause'\n") and done.stderr.count("the cause") == 1


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_end_of_the_launcher_ends_the_ranks_on_all_hosts(cluster, number):
    folder, options, env = cluster
    launcher = start(folder, *options, write(folder / "sleeps.py", SLEEPER), env=env)
    try:
        wait_until(lambda: len(list(folder.glob("pid*"))) == 3)
        launcher.send_signal(number)
        launcher.communicate(timeout=120)
    finally:
        launcher.kill()
    assert launcher.returncode == (130 if number == signal.SIGINT else -9)
    wait_until(lambda: not any(is_running(path.read_text()) for path in folder.glob("pid*")))


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["one slots=1\ndown slots=1", "down slots=1\none slots=1"])
def test_a_host_that_is_down_is_named(cluster, hosts):
    folder, options, env = cluster
    write(folder / "hosts", hosts)
    done = run(folder, *options, write(folder / "empty.py", ""), env=env)
    assert done.returncode == 1 and "`ssh down" in done.stderr.splitlines()[-1]
