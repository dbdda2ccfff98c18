"""Draws whole scripts from a seed, and runs each beside a plain model.

`SCRIPT_SECONDS=3600 pytest -m slow -s -k for_a_while` keeps drawing for an hour. `SCRIPT_SEED` sets the first seed, so
a failure, which names its seed, can be run again.
"""

import itertools
import os
import random
import shutil
import time

import pytest
import torch.distributed as dist

from scripts.actions import Script
from support.ranks import run_ranks

# With how often each is drawn.
ACTIONS = {"train": 10, "write": 5, "edit_gradient": 3, "edit_state": 2, "evaluate": 2, "read_alone": 1, "interrupt": 2}
ACTIONS |= {"save": 1, "load": 1, "preempt": 1, "fail_in_update": 1, "compare": 4}


def run_script(seed, folder, subgroups):
    script = Script(draw := random.Random(seed), folder, subgroups)
    try:
        for action in [*draw.choices(list(ACTIONS), list(ACTIONS.values()), k=30), "train", "train", "compare"]:
            script.done.append(action)
            getattr(script, action)()
    except BaseException as error:
        error.add_note(f"Seed {seed} on {dist.get_world_size()} ranks: {script}\n{' '.join(script.done)}")
        raise
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)


def explore(folder, ranks, seeds):
    def run():
        subgroups = [(members, dist.new_group(members)) for members in ([0, 1], [1, 2], [0, ranks - 1])]
        for seed in seeds:
            run_script(seed, folder / str(seed), subgroups)

    run_ranks(run, ranks, per_node=2 if ranks == 4 else None, seconds=900, env={"TRUEZERO_RANK_TIMEOUT": "120"})


@pytest.mark.parametrize(("ranks", "seeds"), [(3, range(4)), (4, range(4, 6))])
def test_drawn_scripts_equal_the_plain_model(tmp_path, ranks, seeds):
    explore(tmp_path, ranks, seeds)


@pytest.mark.slow
def test_drawn_scripts_for_a_while(tmp_path):
    deadline, first = (
        time.monotonic() + float(os.environ.get("SCRIPT_SECONDS", 30)),
        int(os.environ.get("SCRIPT_SEED", 100)),
    )
    for seed in itertools.count(first):
        if seed == first or seed % 10 == 0:
            explore(tmp_path, 4 if seed // 10 % 3 == 0 else 3, range(seed, seed // 10 * 10 + 10))
            print(f"seeds {first} to {seed // 10 * 10 + 9} hold", flush=True)
            if time.monotonic() > deadline:
                return
