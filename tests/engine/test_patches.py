"""Patches of torch leave other code alone, and go when nothing needs them."""

import gc
import threading

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import truezero
from support.training import Stack, batch, config, on_ranks, start, train
from truezero.core.runtime import info_of, runtime

OWNERS = (
    *(nn.Parameter, torch.Tensor, nn.Module, torch.autograd, torch.autograd.graph, torch.distributed),
    *(torch.autograd.function.BackwardCFunction, torch.autograd.graph.saved_tensors_hooks),
    torch.utils.checkpoint._CheckpointFrame,
)


def torch_as_it_is():
    return {(owner, name): value for owner in OWNERS for name, value in vars(owner).items()}


def changed_since(before):
    now = torch_as_it_is()
    return sorted(key[1] for key in before.keys() | now.keys() if before.get(key) is not now.get(key))


@pytest.mark.parametrize("audited", [False, True])
def test_destroying_the_engine_restores_torch(audited, tmp_path):
    def run():
        before = torch_as_it_is()
        engine = start(Stack(), config(2) | {"audit": {"enabled": audited, "output": tmp_path / "audit.json"}})
        train(engine, range(2))
        assert "grad" in changed_since(before)
        engine.destroy()
        assert changed_since(before) == []

    on_ranks(run)


def test_deleting_a_sharded_model_restores_torch():
    def run():
        before = torch_as_it_is()
        with truezero.zero.Init():
            model = Stack()
        engine = start(model, config(3))
        train(engine, range(2))
        engine.destroy()
        assert "disable_saved_tensors_hooks" in changed_since(before)
        del engine, model
        gc.collect()
        assert changed_since(before) == []

    on_ranks(run)


def test_an_unrelated_backward_runs_as_without_an_engine():
    def run():
        engine, other, seen = start(Stack(), config(3)), Stack(), []
        train(engine, range(1))
        passes = runtime.backward.passes
        output = other(batch(0, 0))
        output.register_hook(lambda _: seen.append(torch.autograd.is_multithreading_enabled()))
        output.sum().backward()
        assert (seen, runtime.backward.passes) == ([True], passes)
        assert type(other.head.weight.grad) is torch.Tensor

    on_ranks(run)


def test_zero_init_leaves_other_threads_alone():
    def run():
        built = []
        with truezero.zero.Init():
            thread = threading.Thread(target=lambda: built.append(Stack()))
            thread.start()
            thread.join()
            mine = Stack()
        assert not any(map(info_of, built[0].parameters()))
        assert all(map(info_of, mine.parameters()))

    on_ranks(run)
