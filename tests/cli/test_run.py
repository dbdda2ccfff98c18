import contextlib
import json
import signal
import socket

import pytest
from cli.commands import AWKWARD_ARGUMENTS, REPORTER, SLEEPER, is_running, run, start, wait_until, write

from support.ranks import free_port
from truezero.compat import alias


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]


def test_ranks_get_the_alias_and_their_arguments_as_typed(tmp_path):
    (tmp_path / "code").mkdir()
    script = write(tmp_path / "code/my $script.py", REPORTER)
    done = run(tmp_path, "--num_gpus", 2, "--audit", "--fast", "--memory-budget", "90%", script, *AWKWARD_ARGUMENTS)
    assert done.returncode == 1 and "\n[truezero] --audit checked nothing" in done.stderr
    assert done.stderr.startswith("[truezero] warning: --fast had no effect")
    assert len(reports(tmp_path)) == 2
    for rank, seen in enumerate(reports(tmp_path)):
        assert seen["argv"] == [f"--local_rank={rank}", *AWKWARD_ARGUMENTS]
        assert seen["deepspeed"] == ["0.20.3+truezero", str(alias.SITE / "deepspeed/__init__.py")]
        assert (seen["name"], seen["path"], seen["torch_loaded"]) == ("__main__", str(script.parent), False)
        wanted = {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_SIZE": "2", "CROSS_RANK": "0", "TRUEZERO_AUDIT": "1"}
        assert wanted.items() <= seen["env"].items() and seen["env"]["TRUEZERO_MEMORY_BUDGET"] == "90%"
        assert seen["env"]["TRUEZERO_FAST"] == "1"


@pytest.mark.slow
def test_a_budget_that_no_engine_takes_up_fails_the_job(tmp_path):
    done = run(tmp_path, "--memory-budget", "90%", write(tmp_path / "plain.py", ""))
    assert done.returncode == 1 and "--memory-budget had no effect" in done.stderr


TRAINS_AND_LISTS_SOCKETS = """
    import psutil, torch, truezero
    engine = truezero.initialize(model=torch.nn.Linear(2, 2), config={"optimizer": {"type": "SGD"}})[0]
    engine.backward(engine(torch.ones(1, 2)).sum())
    engine.step()
    torch.distributed.new_group()
    for process in psutil.Process(), psutil.Process().parent():
        print(*(each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"), "")
"""


def test_an_audited_job_with_a_budget_succeeds_and_listens_only_on_the_loopback(tmp_path):
    script = write(tmp_path / "job.py", TRAINS_AND_LISTS_SOCKETS)
    done = run(tmp_path, "--audit", "--fast", "--memory-budget", "1GB", script, env={"GLOO_SOCKET_IFNAME": ""})
    assert done.returncode == 0 and "no effect" not in done.stderr, done.stderr
    assert set(done.stdout.split()) == {"127.0.0.1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["--standalone"],
        ["--rdzv-backend", "c10d", "--rdzv-endpoint", "localhost:0"],
        ["--master_addr", socket.gethostname()],
    ],
)
def test_torchruns_ways_to_meet_on_one_node_stay_on_the_loopback(tmp_path, options):
    done = run(tmp_path, *options, write(tmp_path / "job.py", TRAINS_AND_LISTS_SOCKETS))
    assert set(done.stdout.split()) == {"127.0.0.1"}, done.stderr


def test_the_first_real_error_is_shown_once_and_last(tmp_path):
    # Rank 0 notices the loss of rank 1 before rank 1's own error reaches the top.
    source = """
        import os, time
        if os.environ["RANK"] == "0":
            open("lost", "w").close()
            import atexit; atexit.register(time.sleep, 600)
            raise RuntimeError("[gloo] Connection closed by peer")
        if os.environ["RANK"] == "2":
            time.sleep(600)
        while not os.path.exists("lost"):
            time.sleep(0.01)
        time.sleep(0.2)
        raise KeyError("the " + "cause")
    """
    done = run(tmp_path, "--nproc-per-node", 3, write(tmp_path / "fails.py", source))
    assert done.returncode == 1
    assert done.stderr.startswith("[truezero] Rank 1 ") and done.stderr.endswith("KeyError: 'the cause'\n")
    assert done.stderr.count("Traceback") == 1 and "runpy" not in done.stderr


@pytest.mark.parametrize(
    "number", [signal.SIGINT, *(pytest.param(n, marks=pytest.mark.slow) for n in (signal.SIGTERM, signal.SIGKILL))]
)
def test_a_signal_ends_all_ranks(tmp_path, number):
    launcher = start(tmp_path, "--nproc-per-node", 2, write(tmp_path / "sleeps.py", SLEEPER))
    try:
        wait_until(lambda: len(list(tmp_path.glob("pid*"))) == 2)
        launcher.send_signal(number)
        errors = launcher.communicate(timeout=120)[1]
    finally:
        launcher.kill()
    wait_until(lambda: not any(is_running(path.read_text()) for path in tmp_path.glob("pid*")))
    if number != signal.SIGKILL:
        assert (launcher.returncode, errors) == (
            128 + number,
            f"[truezero] Stopped by {number.name}; all ranks have ended.\n",
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("sys.exit(3)", 3, "status 3"),
        ("sys.exit('no data')", 1, "no data"),
        ("os.kill(os.getpid(), 9)", 137, "signal 9"),
    ],
)
def test_a_rank_that_dies_is_blamed_not_its_peers(tmp_path, ending, status, words):
    source = f"""
        import os, sys, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            {ending}
        dist.barrier()
    """
    done = run(tmp_path, "--nproc-per-node", 2, write(tmp_path / "dies.py", source))
    assert done.returncode == status
    assert "[truezero] Rank 1" in done.stderr and done.stderr.count(words) == 1 and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("rendezvous", [[], ["--standalone", "--local-addr", "127.0.0.1"]])
def test_restart_shows_the_error_and_goes_on(tmp_path, rendezvous):
    source = """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1:
            raise OSError("only " + "once")
        dist.barrier()
        print("finished")
        dist.destroy_process_group()
    """
    done = run(tmp_path, *rendezvous, "--nproc-per-node", 2, "--max-restarts", 1, write(tmp_path / "flaky.py", source))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("finished") == 2 and "only once" in done.stderr


@pytest.mark.slow
def test_module_with_pinned_cores_and_logs(tmp_path):
    write(tmp_path / "reporter.py", REPORTER + "    print('hello')\n")
    done = run(tmp_path, "--module", "--bind_core_list", 0, "--enable_each_rank_log", "logs", "reporter", "x")
    assert (done.returncode, done.stdout) == (0, "")
    (seen,) = reports(tmp_path)
    assert (seen["argv"], seen["name"], seen["cores"]) == (["x"], "__main__", [0])
    assert [path.read_text() for path in tmp_path.glob("logs/**/stdout.log")] == ["hello\n"]


@pytest.mark.slow
def test_spawned_children_find_the_script_and_the_alias(tmp_path):
    source = """
        import importlib.metadata, multiprocessing
        def version():
            return importlib.metadata.version("deepspeed")
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(version))
    """
    assert run(tmp_path, write(tmp_path / "spawns.py", source)).stdout == "0.20.3+truezero\n"


@pytest.mark.slow
def test_a_program_that_is_not_python(tmp_path):
    done = run(tmp_path, "--no_python", "--num_gpus", 2, "echo", "$$")
    assert sorted(done.stdout.splitlines()) == ["--local_rank=0 $$", "--local_rank=1 $$"]


@pytest.mark.slow
def test_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run(tmp_path, "--master_port", taken.getsockname()[1], write(tmp_path / "empty.py", ""))
    assert done.returncode == 1 and "--master_port" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("style", ["torchrun", "deepspeed"])
def test_two_nodes_started_by_hand(tmp_path, style):
    script, port = write(tmp_path / "reporter.py", REPORTER), free_port()
    write(tmp_path / "hosts", "127.0.0.1 slots=2\nlocalhost slots=2\n")
    placement = ["--nnodes", 2, "--nproc-per-node", 2] if style == "torchrun" else ["--hostfile", "hosts", "--no_ssh"]
    nodes = [start(tmp_path, *placement, "--master_port", port, "--node_rank", rank, script) for rank in range(2)]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    assert [seen["env"]["CROSS_RANK"] + seen["env"]["LOCAL_RANK"] for seen in reports(tmp_path)] == [
        "00",
        "01",
        "10",
        "11",
    ]


@pytest.mark.slow
def test_two_nodes_restart_while_the_next_port_is_taken(tmp_path):
    source = """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
        raise SystemExit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """
    script = write(tmp_path / "flaky.py", source)
    with port_before_a_taken_one() as port:
        options = ["--nnodes", 2, "--master_port", port, "--max-restarts", 1, "--rdzv-conf", "timeout=inf"]
        nodes = [start(tmp_path, *options, "--node_rank", rank, script) for rank in range(2)]
        try:
            errors = [node.communicate(timeout=240)[1] for node in nodes]
        finally:
            for node in nodes:
                node.kill()
    assert [node.returncode for node in nodes] == [0, 0], errors


@contextlib.contextmanager
def port_before_a_taken_one():
    while True:
        port = int(free_port())
        try:
            taken = socket.create_server(("127.0.0.1", port + 1))
        except OSError:
            continue
        with taken:
            yield port
        return
