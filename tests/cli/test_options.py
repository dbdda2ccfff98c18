import os

import pytest
import torch

from truezero import init_distributed
from truezero.cli.launch import failures, hosts, machine, node, options, ssh
from truezero.distributed import startup
from truezero.errors import UsageError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(hosts, "_DEFAULT_HOSTFILE", tmp_path / "default-hostfile")
    (tmp_path / "plain.py").write_text('# parser.add_argument("--local_rank")\n')
    (tmp_path / "native.py").write_text('parser.add_argument("--local_rank", type=int)\n')
    (tmp_path / "dashed.py").write_text('parser.add_argument("--local-rank", type=int)\n')
    (tmp_path / "package/inner").mkdir(parents=True)
    (tmp_path / "package/__init__.py").write_text("raise SystemExit('the launcher must not import this')")
    (tmp_path / "package/inner/__main__.py").write_text('parser.add_argument("--local_rank")\n')
    (tmp_path / "hosts").write_text("a slots=4\nb slots=2\nc slots=2\n")
    return tmp_path


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))


def parse(line):
    return options.parse(line.split())


@pytest.mark.parametrize(
    ("line", "passed"),
    [
        ("plain.py", None),
        ("--nproc-per-node 2 --master_port 1234 plain.py", None),
        ("--num_gpus 2 plain.py", "--local_rank"),
        ("--include=localhost:0 plain.py", "--local_rank"),
        ("--local_rank plain.py", "--local_rank"),
        ("native.py", "--local_rank"),
        ("--nproc_per_node=2 dashed.py", "--local-rank"),
        ("--module native", "--local_rank"),
        ("-m package.inner", "--local_rank"),
        ("-m plain", None),
        ("-m not_here", None),
        ("--num_gpus 2 --no_local_rank native.py", None),
        ("--local_rank --no_local_rank native.py", None),
    ],
)
def test_local_rank_goes_to_scripts_that_expect_it(line, passed):
    assert parse(line).local_rank_option == passed


def test_everything_after_the_script_is_the_scripts():
    args = parse("--nproc-per 3 --standalone -t 3 plain.py --log 1 --num 2 --help -- --audit")
    assert (args.nproc_per_node, args.standalone, args.audit) == ("3", True, False)
    assert args.training_script_args == ["--log", "1", "--num", "2", "--help", "--", "--audit"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("missing.py", "no script missing.py"),
        ("--no_python missing", "no program missing"),
        ("--module --no_python plain.py", "contradict"),
        ("--num_gpus 2 --nproc-per-node 3 plain.py", "contradicts"),
        ("-i a -e b plain.py", "contradict"),
        ("-i a --num_gpus 1 plain.py", "Leave out the counts"),
        ("--launcher slurm plain.py", "--launcher slurm is not supported"),
        ("--autotuning tune plain.py", "--autotuning is not supported"),
        ("--save_pid plain.py", "--save_pid is not supported"),
        ("--master_port 70000 plain.py", "not a port"),
        ("--num_nodes 2 plain.py", "--hostfile"),
        ("-H nowhere plain.py", "Cannot read nowhere"),
        ("-H hosts --nnodes 2 plain.py", "already names the nodes"),
        ("-H hosts --num_nodes 4 plain.py", "names only 3"),
        ("-H hosts -i d plain.py", "the hosts are: a, b, c"),
        ("-H hosts -i b:2 plain.py", "b has: 0,1"),
        ("-H hosts -e a@b@c plain.py", "leaves nothing"),
    ],
)
def test_refusals(line, words):
    with pytest.raises(UsageError, match=words):
        hosts.choose(parse(line))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--nproc-per-node 0 plain.py", "at least 1"),
        ("--nproc-per-node many plain.py", "many"),
        ("--nnodes two plain.py", "neither a number"),
        ("--nnodes 2 --node_rank 2 plain.py", "numbered 0 to 1"),
    ],
)
def test_refusals_on_the_node(line, words):
    with pytest.raises(UsageError, match=words):
        node.launch(parse(line), None)


@pytest.mark.parametrize(
    ("line", "chosen"),
    [
        ("", {"a": "0123", "b": "01", "c": "01"}),
        ("--num_nodes 2", {"a": "0123", "b": "01"}),
        ("-i c@a:3,1", {"a": "13", "c": "01"}),
        ("-e a:0@b", {"a": "123", "c": "01"}),
    ],
)
def test_filters(line, chosen):
    cluster = hosts.choose(parse(f"-H hosts {line} plain.py"))
    assert list(cluster.items()) == [(host, list(devices)) for host, devices in chosen.items()]


def test_no_ssh_takes_its_own_row():
    args = parse("-H hosts --no_ssh --node_rank 1 plain.py")
    placed, devices = hosts.place_by_hand(args, hosts.choose(args))
    assert (placed.nnodes, placed.node_rank, placed.nproc_per_node, placed.master_addr) == ("3", 1, "2", "a")
    assert devices is None
    args = parse("-H hosts --no_ssh plain.py")
    with pytest.raises(UsageError, match="needs --node_rank"):
        hosts.place_by_hand(args, hosts.choose(args))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_hostfile_as_people_save_it(folder, encoding):
    text = "# the cluster\r\n\r\n  node-1.lan\tslots=2  # fast\r\nme@10.0.0.2 slots = 1 max_slots=4"
    (folder / "hosts").write_bytes(text.encode(encoding))
    assert hosts.read_hostfile(folder / "hosts") == {"node-1.lan": ["0", "1"], "me@10.0.0.2": ["0"]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a slots=1\nb\n", "line 2"),
        ("a slots=0", "line 1"),
        pytest.param("a slots=" + "9" * 5000, "slots is 9999", id="absurd"),
        pytest.param("".join(f"n{i} slots=4096\n" for i in range(300)), "line 257", id="absurd_in_all"),
        ("-v slots=1", "line 1"),
        ("a slots=1\na slots=2", "twice"),
        ("# nothing", "names no host"),
    ],
)
def test_bad_hostfiles(folder, text, words):
    (folder / "hosts").write_text(text)
    with pytest.raises(UsageError, match=words):
        hosts.read_hostfile(folder / "hosts")


def test_one_rank_per_visible_gpu(four_gpus):
    assert node._count_ranks(parse("plain.py"), None) == 4
    assert node._count_ranks(parse("--num_gpus 2 plain.py"), None) == 2
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5,6,7"
    with pytest.raises(UsageError, match="shows only 4"):
        node._count_ranks(parse("--num_gpus 5 plain.py"), None)


@pytest.mark.parametrize(("ranks", "backend"), [(4, "nccl"), (5, "gloo")])
def test_ranks_that_share_a_gpu_use_gloo(four_gpus, monkeypatch, tmp_path, ranks, backend):
    chosen = []
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, **options: chosen.append(backend))
    monkeypatch.setattr(startup, "current_device", lambda: torch.device("cpu"))
    node._set_environment(parse(f"--nproc-per-node {ranks} plain.py"), ranks, tmp_path)
    init_distributed("nccl")
    assert chosen == [backend]


@pytest.mark.parametrize("line", ["--include localhost:7,5", "--exclude localhost:4,6"])
def test_picked_gpus_become_the_visible_ones(four_gpus, line):
    args = parse(f"{line} plain.py")
    assert node._count_ranks(args, hosts.local_devices(args)) == 2
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "5,7"


def test_a_hidden_gpu_cannot_be_picked(four_gpus):
    with pytest.raises(UsageError, match="localhost has: 4,5,6,7"):
        hosts.local_devices(parse("--include localhost:0 plain.py"))


def test_cores_are_shared_out(monkeypatch):
    monkeypatch.setattr(machine, "allowed_cores", lambda: list(range(8)))
    assert machine.share_out_cores(None, 3) == [[0, 1], [2, 3], [4, 5]]
    assert machine.share_out_cores("1,4-6", 2) == [[1, 4], [5, 6]]
    for core_list, words in [("1-x", "not a list"), ("7-8", "core 8"), ("3", "cannot be shared")]:
        with pytest.raises(UsageError, match=words):
            machine.share_out_cores(core_list, 2)


@pytest.mark.parametrize(("before", "after"), [({}, "4"), ({"OMP_NUM_THREADS": "7"}, "7")])
def test_threads_are_divided_unless_set(folder, monkeypatch, before, after):
    monkeypatch.setattr(os, "environ", dict(before))
    monkeypatch.setattr(node, "usable_cores", lambda: 12)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    node._set_environment(parse("plain.py"), 3, folder)
    assert os.environ["OMP_NUM_THREADS"] == after


def test_environment_file(folder, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("PRIVATE", "1")
    (folder / ".deepspeed_env").write_text('# note\nA=b=c\nexport B="two words"\n\n')
    forwarded = ssh.forwarded_environment()
    assert (forwarded["A"], forwarded["B"], forwarded["NCCL_DEBUG"]) == ("b=c", "two words", "INFO")
    assert "PRIVATE" not in forwarded
    (folder / ".deepspeed_env").write_text("A=1\nB\n")
    with pytest.raises(UsageError, match="line 2"):
        ssh.forwarded_environment()


def test_a_killed_rank_outranks_the_ranks_that_miss_it(folder):
    record = '{"rank": 0, "host": "a", "time": 1, "error": "RuntimeError: Connection closed by peer", "traceback": ""}'
    (folder / "0.json").write_text(record)
    ends = [failures.unexplained(1, "a", -15, 0), *failures.recorded(folder).values()]
    assert "Rank 0" in failures.first(ends).message
    cause = failures.first([*ends, failures.unexplained(2, "a", -9, 5)])
    assert "Rank 2" in cause.message and "out of memory" in cause.message and cause.status == 137


def test_an_endless_hostfile_is_refused(folder):
    os.truncate(folder / "hosts", 17 << 20)
    with pytest.raises(UsageError, match="is over 16 MB"):
        hosts.read_hostfile(folder / "hosts")


@pytest.mark.parametrize("path", ["a\0b", "a\ud800", "a" * 300], ids=["nul", "surrogate", "long"])
@pytest.mark.parametrize("option", ["--hostfile", "--log_dir", "--venv_script", "--enable_each_rank_log"])
def test_an_unusable_path_is_refused(option, path):
    with pytest.raises(UsageError, match=f"{option} is .*which has a"):
        options.parse([option, path, "plain.py"])


@pytest.mark.parametrize(
    "option",
    ["--monitor-interval=nan", "--monitor-interval=1e10", "--rdzv-conf=timeout=nan", "--rdzv-conf=read_timeout=0"],
)
def test_a_bad_timeout_is_refused(option):
    with pytest.raises(UsageError, match=option.partition("=")[0]):
        parse(f"{option} plain.py")


def test_huge_timeouts_mean_never():
    args = parse("--rdzv-conf timeout=inf,is_host=1,join_timeout=1e10,read_timeout=5 plain.py")
    assert args.rdzv_conf == "timeout=1000000000,is_host=1,join_timeout=1000000000,read_timeout=5"
