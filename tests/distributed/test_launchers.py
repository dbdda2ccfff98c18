"""Ranks that MPI or Slurm has started."""

import os
import sys
import types
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import torch.distributed as dist

import truezero
from support.ranks import free_port, run_ranks
from support.training import Stack, config, parity
from truezero.cli.launch import node, options
from truezero.distributed.launchers import adopt_launcher
from truezero.errors import ConfigError

SRUN = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1", "SLURM_STEP_NODELIST": "gpu[07-08]"}
HYDRA = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"}
# `mpirun` inside an allocation starts one helper on each node with `srun`.
HELPER = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0", "SLURM_STEP_NODELIST": "gpu[07-08]"}
MASTER = {"MASTER_ADDR": "gpu07"}


def adopted(variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        adopt_launcher()
        return dict(os.environ)


@pytest.mark.parametrize(
    "variables",
    [
        SRUN,
        SRUN | {"PMI_RANK": "5", "PMI_SIZE": "8"},
        HYDRA | MASTER,
        HYDRA | HELPER | MASTER,
        {f"MV2_COMM_WORLD_{name}": value for name, value in (("RANK", "5"), ("SIZE", "8"), ("LOCAL_RANK", "1"))}
        | MASTER,
        {f"OMPI_COMM_WORLD_{name}": value for name, value in (("RANK", "5"), ("SIZE", "8"), ("LOCAL_RANK", "1"))}
        | MASTER,
    ],
)
def test_each_launchers_variables(variables):
    assert {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", **MASTER}.items() <= adopted(variables).items()


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a1", "a1"), ("a1,b2", "a1"), ("a[001,5-9],b[1-2]", "a001"), ("r[1-2]-n[03-04].ib,z", "r1-n03.ib")],
)
def test_the_master_is_slurms_first_node(nodes, first):
    assert adopted(SRUN | {"SLURM_STEP_NODELIST": nodes})["MASTER_ADDR"] == first


def test_a_slurm_step_on_one_node_meets_on_the_loopback():
    variables = adopted(SRUN | {"SLURM_STEP_NUM_NODES": "1"})
    assert (variables["MASTER_ADDR"], variables["LOCAL_WORLD_SIZE"]) == ("127.0.0.1", "8")


def test_jobs_and_steps_that_share_a_node_meet_on_different_ports():
    jobs = [{"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)} for job in (7000, 7001) for step in (0, 1)]
    assert len({adopted(SRUN | job)["MASTER_PORT"] for job in jobs}) == 4
    assert adopted(SRUN | {"MASTER_PORT": "1234"})["MASTER_PORT"] == "1234"
    assert "MASTER_PORT" not in adopted(SRUN | MASTER)


def test_mpi4py_finds_the_master(monkeypatch):
    world = types.SimpleNamespace(bcast=lambda value, root: "gpu07")
    monkeypatch.setitem(sys.modules, "mpi4py", types.SimpleNamespace(__spec__=ModuleSpec("mpi4py", None)))
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", types.SimpleNamespace(COMM_WORLD=world))
    assert adopted(HYDRA)["MASTER_ADDR"] == "gpu07"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (HYDRA | HELPER, "Set MASTER_ADDR"),
        ({"PMI_RANK": "5", "PMI_SIZE": "8"} | MASTER, "Set LOCAL_RANK"),
        (HYDRA | {"PMI_SIZE": "many"}, "PMI_SIZE is 'many'"),
    ],
)
def test_ranks_that_cannot_find_their_place_do_not_train_alone(variables, message):
    with pytest.raises(ConfigError, match=message):
        adopted(variables)


@pytest.mark.parametrize("variables", [{"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, {"PMI_RANK": "0", "PMI_SIZE": "1"}])
def test_a_single_process_stays_one(variables):
    assert adopted(variables) == variables


def test_ranks_under_mpich_train_together():
    def main():
        rank = os.environ["RANK"]
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        os.environ.update(PMI_RANK=rank, PMI_SIZE="2", MPI_LOCALRANKID=rank, MPI_LOCALNRANKS="2")
        truezero.init_distributed()
        parity(Stack, config(3))
        return dist.get_world_size()

    assert run_ranks(main, env={"MASTER_PORT": str(free_port())}, connect=False) == [2, 2]


@pytest.mark.parametrize(("nodes", "place"), [("2", (1, "gpu07")), ("1", (0, "127.0.0.1"))])
def test_launchers_under_srun_find_each_other(nodes, place):
    with mock.patch.dict(os.environ, HELPER):
        node._fill_in_rendezvous(args := options.parse(["--nnodes", nodes, __file__]))
    assert (args.node_rank, args.master_addr) == place
