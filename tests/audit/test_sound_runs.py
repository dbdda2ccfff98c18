"""On a run that is right, the audit raises no alarm and changes no bit."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import truezero
from support import auditing
from support.auditing import Block, Net, dropout, passes_unnoticed
from support.pool import pooled, remote
from support.training import adamw, config, on_ranks, squared, trainable

CHECKPOINTS = {
    "reentrant": auditing.reentrant,
    "non-reentrant": auditing.non_reentrant,
    "hand-written": auditing.hand_written,
    "hand-written with hooks": auditing.hand_written_with_hooks,
}
PLACES = {
    "inside": lambda checkpoint: functools.partial(Net, lambda: Block(checkpoint, dropout)),
    "around": lambda checkpoint: functools.partial(Net, lambda: Block(noise=dropout), checkpoint),
}


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pooled(ranks=3)
def test_every_stage(tmp_path, stage):
    counts = passes_unnoticed(Net, config(stage, accumulation=2, clip=0.1), tmp_path, optimizer=adamw)
    assert counts["learning"] == {"parameters moved": 16}
    assert sum(counts["gradients"].values()) >= 16
    assert sum(counts["weights"].values()) >= 16 * 3


@remote
def net_passes_unnoticed(settings, folder):
    passes_unnoticed(Net, settings, folder)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(config(3, precision="bf16", accumulation=2), id="bf16"),
        pytest.param(config(2, precision="fp16", clip=1.0), id="fp16"),
        pytest.param(config(2) | {"communication_data_type": "bf16"}, id="narrow wire"),
        pytest.param(config(3, zero_hpz_partition_size=2, zero_quantized_weights=True), id="hpZ and qwZ"),
        pytest.param(config(3, accumulation=2, zero_quantized_gradients=True), id="qgZ"),
        pytest.param(
            config(3, mics_shard_size=2, zero_quantized_gradients=True),
            id="MiCS and qgZ",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_precisions_and_zero_plus_plus(tmp_path, settings):
    ranks = 4 if any(key.startswith(("zero_", "mics")) for key in settings["zero_optimization"]) else 2
    net_passes_unnoticed({"settings": settings, "folder": tmp_path}, ranks, per_node=2)


@pooled
def test_offload(tmp_path):
    disk = {"device": "nvme", "nvme_path": str(tmp_path)}
    settings = config(3, precision="bf16", offload_param=disk, offload_optimizer=disk)
    passes_unnoticed(Net, settings, tmp_path, optimizer=adamw)


@pytest.mark.parametrize("ranks", [1, 2])
@pooled
def test_one_rank_and_an_optimizer_of_whole_tensors(tmp_path, ranks):
    def adafactor(model):
        return torch.optim.Adafactor(trainable(model))

    passes_unnoticed(Net, config(3, clip=0.1), tmp_path, optimizer=adafactor)


@pooled(ranks=3)
def test_ranks_on_different_paths(tmp_path):
    def loss_of(engine, rank, step):
        return squared(engine, rank, step, path=[[0, 1, 1], [2], [2, 0]][(rank + step) % 3])

    build = PLACES["inside"](auditing.non_reentrant)
    passes_unnoticed(build, config(3), tmp_path, loss_of)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", CHECKPOINTS)
@pooled
def test_checkpoints(tmp_path, place, name):
    counts = passes_unnoticed(PLACES[place](CHECKPOINTS[name]), config(3), tmp_path, steps=2)
    assert counts["recomputation"] == {"reproduced their forward": 6}


class Normed(Block):
    def __init__(self, run=None):
        super().__init__(run, dropout)
        self.norm = nn.BatchNorm1d(11)

    def inner(self, x):
        return self.norm(super().inner(x))


def compile_regions(engine):
    engine.compile(backend="aot_eager")


def compile_blocks(engine):
    for block in engine.module.blocks:
        block.compile(backend="aot_eager")


@pytest.mark.parametrize(
    ("build", "prepare"),
    [
        pytest.param(lambda: Net(lambda: Normed(auditing.non_reentrant)), compile_regions, id="inside"),
        pytest.param(lambda: Net(Normed, auditing.non_reentrant), compile_blocks, id="around"),
        pytest.param(lambda: Net(Normed, auditing.reentrant), compile_regions, id="reentrant", marks=pytest.mark.slow),
    ],
)
def test_compiled_blocks_with_dropout_buffers_and_checkpoints(tmp_path, warm_compiler, build, prepare):
    def run():
        counts = passes_unnoticed(build, config(3), tmp_path, prepare=prepare)["compilation"]
        assert counts["calls match eager execution"] >= 6
        assert counts["in their gradients too"] >= 2

    on_ranks(run)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_or_an_engine_compiled_as_a_whole(tmp_path, warm_compiler, stage):
    def through_the_compiler(engine, rank, step):
        return squared(torch.compile(engine, backend="aot_eager"), rank, step)

    def run():
        counts = passes_unnoticed(lambda: torch.compile(Net(), backend="aot_eager"), config(stage), tmp_path / "model")
        assert counts["compilation"]["in their gradients too"] == 1
        got = auditing.state_after(Net, auditing.audited(config(stage), tmp_path), through_the_compiler, adamw, 2, None)
        want = auditing.state_after(Net, config(stage), through_the_compiler, adamw, 2, None)
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        assert auditing.findings(tmp_path) == []

    on_ranks(run, 1)


@pooled(ranks=1)
def test_a_kernel_that_saves_an_unset_seed(tmp_path):
    """As CUDA's memory-efficient attention does when it has no dropout."""
    leftovers = itertools.count()

    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.tensor(next(leftovers)))
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            assert ctx.saved_tensors
            return 2 * gradient

    build = functools.partial(Net, lambda: Block(noise=Doubling.apply), auditing.non_reentrant)
    passes_unnoticed(build, config(3), tmp_path)


@pytest.mark.slow
def test_replays_leave_no_trace_in_the_scripts_own_state(tmp_path, warm_compiler):
    penalties = []

    class Stateful(Block):
        def __init__(self):
            super().__init__()
            self.generator, self.weight_of_noise = torch.Generator().manual_seed(1), 0.1
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            penalties.append(x.square().mean() * self.calls)
            return self.inner(x) + self.weight_of_noise * torch.rand(x.shape, generator=self.generator)

    def loss_of(engine, rank, step):
        loss = squared(engine, rank, step) + sum(penalties)
        penalties.clear()
        return loss

    on_ranks(lambda: passes_unnoticed(lambda: Net(Stateful), config(2), tmp_path, loss_of, prepare=compile_regions))


@pooled
def test_a_scripts_own_work_on_gradients_and_weights(tmp_path):
    model = Net()
    engine = auditing.training.start(model, auditing.audited(config(3), tmp_path, first_steps=3))
    model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    for step in range(3):
        engine.backward(squared(engine, dist.get_rank(), 10 + step))
        model.zero_grad()
        loss = squared(engine, dist.get_rank(), step)
        torch.autograd.grad(loss, [model.head.weight], retain_graph=True)
        loss.backward(retain_graph=True)
        engine.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        model.stem.bias.grad = torch.ones(11)
        truezero.utils.safe_set_full_grad(model.head.bias, torch.ones(3))
        engine.step()
        model.stem.weight.data.clamp_(-0.2, 0.2)
    assert auditing.findings(tmp_path) == []
    assert auditing.report(tmp_path)["steps"][0]["checks"]["gradients"]["counts"]["changed by the script"] == 16


@pooled(ranks=1)
def test_functions_and_hooks_that_are_no_checkpoints(tmp_path):
    class Surrogate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sign()

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                x = ctx.saved_tensors[0].detach().requires_grad_()
                return torch.autograd.grad(x.tanh(), x, gradient)

    def compressed(function, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.bfloat16(), lambda tensor: tensor.float()):
            return function(x)

    passes_unnoticed(lambda: Net(lambda: Block(compressed, Surrogate.apply)), config(2), tmp_path)


def starting_at_zero():
    model = Net()
    nn.init.zeros_(model.blocks[1].down.weight)
    return model


@pooled
def test_an_adapter_that_starts_at_zero(tmp_path):
    passes_unnoticed(starting_at_zero, config(3), tmp_path)


@pooled
def test_an_adapter_that_starts_at_zero_with_a_warm_up(tmp_path):
    def warming_up(model):
        return torch.optim.AdamW(trainable(model), lr=0.0, weight_decay=0.0)

    def prepare(engine):
        engine.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(engine.optimizer.optimizer, float)

    passes_unnoticed(starting_at_zero, config(3), tmp_path, optimizer=warming_up, prepare=prepare)


class Tallying(nn.Module):
    """Keeps statistics by hand, and also returns some that are only logged."""

    def __init__(self):
        super().__init__()
        self.mean, self.variance = nn.Buffer(torch.zeros(11)), nn.Buffer(torch.ones(11))

    def forward(self, x):
        return nn.functional.batch_norm(x, self.mean, self.variance, training=True), self.mean.clone()


class Logging(nn.Linear):
    def __init__(self):
        super().__init__(11, 11, bias=False)
        self.norm = Tallying()

    def forward(self, x):
        return self.norm(super().forward(x))[0]


@pytest.mark.parametrize("checkpoint", [auditing.reentrant, auditing.non_reentrant])
@pooled(ranks=1)
def test_statistics_that_change_with_each_call(tmp_path, checkpoint):
    passes_unnoticed(lambda: Net(Logging, checkpoint), config(3), tmp_path)
