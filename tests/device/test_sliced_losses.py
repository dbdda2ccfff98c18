"""The ranks of a sequence group find on the device whether their losses are whole."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_reduce

import simulator
import truezero
from device.cases import case, device
from support.training import config, same_weights, seeded
from truezero.sequence.layer import DistributedAttention


def attend(*tensors):
    return nn.functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in tensors)).transpose(1, 2)


def fused(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2, fused=True)


def loss(projected, attention):
    return attention(*projected.unflatten(2, (6, 4)).chunk(3, 2)).square().sum() / 1000


@pytest.mark.slow
@pytest.mark.usefixtures("only_simulated")
@case
def test_a_combined_loss_counts_once_with_no_host_wait():
    model, plain = (seeded(lambda: nn.Linear(5, 24)).to(device()) for _ in range(2))
    engine = truezero.initialize(model=model, optimizer=fused(model), config=config(2), mesh_param=(1, 2))[0]
    attention, inputs = DistributedAttention(attend, engine.seq_parallel_group), torch.randn(2, 8, 5).to(device())
    waits = []
    for _ in range(5):
        own = loss(engine(inputs.chunk(2, 1)[dist.get_rank()]), lambda *tensors: attention(*tensors, 0))
        engine.backward(all_reduce(own, group=engine.seq_parallel_group))
        engine.step()
        waits.append(simulator.counts()["host waits"])
    assert waits[-1] == waits[-3]
    optimizer = fused(plain)
    for _ in range(5):
        loss(plain(inputs), attend).backward()
        optimizer.step()
        optimizer.zero_grad()
    same_weights(model, plain)
