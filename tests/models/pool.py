"""Runs a test's body on ranks that stay alive between tests, since starting them costs more than most tests.

Ranks that have failed a test are replaced, so a failure does not spread.
"""

import faulthandler
import functools
import gc
import inspect
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

from support.training import TRANSPORTS

_SECONDS = 180
_bodies = []
_pools = {}


def _serve(connection, store, rank, ranks):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    try:
        gc.freeze()  # Collections then skip all that the imports left behind.
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
        while True:
            index, transport, arguments = connection.recv()
            os.environ.update(TRANSPORTS[transport])
            faulthandler.dump_traceback_later(_SECONDS - 1)
            _bodies[index](**arguments)
            dist.barrier()  # No rank may have returned while another still needs it.
            faulthandler.cancel_dump_traceback_later()
            connection.send(None)
    except BaseException:
        connection.send(f"rank {rank}: {traceback.format_exc()}")
    finally:
        os._exit(0)


class _Pool:
    def __init__(self, ranks):
        self._folder = tempfile.TemporaryDirectory()
        self._connections, self._workers = [], []
        fork = multiprocessing.get_context("fork")
        for rank in range(ranks):
            ours, theirs = fork.Pipe()
            worker = fork.Process(target=_serve, args=(theirs, f"{self._folder.name}/store", rank, ranks), daemon=True)
            worker.start()
            theirs.close()
            self._connections.append(ours)
            self._workers.append(worker)

    def run(self, *job):
        pending = list(self._connections)
        for connection in pending:
            connection.send(job)
        while pending:
            ready = multiprocessing.connection.wait(pending, _SECONDS)
            assert ready, f"the ranks did not end within {_SECONDS} s"
            if failures := [failure for connection in ready if (failure := connection.recv())]:
                raise AssertionError("\n".join(failures))
            pending = [connection for connection in pending if connection not in ready]

    def close(self):
        for worker in self._workers:
            worker.kill()
            worker.join()
        self._folder.cleanup()


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def remote(body):
    """Gives a function `(ranks, transport, **arguments)` that runs `body(**arguments)` on every rank."""
    index = len(_bodies)
    _bodies.append(body)

    def run(ranks, transport, **arguments):
        if ranks not in _pools:
            _pools[ranks] = _Pool(ranks)
        try:
            _pools[ranks].run(index, transport, arguments)
        except BaseException:
            _pools.pop(ranks).close()
            raise

    return run


def on_gloo(body, ranks=2):
    """The test runs on each rank, on the path that GPUs take."""
    run = remote(body)
    return functools.wraps(body)(lambda **arguments: run(ranks, "gloo", **arguments))


def everywhere(body, ranks=2):
    """The test runs on each rank, with each `stage` and on both transports."""
    run = remote(body)

    @functools.wraps(body)
    def test(transport, **arguments):
        run(ranks, transport, **arguments)

    parameters = [*inspect.signature(body).parameters, "transport"]
    test.__signature__ = inspect.Signature([inspect.Parameter(p, inspect.Parameter.KEYWORD_ONLY) for p in parameters])
    usual, further = [(3, "gloo"), (2, "shared")], [(0, "gloo"), (1, "gloo"), (2, "gloo"), (3, "shared")]
    placements = [*usual, *(pytest.param(*placement, marks=pytest.mark.slow) for placement in further)]
    return pytest.mark.parametrize(("stage", "transport"), placements)(test)


everywhere_on_three = functools.partial(everywhere, ranks=3)
