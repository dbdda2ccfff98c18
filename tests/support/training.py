"""Small models, and training loops for an engine and for the one plain process that it must equal."""

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters

import truezero

# Loaded before ranks are forked, so that each need not load them again.
import truezero.start
import truezero.utils
from support.ranks import run_ranks


class Stack(nn.Module):
    """Odd sizes, and blocks of equal shape, so that a mixed-up collective would still fit."""

    def __init__(self, width=11, depth=3):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width + 6), nn.Tanh(), nn.Linear(width + 6, width)) for _ in range(depth)
        )
        self.head = nn.Linear(width, 3)

    def forward(self, x, path=None):
        for index in range(len(self.blocks)) if path is None else path:
            x = x + self.blocks[index](x)
        return self.head(x)


def config(stage, accumulation=1, clip=0.0, precision=None, **zero):
    """At stage 3, nothing stays gathered unless `zero` says so. `precision` is "bf16" or "fp16"."""
    if stage == 3:
        zero = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0} | zero
    settings = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": clip,
        "zero_optimization": {"stage": stage, **zero},
    }
    if precision:
        settings[precision] = {"enabled": True} | ({"initial_scale_power": 8} if precision == "fp16" else {})
    return settings


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def sgd(model):
    """The default, because Adam hides a gradient that is wrong by a constant factor."""
    return torch.optim.SGD(trainable(model), lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(model):
    return torch.optim.AdamW(trainable(model), lr=0.01, weight_decay=0.1, eps=1e-4)


def batch(rank, step, width=11):
    return torch.randn(4, width, generator=torch.Generator().manual_seed(1000 * step + rank))


def squared(model, rank, step, **kwargs):
    """A loss on this rank's batch, in the dtype, on the device and of the width of the model's first parameter."""
    first = next(model.parameters())
    return (
        (model(batch(rank, step, first.shape[-1]).to(first.device, first.dtype), **kwargs).float() - 1).square().mean()
    )


def start(model, settings, optimizer=sgd):
    return truezero.initialize(model=model, optimizer=optimizer and optimizer(model), config=settings)[0]


def train(engine, steps, loss_of=squared):
    losses = []
    for step in steps:
        loss = loss_of(engine, dist.get_rank(), step)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def train_plain(model, optimizer, steps, loss_of=squared, accumulation=1, clip=0.0):
    """Every rank's batches in one process. Returns the losses of this rank's batches."""
    losses, ranks = [], dist.get_world_size()
    for step in steps:
        for rank in range(ranks):
            loss = loss_of(model, rank, step)
            (loss / ranks / accumulation).backward()
            if rank == dist.get_rank():
                losses.append(loss.item())
        if (step + 1) % accumulation == 0:
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
    return losses


def weights(model):
    """The weights that forward computes with."""
    with truezero.zero.GatheredParameters(model.parameters()):
        return {name: param.detach().clone() for name, param in model.named_parameters()}


def masters(model):
    params = dict(model.named_parameters())  # peft reorders some on a rank that has run a pass alone.
    return {name: truezero.utils.safe_get_full_fp32_param(params[name]) for name in sorted(params)}


def close(got, want, tolerance=2e-5):
    torch.testing.assert_close(got, want, rtol=10 * tolerance, atol=tolerance)


def same_weights(model, plain, tolerance=2e-5):
    close(weights(model), {name: param.detach() for name, param in plain.named_parameters()}, tolerance)


def parity(build, settings, loss_of=squared, optimizer=sgd, steps=3, prepare=None):
    """On a rank: train sharded and plain from the same start. Every loss and every final weight must agree."""
    model, plain = seeded(build), seeded(build)
    accumulation = settings["gradient_accumulation_steps"]
    engine = start(model, settings, optimizer)
    plain.to(engine.device)
    if prepare:
        prepare(engine)
    micro_steps = range(steps * accumulation)
    got = train(engine, micro_steps, loss_of)
    close(got, train_plain(plain, optimizer(plain), micro_steps, loss_of, accumulation, settings["gradient_clipping"]))
    same_weights(model, plain)
    return engine


def forget_earlier_graphs():
    """A pooled rank keeps the graphs and the counts of the tests before."""
    torch.compiler.reset()
    counters.clear()


def on_ranks(function, ranks=2, **options):
    """`run_ranks` for a function whose result is not needed, and may not be picklable."""

    def run():
        function()

    run_ranks(run, ranks, **options)
