"""Ranks that train on a device and stay alive between tests, since starting them costs more than most tests.

They cannot be forked from pytest's process: autograd has counted its devices there, and CUDA does not survive a fork.
Ranks on cards each start a new interpreter. Others are forked from a server that has only imported modules.
"""

import contextlib
import faulthandler
import gc
import importlib
import inspect
import itertools
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import simulator
from device import delays, internals

# A rank that hangs for this long prints its stack and exits.
_SECONDS = 120
_PRELOADED = ["torch._dynamo", "pytest", "support.training", "device.pool"]


class RankFailure(AssertionError):
    """A rank raised, raced or died."""


@dataclass(frozen=True)
class Launch:
    """`device` is "sim", "cuda" or "cpu". All ranks run on this machine, and are told that they are on `nodes`."""

    device: str
    backend: str
    ranks: int
    nodes: int = 1

    def environment(self, rank):
        # truezero takes its card from LOCAL_RANK, and the size of a node from LOCAL_WORLD_SIZE.
        card = 0 if self.device == "cuda" and self.backend == "gloo" else rank
        local = {"LOCAL_RANK": str(card), "LOCAL_WORLD_SIZE": str(self.ranks // self.nodes)}
        return local | {"RANK": str(rank), "WORLD_SIZE": str(self.ranks), "DS_ACCELERATOR": self.device}


@dataclass(frozen=True)
class Job:
    """A function at the top of a module in this folder. It travels by name, because its decorator holds that name."""

    module: str
    name: str
    arguments: dict
    delayed: bool

    def run(self):
        inspect.unwrap(getattr(importlib.import_module(f"device.{self.module}"), self.name))(**self.arguments)


class Pool:
    """The ranks of one launch. After a failure they may be in the middle of a collective, and must be closed."""

    def __init__(self, launch, start_method=None):
        """A process that has run no backward pass may choose "fork"."""
        self._folder = tempfile.TemporaryDirectory()
        self._connections, self._workers = [], []
        context = multiprocessing.get_context(start_method or ("spawn" if launch.device == "cuda" else "forkserver"))
        context.set_forkserver_preload(_PRELOADED + ["support.experts"] * (launch.device == "cpu"))
        inherited = visible_cards() if launch.device == "cuda" else dict(os.environ)
        inherited["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        for rank in range(launch.ranks):
            ours, theirs = context.Pipe()
            worker = context.Process(target=_serve, args=(theirs, launch, rank, self._folder.name))
            with mock.patch.dict(os.environ, inherited, clear=True):
                worker.start()
            theirs.close()
            self._connections.append(ours)
            self._workers.append(worker)

    def run(self, job):
        pending = list(self._connections)
        for connection in pending:
            connection.send(job)
        while pending:
            ready = multiprocessing.connection.wait(pending, 2 * _SECONDS)
            if not ready:
                raise RankFailure(f"The ranks did not answer within {2 * _SECONDS} s.")
            if failures := [failure for connection in ready if (failure := self._answer(connection))]:
                raise RankFailure("\n".join(failures))
            pending = [connection for connection in pending if connection not in ready]

    def close(self):
        for worker, connection in zip(self._workers, self._connections, strict=True):
            worker.kill()
            worker.join()
            connection.close()
        self._folder.cleanup()

    def _answer(self, connection):
        try:
            return connection.recv()
        except (EOFError, ConnectionError):
            return f"rank {self._connections.index(connection)} crashed or hung. Its stack is in the captured stderr."


class Devices:
    """Keeps a pool for each launch in use. `launcher(ranks, nodes)` gives the launch for what a test asks for."""

    def __init__(self, launcher):
        self._launcher, self._pools = launcher, {}

    def run(self, body, arguments=None, *, ranks=2, nodes=1, delayed=True):
        """Call `body(**arguments)` on every rank. An error or a race on any rank raises `RankFailure`."""
        launch = self._launcher(ranks, nodes)
        if launch not in self._pools:
            self._pools[launch] = Pool(launch)
        try:
            self._pools[launch].run(Job(Path(inspect.getfile(body)).stem, body.__name__, arguments or {}, delayed))
        except BaseException:
            self._pools.pop(launch).close()
            raise

    def close(self):
        while self._pools:
            self._pools.popitem()[1].close()


def visible_cards():
    """The environment from before tests/conftest.py hid the cards."""
    cards = os.environ["HIDDEN_CUDA_DEVICES"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": cards, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    if cards == "all":
        del environment["CUDA_VISIBLE_DEVICES"]
    return environment


def _serve(connection, launch, rank, folder):
    """A rank's whole life. It answers each job with None, or with a failure after which it waits to be killed."""
    faulthandler.enable()
    try:
        _join(launch, rank, folder)
        # Each run gets an empty working folder, the same on all ranks.
        working_folders = (Path(folder, f"run{number}") for number in itertools.count())
        while True:
            job = connection.recv()
            faulthandler.dump_traceback_later(_SECONDS, exit=True)
            for timing in delays.timings(launch.device == "cuda" and job.delayed):
                (working := next(working_folders)).mkdir(exist_ok=True)
                with contextlib.chdir(working), timing():
                    job.run()
                _finish(launch)
            faulthandler.cancel_dump_traceback_later()
            connection.send(None)
    except EOFError:
        pass
    except BaseException:
        races = simulator.faults() if "torch.sim" in sys.modules else []
        connection.send("\n".join([f"rank {rank}: {traceback.format_exc()}", *races]))
        connection.poll(_SECONDS)  # Leaving would make the other ranks fail too, and perhaps be heard first.
    finally:
        os._exit(0)


def _join(launch, rank, folder):
    os.environ.update(launch.environment(rank))
    gc.freeze()  # Collections then skip all that the imports left behind.
    # A lock of any other start method has a name, which a killed rank would leave behind with a warning.
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if launch.device == "sim":
        simulator.install()
    else:
        torch.use_deterministic_algorithms(True, warn_only=True)  # Fills new buffers with NaN, as the simulator does.
    if launch.device != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    internals.open_groups_of_one(launch.ranks == 1 and launch.backend != "gloo")
    dist.init_process_group(launch.backend, f"file://{folder}/store", world_size=launch.ranks, rank=rank)


def _finish(launch):
    if launch.device != "cpu":
        torch.accelerator.synchronize()  # Uploads still in flight are checked as they complete.
    if launch.device == "sim" and (races := simulator.faults()):
        raise AssertionError("\n".join(races))
    dist.barrier()
