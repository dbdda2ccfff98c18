"""Code that only an accelerator reaches, driven on CPU where that is possible."""

import pytest
import torch
import torch.distributed as dist

from device import internals
from device.internals import fold
from support.training import Stack, config, on_ranks, parity, squared


def test_the_reducer_of_nccl():
    def uneven(model, rank, step):
        return squared(model, rank, step, path=[2, 0, 1][: 1 + (rank + step) % 3])

    def run():
        for stage in (1, 3):
            engine = parity(Stack, config(stage, accumulation=2, clip=0.3), uneven, steps=2)
            assert internals.uses_the_reducer_of_nccl(engine)

    with internals.with_the_reducer_of_nccl():
        on_ranks(run, 3)


def test_an_all_to_all_through_the_host():
    def run():
        rank, nothing = dist.get_rank(), torch.empty(0)
        outgoing = [nothing if peer == rank else torch.full((peer + 1,), 10.0 * rank + peer) for peer in range(2)]
        incoming = [nothing if peer == rank else torch.empty(rank + 1) for peer in range(2)]
        internals.all_to_all_through_host(outgoing, incoming)
        assert incoming[1 - rank].tolist() == [10.0 * (1 - rank) + rank] * (rank + 1)

    on_ranks(run)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("numel", [4, 1024, 3000])
def test_a_fold_shows_changed_and_moved_values(dtype, numel):
    values = (torch.arange(numel) % 101 + 1).to(dtype)
    assert torch.equal(fold(values), fold(values.clone()))
    changed = [values.neg(), values.roll(1), values.flip(0)]
    changed += [values.index_fill(0, torch.tensor([at]), 0) for at in (0, numel // 2, numel - 1)]
    assert not any(torch.equal(fold(values), fold(other)) for other in changed)


def test_scalars_and_empty_tensors_fold():
    assert not torch.equal(fold(torch.tensor(1.0)), fold(torch.tensor(2.0)))
    assert not fold(torch.empty(0, 3)).any()
