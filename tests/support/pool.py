"""Runs a test's body on ranks that stay alive between tests, since starting them costs more than most tests.

Ranks are forked when a test file first needs them, and end with that file. Ranks that have failed a test are replaced,
so a failure does not spread. A test's arguments are pickled, so it picks a lambda by a key.

A test needs ranks of its own, from `run_ranks`, if it patches global state, changes the environment or a resource
limit, kills a rank, or reads what the ranks print.
"""

import faulthandler
import functools
import gc
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

_SECONDS = 180
_bodies = []
_pools = {}


def _serve(connection, store, rank, ranks, per_node, env):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), **env)
    os.environ.update(LOCAL_RANK=str(rank % per_node), LOCAL_WORLD_SIZE=str(per_node))
    try:
        gc.freeze()  # Collections then skip all that the imports left behind.
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
        while True:
            index, arguments = connection.recv()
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
    def __init__(self, ranks, per_node, env):
        self._folder = tempfile.TemporaryDirectory()
        self._connections, self._workers = [], []
        fork, store = multiprocessing.get_context("fork"), f"{self._folder.name}/store"
        for rank in range(ranks):
            ours, theirs = fork.Pipe()
            worker = fork.Process(target=_serve, args=(theirs, store, rank, ranks, per_node, env), daemon=True)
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
    """Gives a function `(arguments, ranks, per_node, env)` that runs `body(**arguments)` on every rank."""
    index = len(_bodies)
    _bodies.append(body)

    def run(arguments, ranks=2, per_node=None, env=None):
        per_node, env = per_node or ranks, env or {}
        key = ranks, per_node, *env.items()
        if key not in _pools:
            _pools[key] = _Pool(ranks, per_node, env)
        try:
            _pools[key].run(index, arguments)
        except BaseException:
            _pools.pop(key).close()
            raise

    return run


def pooled(body=None, **layout):
    """The test runs on each rank: on two, unless `ranks`, `per_node` or `env` are given.

    They mean what they do for `run_ranks`, and may also be parameters of the test.
    """
    if body is None:
        return functools.partial(pooled, **layout)
    run = remote(body)

    @functools.wraps(body)
    def test(**arguments):
        run(arguments, **layout | {name: arguments[name] for name in ("ranks", "per_node", "env") if name in arguments})

    return test


def everywhere(body, ranks=2):
    """The test runs on each rank, with each `stage`. `make test` takes stages 3 and 2."""
    stages = [3, 2, *(pytest.param(stage, marks=pytest.mark.slow) for stage in (0, 1))]
    return pytest.mark.parametrize("stage", stages)(pooled(body, ranks=ranks))


everywhere_on_three = functools.partial(everywhere, ranks=3)
