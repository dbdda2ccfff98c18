"""A rank serves the others while its script waits for them, so no path ends in the timeout."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import all_reduce

from support.pool import pooled
from support.ranks import free_port, run_ranks
from support.training import Stack, batch, close, config, parity, seeded, sgd, squared, start, train, train_plain
from truezero.core.runtime import runtime
from truezero.errors import RankError


def _sum():
    return dist.all_reduce(torch.ones(1), async_op=True)


def _poll(is_done):
    while not is_done():
        time.sleep(0.001)


def _from_rank_0(send, receive):
    return [send(peer) for peer in (1, 2)] if dist.get_rank() == 0 else receive(0)


def _ring():
    rank, got = dist.get_rank(), torch.zeros(1)
    messages = [dist.P2POp(dist.isend, torch.ones(1), (rank + 1) % 3), dist.P2POp(dist.irecv, got, (rank - 1) % 3)]
    for work in dist.batch_isend_irecv(messages):
        work.wait()
    assert got == 1


def _send(peer):
    dist.send(torch.ones(1), peer)


def _recv(peer):
    assert dist.recv(got := torch.zeros(1), peer) == (peer or 0) and got == 1


WAITS = {
    "barrier": dist.barrier,
    "monitored_barrier": dist.monitored_barrier,
    "imported by name": lambda: all_reduce(torch.ones(1)),
    "async": lambda: _sum().wait(),
    "async on some ranks": lambda: _sum().wait() if dist.get_rank() else all_reduce(torch.ones(1)),
    "is_completed": lambda: _poll(_sum().is_completed),
    "future": lambda: _sum().get_future().then(lambda future: future.value()).wait(),
    "wait_all": lambda: torch.futures.wait_all([_sum().get_future(), _sum().get_future()]),
    "polled future": lambda: _poll(_sum().get_future().done),
    "recv": lambda: _from_rank_0(_send, _recv),
    "recv from any rank": lambda: _from_rank_0(_send, lambda _: _recv(None)),
    "send": lambda: _from_rank_0(_recv, _send),
    "recv_object_list": lambda: _from_rank_0(
        lambda peer: dist.send_object_list(["text"], peer), lambda peer: dist.recv_object_list([None], peer)
    ),
    "batch_isend_irecv": _ring,
    "all_gather_object": lambda: dist.all_gather_object([None] * dist.get_world_size(), "text"),
    "broadcast_object_list": lambda: dist.broadcast_object_list([1], 0),
    "functional": lambda: functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).item(),
    "new_group": lambda: dist.new_group([0, 1]),
}


@pytest.mark.parametrize("wait", WAITS)
@pooled(ranks=3)
def test_one_rank_reads_the_weights_while_the_others_wait(wait):
    model = seeded(Stack)
    start(model, config(3))
    if dist.get_rank() == 0:
        close(model.state_dict(), seeded(Stack).state_dict(), 0)
    WAITS[wait]()


@pooled(ranks=3)
def test_ranks_evaluate_other_numbers_of_batches_and_add_up_their_losses():
    engine, plain = start(seeded(Stack), config(3)), seeded(Stack)
    with torch.no_grad():
        total = sum((squared(engine, dist.get_rank(), step) for step in range(dist.get_rank())), torch.zeros(()))
        dist.all_reduce(total)
        close(total, sum(squared(plain, rank, step) for rank in range(3) for step in range(rank)))


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("root_blocks", [False, True])
@pooled(ranks=3)
def test_an_asynchronous_broadcast_stays_open_across_steps(root_blocks, stage):
    engine, plain, flag = start(seeded(Stack), config(stage)), seeded(Stack), torch.zeros(1)
    work = dist.broadcast(flag, 0, async_op=True) if dist.get_rank() else None
    losses = train(engine, range(3))
    if dist.get_rank() == 0:
        work = dist.broadcast(flag.fill_(1), 0, async_op=not root_blocks)
    losses += train(engine, [3])
    assert (work is None or work.wait()) and flag == 1
    close(losses, train_plain(plain, sgd(plain), range(4)))


@pooled
def test_asynchronous_collectives_of_two_groups_may_be_called_in_either_order():
    start(seeded(Stack), config(3))
    totals = {dist.new_group(): torch.ones(1), dist.new_group(): torch.full((1,), 2.0)}
    order = list(totals)[:: 1 if dist.get_rank() else -1]
    for work in [dist.all_reduce(totals[group], group=group, async_op=True) for group in order]:
        work.wait()
    assert [total.item() for total in totals.values()] == [2, 4]


@pytest.mark.slow
def test_a_recv_that_no_rank_answers_ends_in_the_timeout():
    def main():
        engine = start(seeded(Stack), config(2))
        runtime.set_timeout(2)
        with pytest.raises(RankError, match=r"(?s)timed out.*rank 0: waiting in a send or a recv"):
            dist.recv(torch.zeros(1), 1) if dist.get_rank() == 0 else engine.step()
        return "stopped"

    assert run_ranks(main, may_die=True) == ["stopped"] * 2


@pytest.mark.parametrize("wait", ["all_reduce", "monitored_barrier"])
@pooled(ranks=3)
def test_a_subgroup_serves_a_rank_outside_it(wait):
    model, pair = seeded(Stack), dist.new_group([0, 1])
    start(model, config(3))
    if dist.get_rank() == 1:
        close(model.state_dict(), seeded(Stack).state_dict(), 0)
    if dist.get_rank() < 2 and wait == "monitored_barrier":
        dist.monitored_barrier(pair)
    elif dist.get_rank() < 2:
        dist.all_reduce(count := torch.ones(()), group=pair)
        assert count == 2
    dist.barrier()


@pooled(ranks=3)
def test_a_subgroup_does_not_need_the_ranks_outside_it(tmp_path):
    pair, done = dist.new_group([0, 1]), tmp_path / "done"
    engine = start(seeded(Stack), config(3))
    if dist.get_rank() == 2:
        while not done.exists():
            time.sleep(0.01)
    else:
        time.sleep(0.2 * dist.get_rank())  # Rank 0 offers a round meanwhile.
        dist.all_reduce(count := torch.ones(()), group=pair)
        assert count == 2
        done.touch()
    close(train(engine, [0])[0], squared(seeded(Stack), dist.get_rank(), 0).item())


class Meeting(torch.autograd.Function):
    """A collective in forward and one in backward, as synchronised batch norm has."""

    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(torch.ones(1))
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(torch.ones(1))
        return gradient


class MeetsAtEachBlock(Stack):
    def forward(self, x, idle):
        for index, block in enumerate(self.blocks):
            x = Meeting.apply(x) if self.meets else x
            x = x if index == idle else x + block(x)
        return self.head(x)

    @property
    def meets(self):
        return hasattr(self, "is_sharded")


@pytest.mark.parametrize("stage", [1, 2, 3])
@pooled(ranks=3)
def test_collectives_inside_the_passes_while_each_rank_skips_another_block(stage):
    parity(
        MeetsAtEachBlock,
        config(stage, reduce_bucket_size=10),
        lambda model, rank, step: model(batch(rank, step).requires_grad_(), (rank + step) % 3).square().mean(),
        prepare=lambda engine: setattr(engine.module, "is_sharded", True),
    )


@pooled
def test_a_compiled_collective_serves_too():
    model = seeded(Stack)
    start(model, config(3))
    total = torch.compile(lambda x: functional.all_reduce(x + 1, "sum", dist.group.WORLD) * 2, backend="aot_eager")
    if dist.get_rank() == 0:
        close(model.state_dict(), seeded(Stack).state_dict(), 0)
    assert total(torch.ones(1)).item() == 8


@pooled
def test_a_group_with_its_own_store_is_left_alone(tmp_path):
    """As the one that joins rank 0 to an inference server. The other rank never learns of it."""
    engine = start(seeded(Stack), config(3))
    if dist.get_rank() == 0:
        group = dist.ProcessGroupGloo(dist.FileStore(str(tmp_path / "store"), 1), 0, 1)
        group.broadcast([values := engine.module.head.weight.detach().clone()]).wait()
        close(values, seeded(Stack).head.weight.detach(), 0)
    dist.barrier()


@pooled
def test_a_barrier_on_one_rank_and_a_step_on_another_is_reported_at_once():
    engine = start(seeded(Stack), config(2))
    with pytest.raises(RankError, match=r"(?s)collective of the script's own.*optimizer step"):
        dist.barrier() if dist.get_rank() == 0 else engine.step()


@pooled(ranks=3)
def test_a_subgroup_meets_with_values_of_any_length_and_only_at_the_same_place():
    start(seeded(Stack), config(3))
    if (rank := dist.get_rank()) > 0:
        with pytest.raises(RankError, match=r"(?s)rank 1: testing at layer 1.*rank 2: testing at layer 2"):
            runtime.executor.rendezvous("testing", members=[1, 2], key=f"layer {rank}")
        came = runtime.executor.rendezvous("testing", "x" * 100**rank, members=[1, 2], key="layer 3")
        assert came == {1: "x" * 100, 2: "x" * 10_000}
    dist.barrier()


@pooled(ranks=3)
def test_a_rank_that_is_alone_in_its_subgroup_is_reported_at_once_and_training_goes_on():
    engine, plain = start(seeded(Stack), config(3)), seeded(Stack)
    with pytest.raises(RankError, match=r"(?s)rank 0: evaluating, which needs ranks 0, 1.*ranks 1, 2: calling a coll"):
        dist.barrier() if dist.get_rank() else runtime.executor.rendezvous("evaluating", "in vain", members=[0, 1])
    if dist.get_rank() < 2:
        assert runtime.executor.rendezvous("evaluating", "now", members=[0, 1]) == {0: "now", 1: "now"}
    close(train(engine, range(2)), train_plain(plain, sgd(plain), range(2)))


@pooled(ranks=3)
def test_a_wait_for_two_futures_lets_the_rank_that_holds_up_the_second_read_gradients():
    engine, plain = start(seeded(Stack), config(3)), seeded(Stack)
    engine.backward(squared(engine, dist.get_rank(), 0))
    train_plain(plain, None, [0], accumulation=2)
    if dist.get_rank() == 0:
        time.sleep(0.1)  # The others begin to wait while both sums are open.
    first = _sum().get_future()
    if dist.get_rank() == 0:
        close(engine.module.head.weight.grad.clone(), 2 * plain.head.weight.grad)
    torch.futures.wait_all([first, _sum().get_future()])
    engine.step()


FINAL_SAVE = """
import sys, torch, torch.distributed as dist, truezero

def main():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
    want = {name: values.clone() for name, values in model.state_dict().items()}
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    truezero.initialize(model=model, config={"train_batch_size": 2, "zero_optimization": zero})
    if dist.get_rank() == 0:
        torch.testing.assert_close(model.state_dict(), want)
        print("saved")
    elif sys.argv[1] == "fails":
        sys.exit(3)
    if sys.argv[1] == "destroys":
        dist.destroy_process_group()

main()
"""


def launch(script, *arguments):
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script, *arguments],
            env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        return [(rank.communicate(timeout=150)[0], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["returns", "destroys"])
def test_rank_0_saves_the_model_while_the_other_ends(ending):
    (output, status), (other_output, other_status) = launch(FINAL_SAVE, ending)
    assert (status, other_status) == (0, 0) and "saved" in output, output + other_output


@pytest.mark.slow
def test_a_rank_that_fails_ends_at_once_and_the_other_says_so():
    (output, status), (_, other_status) = launch(FINAL_SAVE, "fails")
    assert (status, other_status) == (1, 3) and "lost a rank" in output, output


STUCK_SAVE = """
import os, signal, sys, torch, torch.distributed as dist, truezero

config = {"train_batch_size": 2, "optimizer": {"type": "SGD"}, "checkpoint": {"async_save": True}}
config |= {"zero_optimization": {"stage": 2}, "truezero": {"rank_timeout_seconds": 5}}
engine = truezero.initialize(model=torch.nn.Linear(5, 7), config=config)[0]
if dist.get_rank() == 1:
    os.fsync = lambda _: signal.pause()
engine.save_checkpoint(sys.argv[1])
if dist.get_rank() == 1:
    os._exit(0)
engine.step()
"""


@pytest.mark.slow
def test_a_rank_can_exit_after_losing_another_during_a_background_save(tmp_path):
    (output, status), _ = launch(STUCK_SAVE, str(tmp_path))
    assert status == 1 and "RankError" in output, output
    assert not (tmp_path / "latest").exists()


@pytest.mark.slow
def test_a_frozen_store_does_not_defeat_the_timeout():
    port = free_port()

    def main():
        rank = dist.get_rank()
        dist.barrier(), dist.destroy_process_group()
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        engine = start(seeded(lambda: nn.Linear(11, 3)), config(3) | {"truezero": {"rank_timeout_seconds": 60}})
        dist.all_gather_object(ids := [None, None], os.getpid())
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        runtime.set_timeout(1)
        with pytest.raises(RankError, match="timed out"):
            train(engine, [0])
        os.kill(ids[0], signal.SIGKILL)
        return "stopped"

    assert run_ranks(main, may_die=True) == [None, "stopped"]


@pytest.mark.parametrize("members", [[0, 1, 2], [0, 1]], ids=["all ranks", "subgroup"])
@pooled(ranks=3)
def test_gradient_edits_stay_in_step_after_a_rank_has_waited_long(members):
    """Rank 0 has offered a round by the time its wait ends, which must not let the others get an edit ahead."""
    group, engine, plain = dist.new_group(members), start(seeded(Stack), config(3)), seeded(Stack)
    engine.backward(squared(engine, dist.get_rank(), 0))
    train_plain(plain, None, [0], accumulation=2)
    if dist.get_rank() in members:
        time.sleep(0.2 * dist.get_rank())
        dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
    for model, factor in ((engine.module, 1), (plain, 2)):
        model.head.weight.grad.mul_(factor).add_(1)
    close(engine.module.head.weight.grad.clone(), plain.head.weight.grad)
    engine.step()
