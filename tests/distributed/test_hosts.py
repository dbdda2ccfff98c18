"""Starting a job on several hosts."""

import os

import psutil
import pytest
import torch
import torch.distributed as dist

from support.hosts import on_two_hosts
from support.ranks import free_port, run_ranks
from support.training import Stack, config, parity
from truezero.cli import cluster
from truezero.core.runtime import runtime
from truezero.distributed import interfaces, loopback
from truezero.errors import CheckpointError


@pytest.mark.parametrize(
    ("env", "wanted"),
    [
        ({}, "slow0"),
        ({"NCCL_SOCKET_IFNAME": "fast"}, "fast0"),
        pytest.param({"NCCL_SOCKET_IFNAME": "^docker0,lo"}, "slow0", marks=pytest.mark.slow),
        pytest.param({"NCCL_SOCKET_IFNAME": "^slow"}, "fast0", marks=pytest.mark.slow),
        pytest.param({"NCCL_SOCKET_IFNAME": "slow", "GLOO_SOCKET_IFNAME": "fast0"}, "fast0", marks=pytest.mark.slow),
    ],
)
def test_hosts_whose_names_resolve_to_the_loopback_train(tmp_path, env, wanted):
    def main():
        import truezero

        truezero.init_distributed()
        parity(Stack, config(3))
        assert os.environ.get("GLOO_SOCKET_IFNAME") == env.get("GLOO_SOCKET_IFNAME")
        return max(
            (counters.bytes_sent, name) for name, counters in psutil.net_io_counters(True).items() if name != "lo"
        )

    assert [name for _, name in on_two_hosts(main, tmp_path, env)] == [wanted] * 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_that_no_launcher_has_started_listen_only_on_the_loopback(ranks):
    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    def main():
        import truezero

        del os.environ["LOCAL_WORLD_SIZE"]
        inherited = listening()
        truezero.initialize(model=Stack(), config=config(3))
        return {address.ip for address in listening() - inherited}, runtime.connect().interface

    env = {"MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": ""}
    assert run_ranks(main, ranks, env=env, connect=False) == [({"127.0.0.1"}, loopback.interface())] * ranks


@pytest.mark.parametrize(("given", "kept"), [("", loopback.interface()), ("ib0", "ib0")])
def test_nccl_is_kept_on_the_loopback_unless_told_otherwise(monkeypatch, given, kept):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", given)
    loopback.confine_nccl()
    assert os.environ["NCCL_SOCKET_IFNAME"] == kept


def test_the_control_channel_finds_its_way_when_the_script_has_started_another_back_end(tmp_path):
    def main():
        with interfaces.gloo_options("fast0"):  # Stands for NCCL, which finds its own way.
            dist.init_process_group(
                "gloo", f"tcp://{os.environ['MASTER_ADDR']}:29500", rank=int(os.environ["RANK"]), world_size=2
            )
        return runtime.all_gather_object("testing", runtime.connect().interface)

    assert on_two_hosts(main, tmp_path) == [["slow0"] * 2] * 2


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [
        ("", []),
        ("eth", ["eth1", "eth10"]),
        ("=eth1,ib0", ["eth1", "ib0"]),
        ("^eth", ["ib0"]),
        ("^=eth1", ["eth10", "ib0"]),
    ],
)
def test_the_syntax_of_nccls_variable(monkeypatch, setting, allowed):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", setting)
    assert list(filter(interfaces._nccl_allows, ["eth1", "eth10", "ib0"])) == allowed


@pytest.mark.slow
def test_the_control_channel_of_a_large_job_does_not_connect_all_pairs():
    def main():
        before = psutil.Process().num_fds()
        assert runtime.all_gather_object("testing", dist.get_rank()) == list(range(32))
        opened = psutil.Process().num_fds() - before
        members = [1, 4, 30]
        if dist.get_rank() in members:
            rows = torch.full((3, 1), dist.get_rank())
            runtime.world.control.exchange(rows, members, tag=1)()
            assert rows.flatten().tolist() == members
        return opened

    assert max(run_ranks(main, 32)) < 16


def test_the_check_shows_each_rank_and_tries_the_folder(tmp_path, capfd):
    on_two_hosts(lambda: cluster.check(tmp_path / "run"), tmp_path)
    lines = capfd.readouterr().out.splitlines()
    assert [line.split() for line in lines[1:3]] == [
        [str(rank), f"127.0.1.{rank + 1}", "cpu", "slow0", "10", "Gbit/s"] for rank in range(2)
    ]
    assert "GB/s" in lines[3] and lines[4] == f"All ranks share {tmp_path / 'run'}."
    assert not list((tmp_path / "run").iterdir())


def test_the_check_finds_a_folder_that_is_not_shared(tmp_path):
    def main():
        with pytest.raises(CheckpointError, match="ranks 0, 1 cannot see"):
            cluster.check(tmp_path / str(dist.get_rank()))

    run_ranks(main)
