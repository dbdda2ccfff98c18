"""Too little memory, and too little disk."""

import contextlib
import os
import re
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import truezero
from support.ranks import run_ranks
from support.training import (
    Stack,
    adamw,
    close,
    config,
    on_ranks,
    same_weights,
    seeded,
    squared,
    start,
    train,
    train_plain,
    trainable,
)
from truezero.core.disk import DiskTier
from truezero.core.storage import fetch
from truezero.errors import OffloadError


def on_disk(folder, **zero):
    block = {"device": "nvme", "nvme_path": str(folder)}
    return config(3, offload_optimizer=block, offload_param=block, **zero)


def status(key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.slow
def test_state_of_three_times_the_memory_cap_trains(tmp_path):
    """The cap is on the address space, which also counts mapped files, beyond what the process has when it starts."""
    width, depth, cap = 512, 48, 64 * 2**20
    assert 16 * depth * width**2 >= 3 * cap
    settings = on_disk(tmp_path, stage3_max_live_parameters=0, reduce_bucket_size=1)

    def deep():
        return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(depth)))

    def capped(settings):
        train(start(nn.Linear(width, width), settings, adamw), range(1))  # Loads libraries, and starts threads.
        resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + cap, resource.RLIM_INFINITY))
        Path("/proc/self/clear_refs").write_text("5")
        resident = status("VmRSS")
        with truezero.zero.Init(config_dict_or_path=settings):
            model = seeded(deep)
        return train(start(model, settings, adamw), range(3)), status("VmHWM") - resident

    def plain():
        model = seeded(deep)
        return train_plain(model, adamw(model), range(3))

    [(losses, growth)] = run_ranks(lambda: capped(settings), 1)
    assert growth < cap
    close(losses, run_ranks(plain, 1)[0], 1e-4)
    with pytest.raises(AssertionError, match=r"(?i)allocate memory|MemoryError|bad_alloc"):
        run_ranks(lambda: capped(config(3)), 1)


@contextlib.contextmanager
def disk_full_on_rank_1(room=0):
    """The kernel refuses to grow any file beyond `room` bytes."""
    start(Stack(), config(3))  # Opens the process groups, whose store is a file too.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def no_room(folder):
    return pytest.raises(OffloadError, match=f"Cannot offload .* to {re.escape(str(folder))}.*Free some room")


@pytest.mark.parametrize("room", [0, 40_000], ids=["for the weights", "for the optimizer"])
def test_a_full_disk_stops_initialize_and_the_model_is_still_good(room, tmp_path):
    def run():
        model, plain = seeded(Stack), seeded(Stack)
        with disk_full_on_rank_1(room), no_room(tmp_path):
            start(model, on_disk(tmp_path), adamw)
        same_weights(model, plain, tolerance=0)
        close(train(start(model, on_disk(tmp_path), adamw), range(2)), train_plain(plain, adamw(plain), range(2)))
        same_weights(model, plain)

    on_ranks(run)


def test_a_full_disk_stops_building_under_init(tmp_path):
    def run():
        with disk_full_on_rank_1(10_000), no_room(tmp_path), truezero.zero.Init(config=on_disk(tmp_path)):
            Stack()

    on_ranks(run)


def test_a_disk_that_fills_up_later_stops_a_step_before_it_changes_anything(tmp_path):
    class Unknown(torch.optim.SGD):
        """Nobody can tell beforehand how much state this makes."""

        def step(self):
            return super().step()

    def optimizer(model):
        return Unknown(trainable(model), lr=0.05, momentum=0.9)

    def run():
        model, plain = seeded(Stack), seeded(Stack)
        engine, reference = start(model, on_disk(tmp_path), optimizer), optimizer(plain)
        train_plain(plain, reference, range(1))
        with disk_full_on_rank_1():
            train(engine, range(1))
            engine.backward(squared(engine, dist.get_rank(), 1))
            with no_room(tmp_path):
                engine.step()
        same_weights(model, plain)
        engine.step()
        train(engine, range(2, 4))
        train_plain(plain, reference, range(1, 4))
        same_weights(model, plain)

    on_ranks(run)


def test_a_folder_that_cannot_be_written_is_named_on_every_rank(tmp_path):
    (tmp_path / "1").write_text("a file, not a folder")

    def run():
        with pytest.raises(OffloadError, match=re.escape(f"Cannot write to {tmp_path / '1'}")):
            start(Stack(), on_disk(tmp_path / str(dist.get_rank())))

    on_ranks(run)


def test_room_is_reused_only_when_nothing_maps_it(tmp_path):
    disk = DiskTier(tmp_path)
    mapped = fetch(disk.empty((5,), torch.float32)).fill_(1)
    fetch(disk.empty((5,), torch.float32)).fill_(2)
    assert mapped.tolist() == [1] * 5
    del mapped
    size = os.fstat(disk._file.fileno()).st_size
    kept = [disk.empty((5,), torch.float32) for _ in range(2)]
    assert len(kept) == 2 and os.fstat(disk._file.fileno()).st_size == size


def test_a_unit_with_more_tensors_than_the_usual_limit_of_open_files(tmp_path):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ParameterList(torch.ones(11) for _ in range(100))

        def forward(self, x):
            return x * sum(self.experts)

    def run():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        first, _, last = train(start(Experts(), on_disk(tmp_path), adamw), [0, 0, 0])
        assert last < first

    on_ranks(run, 1)
