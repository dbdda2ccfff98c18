"""Draws whole scripts from seeds, and runs each beside a plain model. From the repository's root:

    PYTHONPATH=tests python -m scripts.explore --device sim --minutes 30

A failure names its seed, and `--seed N --scripts 1` runs that script again.
"""

import argparse
import gc
import itertools
import logging
import os
import random
import shutil
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

# Set before torch loads: ranks are forked, and a forked thread pool hangs.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch.distributed as dist

from device.pool import Launch, Pool, RankFailure
from scripts.actions import Script
from scripts.language_actions import LanguageScript, import_what_scripts_need
from simulator import build


def run_script(kind, seed, folder):
    """On a rank."""
    script = kind(draw := random.Random(seed), folder)
    try:
        for action in ["start", *draw.choices(kind.ACTIONS, k=kind.LENGTH), *kind.ENDING, "close"]:
            script.done.append(action)
            getattr(script, action)()
    except BaseException as error:
        error.add_note(f"Seed {seed} on {dist.get_world_size()} ranks: {script}\n{' '.join(script.done)}")
        raise
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)


class Job(NamedTuple):
    kind: type
    seed: int
    delayed: bool = False

    def run(self):
        run_script(self.kind, self.seed, Path("script").absolute())
        gc.collect()


def explore(device, seeds, seconds):
    """Returns the seeds that have failed. On CPU every fifth is a `Script`, which edits weights and sends signals."""
    pools, failed, deadline, count = {}, [], time.monotonic() + seconds, 0
    for count, seed in enumerate(seeds, 1):
        kind = Script if device == "cpu" and seed % 5 == 0 else LanguageScript
        ranks = random.Random(f"ranks {seed}").choice([3, 3, 4] if kind is Script else [2, 2, 2, 2, 3, 4])
        launch = Launch(device, "simccl" if device == "sim" else "gloo", ranks, nodes=2 if ranks == 4 else 1)
        try:
            pools[launch] = pools.get(launch) or Pool(launch, "fork")
            pools[launch].run(Job(kind, seed))
        except RankFailure as failure:
            pools.pop(launch).close()
            failed.append(seed)
            print(f"FAILED: --device {device} --seed {seed} --scripts 1\n{failure}", flush=True)
        if count % 50 == 0:
            print(f"{count} scripts so far, {len(failed)} failed", flush=True)
        if time.monotonic() > deadline:
            break
    for pool in pools.values():
        pool.close()
    print(f"{count} scripts ran on {device}, up to seed {seed}. Failed: {failed or 'none'}")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "sim"], default="cpu", help="sim is the simulated accelerator")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--scripts", type=int, help="stop after this many")
    options = parser.parse_args()
    if sys.platform == "linux":  # As in conftest.py: gloo's threads would spin.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["TRUEZERO_LOG_LEVEL"] = "error"
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if options.device == "sim":
        build.library()
    import_what_scripts_need()
    seeds = itertools.islice(itertools.count(options.seed), options.scripts)
    return bool(explore(options.device, seeds, 60 * options.minutes))


if __name__ == "__main__":
    sys.exit(main())
