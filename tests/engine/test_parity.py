"""Losses, gradients and weights equal those of one plain process."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist

from support.pool import pooled
from support.training import (
    Stack,
    close,
    config,
    masters,
    parity,
    seeded,
    sgd,
    squared,
    start,
    train,
    trainable,
)
from truezero.utils import safe_get_full_grad

STAGES = (0, 1, 2, 3)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
each_size = pytest.mark.parametrize("ranks", [1, 2, 3, 4])


def grouped_adamw(model):
    matrices, rest = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    return torch.optim.AdamW([{"params": matrices}, {"params": rest, "lr": 0.03, "weight_decay": 0}], 0.01, eps=1e-3)


@each_size
@pytest.mark.parametrize("stage", STAGES)
@pooled
def test_fp32_with_accumulation_and_small_buckets(stage, ranks):
    parity(Stack, config(stage, accumulation=3, reduce_bucket_size=200), steps=2)


@each_size
@pytest.mark.parametrize("stage", STAGES)
@pooled
def test_fp32_with_clipping_and_two_groups(stage, ranks):
    parity(Stack, config(stage, clip=0.3), optimizer=grouped_adamw)


def mixed_precision_gradients(master, dtype, scale, micro_steps):
    """What one process gets by computing in `dtype` and summing in fp32."""
    sums, losses = [torch.zeros_like(param) for param in master.parameters()], []
    low = copy.deepcopy(master).to(dtype)
    for step, rank in itertools.product(micro_steps, range(dist.get_world_size())):
        loss = squared(low, rank, step)
        gradients = torch.autograd.grad(loss * (scale / len(micro_steps)), list(low.parameters()))
        sums = [total + gradient.float() for total, gradient in zip(sums, gradients, strict=True)]
        losses += [loss.item()] * (rank == dist.get_rank())
    return [total / scale / dist.get_world_size() for total in sums], losses


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("accumulation", (1, 2))
@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
@pooled
def test_gradients_are_summed_in_fp32_at_every_precision(ranks, stage, precision, accumulation):
    model, plain = seeded(Stack), seeded(Stack)
    engine, optimizer = start(model, config(stage, accumulation, precision=precision)), sgd(plain)
    for first in range(0, 2 * accumulation, accumulation):
        window = range(first, first + accumulation)
        want, want_losses = mixed_precision_gradients(plain, DTYPES[precision], engine.loss_scale(), window)
        losses = train(engine, window[:-1])
        loss = squared(engine, dist.get_rank(), window[-1])
        engine.backward(loss)
        close([*losses, loss.item()], want_losses, 1e-6)
        close([safe_get_full_grad(param) for param in model.parameters()], want, 1e-6)
        engine.step()
        for param, gradient in zip(plain.parameters(), want, strict=True):
            param.grad = gradient
        optimizer.step()
        close(engine.get_global_grad_norm(), torch.nn.utils.get_total_norm(want).item(), 1e-6)
        got = masters(model)
        close(got, dict(plain.named_parameters()), 1e-6)
        plain.load_state_dict(got)  # A last-bit difference could round to another 16-bit weight.


@pytest.mark.parametrize("name", ["Adam", "Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop"])
@pooled
def test_element_wise_optimizers(name):
    def build(model):
        options = {} if name == "ASGD" else {"eps": 1e-3}
        return getattr(torch.optim, name)(trainable(model), lr=0.01, weight_decay=0.01, **options)

    parity(Stack, config(3, clip=0.5), optimizer=build)


@pytest.mark.parametrize(("live", "prefetch"), [(0, 0), (600, 100), (1500, 10**6), (10**9, 10**9)])
@pooled
def test_prefetching_and_reuse_change_nothing(live, prefetch):
    limits = {"stage3_max_live_parameters": live, "stage3_prefetch_bucket_size": prefetch}
    settings = config(3, accumulation=2, stage3_max_reuse_distance=10**9, reduce_bucket_size=1, **limits)
    parity(lambda: Stack(depth=6), settings)
