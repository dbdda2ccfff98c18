"""What the simulator lets a rank do while its in-place all-gather is in flight."""

import pytest
import torch
import torch.distributed as dist

from device import internals
from device.cases import device
from device.pool import RankFailure

pytestmark = pytest.mark.usefixtures("only_simulated")


def during_an_all_gather(action, distance):
    """Call the method `action` on the part of the rank that is `distance` after this one."""
    rank = dist.get_rank()
    parts = torch.full((2, 3), float(rank), device=device())
    work = dist.all_gather_single(parts.view(-1), parts[rank], async_op=True)
    internals.wait_for_launch(work)
    getattr(parts[(rank + distance) % 2], action)()
    work.wait()


def an_all_gather_into_another_tensor():
    parts = torch.empty(4, device=device())
    dist.all_gather_single(parts, torch.full((2,), float(dist.get_rank()), device=device()))
    assert parts.tolist() == [0, 0, 1, 1]


def test_reading_the_own_part_is_no_race(devices):
    devices.run(during_an_all_gather, {"action": "sum", "distance": 0})


def test_writing_the_own_part_is_a_race(devices):
    with pytest.raises(RankFailure, match=r"race: .* what all_gather reads"):
        devices.run(during_an_all_gather, {"action": "zero_", "distance": 0})


def test_reading_another_part_is_a_race(devices):
    with pytest.raises(RankFailure, match=r"race: .* what all_gather writes"):
        devices.run(during_an_all_gather, {"action": "sum", "distance": 1})


def test_out_of_place_the_own_part_is_filled_too(devices):
    devices.run(an_all_gather_into_another_tensor)
