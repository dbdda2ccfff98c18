"""Runs a few steps under the audit, on a rank, and gives what it reported."""

import json

import pytest
import torch
import torch.distributed as dist
from torch import nn

import truezero.features.audit.auditor  # noqa: F401  Loaded before ranks are forked.
from support import training
from truezero.core.runtime import info_of
from truezero.errors import AuditError

VICTIM = "blocks.1.up.weight"


class Block(nn.Module):
    """`run(block, x)` decides how the inner part is called, and `noise(values)` is what is random in it."""

    def __init__(self, run=None, noise=None, width=11):
        super().__init__()
        self.up, self.down = nn.Linear(width, width + 6), nn.Linear(width + 6, width)
        self.run, self.noise = run, noise

    def inner(self, x):
        x = self.down(torch.tanh(self.up(x)))
        return self.noise(x) if self.noise else x

    def forward(self, x):
        return x + (self.run(self.inner, x) if self.run else self.inner(x))


class Net(nn.Module):
    """`around(block, x)` decides how a block is called."""

    def __init__(self, block=Block, around=None, depth=3):
        super().__init__()
        self.stem = nn.Linear(11, 11)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(11, 3)
        self.around = around

    def forward(self, x, path=None):
        x = self.stem(x)
        for index in range(len(self.blocks)) if path is None else path:
            x = self.around(self.blocks[index], x) if self.around else self.blocks[index](x)
        return self.head(x)


def dropout(values):
    return nn.functional.dropout(values, 0.3)


def reentrant(function, x, **options):
    return torch.utils.checkpoint.checkpoint(function, x, use_reentrant=True, **options)


def non_reentrant(function, x, **options):
    return torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False, **options)


class _RunTwice(torch.autograd.Function):
    """A checkpoint function as people write them: it restores the generator, and the compiler knows nothing of it."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.state = function, torch.get_rng_state()
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.set_rng_state(ctx.state)
            torch.autograd.backward(ctx.function(x), gradient)
        return None, x.grad


hand_written = _RunTwice.apply


def hand_written_with_hooks(function, x):
    """The other way to write one: saved tensors are dropped, and made again when the first is needed."""
    state, saved, count = torch.get_rng_state(), [], iter(range(1000))

    def unpack(position):
        if not saved:
            keeping = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), print)
            with torch.random.fork_rng(devices=[]), torch.enable_grad(), keeping:
                torch.set_rng_state(state)
                function(x.detach().requires_grad_())
        return saved[position]

    with torch.autograd.graph.saved_tensors_hooks(lambda _: next(count), unpack):
        return function(x)


def flip_bit(tensor, element=0, bit=0):
    """As faulty memory would: nothing that torch keeps count of changes."""
    bits = torch.empty(0, dtype=torch.uint8).set_(torch.Tensor.untyped_storage(tensor))
    bits[(tensor.storage_offset() + element) * tensor.element_size() + bit // 8] ^= 1 << bit % 8


def audited(settings, folder, **audit):
    return settings | {"audit": {"enabled": True, "output": str(folder / "audit.json"), **audit}}


def report(folder):
    dist.barrier()
    return json.loads((folder / "audit.json").read_text())


def findings(folder):
    return [finding for step in report(folder)["steps"] for finding in step["findings"]]


def failure(engine, folder, loss_of=training.squared, steps=(0,)):
    """The steps must end in the audit's error, on every rank. Gives the first finding, with the error's `message`."""
    with pytest.raises(AuditError) as caught:
        training.train(engine, steps, loss_of)
    written = report(folder)
    assert not written["passed"]
    first = written["steps"][-1]["findings"][0]
    for part in (
        f"step {first['step']}",
        f"rank {first['rank']}",
        first["parameter"] or first["module"],
        first["cause"],
    ):
        assert part in str(caught.value)
    return first | {"message": str(caught.value)}


def state_after(build, settings, loss_of, optimizer, steps, prepare):
    model = training.seeded(build)
    engine = training.start(model, settings, optimizer)
    if prepare:
        prepare(engine)
    torch.manual_seed(dist.get_rank())
    losses = training.train(engine, range(steps * settings["gradient_accumulation_steps"]), loss_of)
    return torch.tensor(losses), torch.get_rng_state(), training.masters(model), dict(model.named_buffers())


def passes_unnoticed(build, settings, folder, loss_of=training.squared, optimizer=training.sgd, steps=3, prepare=None):
    """The audit must find nothing, and change no bit of a loss, weight, buffer or generator. Gives step 1's counts."""
    got = state_after(build, audited(settings, folder), loss_of, optimizer, steps, prepare)
    want = state_after(build, settings, loss_of, optimizer, steps, prepare)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert findings(folder) == []
    checks = report(folder)["steps"][0]["checks"]
    assert not any("not checked" in what for what in checks["compilation"]["counts"]), checks["compilation"]
    return {name: check["counts"] for name, check in checks.items()}


def engine_for(folder, settings, build=Net, before=None, optimizer=training.sgd):
    """`before(param)` gets the victim before the engine does."""
    model = training.seeded(build)
    if before:
        before(model.get_parameter(VICTIM))
    engine = training.start(model, audited(settings, folder), optimizer)
    torch.manual_seed(dist.get_rank())
    return engine


def victim(engine):
    return info_of(engine.module.get_parameter(VICTIM))


def where(finding):
    return finding["check"], finding["step"], finding["rank"], finding["parameter"] or finding["module"]


def second_is(special, **others):
    """A model whose middle block is `special`."""

    def build():
        model = Net(**others)
        model.blocks[1] = special()
        return model

    return build
