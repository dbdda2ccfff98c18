"""Other threads and forked children get values or an error, and never disturb training."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from support.pool import pooled
from support.training import Stack, close, config, parity, seeded, start, train
from truezero.errors import UsageError


def in_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


@pooled
def test_a_thread_reads_a_weight_between_passes():
    model = seeded(Stack)
    start(model, config(3))
    close(in_thread(model.head.weight.detach), seeded(Stack).head.weight.detach(), 0)


@pooled
def test_a_thread_that_reads_during_a_pass_is_refused_and_training_goes_on():
    refusals = []

    def prepare(engine):
        def read(*_):
            with pytest.raises(UsageError, match="one thread at a time") as caught:
                in_thread(lambda: engine.module.blocks[2][0].weight.sum())
            refusals.append(caught.value)

        engine.module.blocks[0].register_forward_hook(read)

    parity(Stack, config(3), prepare=prepare)
    assert len(refusals) == 3


@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_an_unrelated_backward_that_ends_during_ours(stage):
    inside, go = threading.Event(), threading.Event()

    def pause(gradient):
        inside.set(), go.wait()

    def other():
        x = torch.ones(3, requires_grad=True)
        x.register_hook(pause)
        x.sum().backward()

    def prepare(engine):
        def let_it_end(gradient):
            go.set(), thread.join()

        thread = threading.Thread(target=other)
        thread.start(), inside.wait()
        engine.module.blocks[1][0].weight.register_hook(let_it_end)

    parity(Stack, config(stage, 2), prepare=prepare)


def in_child(action, meanwhile):
    """Whether `action` returns something true in a forked child, which starts it after `meanwhile` has run here."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(reader, 1)
            os._exit(not action())
        finally:
            os._exit(2)
    meanwhile()
    os.write(writer, b".")
    return os.waitpid(child, 0)[1] == 0


@pooled
def test_a_forked_child_keeps_the_weights_of_the_moment_of_the_fork():
    model, first = seeded(Stack), seeded(Stack)
    engine = start(model, config(2))
    assert in_child(lambda: torch.equal(model.head.weight, first.head.weight), lambda: train(engine, [0]))


@pooled
def test_a_forked_child_that_uses_a_partitioned_weight_is_refused():
    def prepare(engine):
        def read():
            with pytest.raises(UsageError, match="forked child"):
                engine.module.head.weight.sum()
            return True

        assert in_child(read, dist.barrier)

    parity(Stack, config(3), prepare=prepare)
