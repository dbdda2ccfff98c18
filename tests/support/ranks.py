"""Runs a function on several ranks, forked from the test process so that torch is imported only once."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(function, folder, rank, ranks, per_node, env, connect):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), **env)
    os.environ.update(LOCAL_RANK=str(rank % per_node), LOCAL_WORLD_SIZE=str(per_node))
    code = 1
    try:
        gc.freeze()  # A collection would touch, and so copy, every page that the test process has.
        counters.clear()  # Whatever the test process has compiled is not this rank's.
        torch.set_num_threads(1)
        if connect:
            dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
        (folder / f"result{rank}").write_bytes(pickle.dumps(function()))
        code = 0
        # Leaving early would cut off a rank that is still receiving.
        while len(list(folder.glob("result*"))) < ranks and not (folder / "died").exists():
            time.sleep(0.005)
    except BaseException:
        (folder / f"error{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def run_ranks(function, ranks=2, *, seconds=180, per_node=None, env=None, may_die=False, connect=True):
    """Call `function()` on each rank and return the results in rank order. A failure on any rank fails the test.

    `per_node` makes the ranks believe that they sit on several nodes. With `may_die`, a rank that is killed or
    exits by itself gives `None`. Without `connect`, starting the process group is left to `function`.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sys.stdout.flush()
        fork = multiprocessing.get_context("fork")
        workers = [
            fork.Process(target=_rank_main, args=(function, folder, rank, ranks, per_node or ranks, env or {}, connect))
            for rank in range(ranks)
        ]
        for worker in workers:
            worker.start()
        try:
            _wait(workers, folder, seconds, may_die)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        results = [folder / f"result{rank}" for rank in range(ranks)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in results]


def _wait(workers, folder, seconds, may_die):
    deadline = time.monotonic() + seconds
    while True:
        alive = [worker.sentinel for worker in workers if worker.is_alive()]
        if errors := sorted(folder.glob("error*"), key=lambda path: path.stat().st_mtime_ns):
            time.sleep(0.1)
            raise AssertionError(errors[0].read_text())
        for rank, worker in enumerate(workers):
            if worker.exitcode is not None and not (folder / f"result{rank}").exists():
                assert may_die or (folder / f"error{rank}").exists(), f"rank {rank} died with code {worker.exitcode}"
                (folder / "died").touch()
        if not alive:
            return
        assert time.monotonic() < deadline, f"the ranks did not end within {seconds} s"
        multiprocessing.connection.wait(alive, 0.1)
