"""The script's asynchronous collectives and messages keep one launch order with the engine's. Else these would hang."""

import functools

import pytest
import torch
import torch.distributed as dist

from device.cases import case, device, plain_on_device, variants
from support.training import Stack, close, config, seeded, sgd, squared, start, train, train_plain


@functools.cache
def first_two():
    return dist.new_group(range(min(2, dist.get_world_size())))


GROUPS = {"all ranks": lambda: dist.group.WORLD, "subgroup": first_two}


@variants("blocks", {"root blocks": True, "root does not": False})
@pytest.mark.parametrize("members", GROUPS)
@case(ranks=3)
def test_a_broadcast_stays_open_across_steps(members, blocks):
    group, flag, rank = GROUPS[members](), torch.zeros(1, device=device()), dist.get_rank()
    engine, plain = start(seeded(Stack), config(3)), plain_on_device()
    is_member = rank in dist.get_process_group_ranks(group) if group != dist.GroupMember.NON_GROUP_MEMBER else False
    work = dist.broadcast(flag, 0, group, async_op=True) if is_member and rank else None
    losses = train(engine, range(3))
    if rank == 0:
        work = dist.broadcast(flag.fill_(1), 0, group, async_op=not blocks)
    losses += train(engine, [3])
    if work:
        work.wait()
    assert flag.item() == is_member
    close(losses, train_plain(plain, sgd(plain), range(4)))


def _poll(work):
    while not work.is_completed():
        pass
    work.wait()


def _synchronize(work):
    if device().type != "cpu":
        torch.accelerator.synchronize()
    if dist.get_backend() == "gloo":  # It sums on the host, which the device knows nothing of.
        work.wait()


ENDINGS = {"wait": lambda work: work.wait(), "poll": _poll, "synchronize": _synchronize}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("members", GROUPS)
@case(ranks=3)
def test_waiting_for_a_sum_serves_the_rank_that_still_evaluates(members, ending):
    group, engine = GROUPS[members](), start(seeded(Stack), config(3))
    with torch.no_grad():
        total = squared(engine, 0, 9) if dist.get_rank() == 0 else torch.zeros((), device=device())
        if work := group != dist.GroupMember.NON_GROUP_MEMBER and dist.all_reduce(total, group=group, async_op=True):
            ENDINGS[ending](work)
            close(total, squared(plain_on_device(), 0, 9))
    dist.barrier()


@pytest.mark.usefixtures("only_simulated")
@case(ranks=3)
def test_a_recv_serves_the_rank_that_is_to_send():
    engine, score = start(seeded(Stack), config(3)), torch.zeros((), device=device())
    with torch.no_grad():
        if dist.get_rank() == 0:
            dist.send(squared(engine, 0, 9), 1)
        elif dist.get_rank() == 1:
            dist.recv(score, 0)
            close(score, squared(plain_on_device(), 0, 9))
    dist.barrier()


@pytest.mark.usefixtures("only_simulated")
@case(ranks=3)
def test_a_ring_of_messages_that_all_send_first():
    start(seeded(Stack), config(3))
    rank, got = dist.get_rank(), torch.zeros((), device=device())
    sending = dist.isend(torch.full((), float(rank), device=device()), (rank + 1) % 3)
    dist.recv(got, (rank - 1) % 3)
    sending.wait()
    assert got.item() == (rank - 1) % 3
    dist.barrier()
