"""The same holds under the compiler, whoever calls it. `aot_eager` traces like inductor, and builds no kernels."""

import contextlib
import functools

import pytest
import torch
from models.kit import along, fit, variant
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from support.pool import pooled
from support.training import Stack, batch, config, parity, seeded, start

BACKEND = {"backend": "aot_eager"}


def compile_blocks(engine):
    for block in engine.blocks:
        block.compile(**BACKEND)


def compile_forward(engine):
    engine.module.forward = torch.compile(engine.module.forward, **BACKEND)


COMPILERS = {
    "engine.compile": lambda engine: engine.compile(**BACKEND),
    "block.compile": compile_blocks,
    "model.compile": lambda engine: engine.module.compile(**BACKEND),
    "compiled forward": compile_forward,
}

by_each_compiler = pytest.mark.parametrize(
    "compiler", [pytest.param(name, marks=[pytest.mark.slow] * (name != "engine.compile")) for name in COMPILERS]
)


def compiled_parity(build, loss_of=fit, prepare=None, stage=3):
    torch.compiler.reset()
    counters.clear()
    parity(build, config(stage, reduce_bucket_size=80), loss_of, prepare=prepare)
    assert counters["stats"]["unique_graphs"]


class Block(nn.Sequential):
    """The compiler starts only at frames outside torch."""

    def forward(self, x):
        return self[2](self[1](self[0](x)))


def with_own_blocks(build=Stack):
    model = build()
    model.blocks = nn.ModuleList(Block(*block) for block in model.blocks)
    return model


@by_each_compiler
@pooled
def test_ranks_on_different_paths(compiler):
    paths = along(lambda rank, step: [0, 1, 2] if rank else [2, 1, 1])
    compiled_parity(with_own_blocks, paths, COMPILERS[compiler])


@pytest.mark.parametrize("hook", ["forward", pytest.param("forward_pre", marks=pytest.mark.slow)])
@pytest.mark.parametrize("first_step", [0, 1])
@pooled
def test_a_hook_runs_in_a_block_that_equals_one_with_no_hook(hook, first_step):
    def loss_of(model, rank, step):
        if step < first_step:
            return fit(model, rank, step)
        register = getattr(model.blocks[1][0], f"register_{hook}_hook")
        with register(lambda module, args, output=None: 2 * (args[0] if output is None else output)):
            return fit(model, rank, step)

    compiled_parity(with_own_blocks, loss_of, COMPILERS["engine.compile"])


class Noisy(nn.Sequential):
    def forward(self, x):
        return self[0](x).tanh() * torch.rand_like(x)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
@pooled(ranks=1)
def test_a_recomputation_runs_as_its_forward_pass_did_though_a_hook_has_come_or_gone(reentrant):
    def backend(graph, inputs):
        return lambda *args: (ways.append("compiled"), graph(*args))[1]

    torch.compiler.reset()
    model, ways = nn.Module(), []
    model.blocks = nn.ModuleList(Noisy(nn.Linear(4, 4)) for _ in range(2))
    engine, block = start(model, config(3)), model.blocks[0]
    engine.compile(backend=backend)

    def forward():
        return checkpoint(block, torch.ones(2, 4, requires_grad=True), use_reentrant=reentrant).sum()

    before = forward()
    with block[0].register_forward_hook(lambda *_: ways.append("hook")):
        hooked = forward()
    after = forward()
    assert ways == ["compiled", "hook", "compiled"]
    for loss, recomputation in ((after, ["compiled"]), (hooked, []), (before, ["compiled"])):
        ways.clear()
        loss.backward()
        assert ways == recomputation


@pytest.mark.slow
@pooled
def test_a_global_hook_that_is_added_after_compilation_runs():
    def doubled(module, args, output):
        return 2 * output if isinstance(module, nn.Linear) else None

    def loss_of(model, rank, step):
        with nn.modules.module.register_module_forward_hook(doubled) if step else contextlib.nullcontext():
            return fit(model, rank, step)

    compiled_parity(with_own_blocks, loss_of, COMPILERS["engine.compile"])


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_a_model_compiled_before_initialize(stage):
    compiled_parity(lambda: torch.compile(with_own_blocks(), **BACKEND), stage=stage)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.slow), 3])
@pooled
def test_torch_compile_of_the_engine(stage):
    wrapped = functools.cache(lambda model: torch.compile(model, **BACKEND) if hasattr(model, "module") else model)
    compiled_parity(with_own_blocks, lambda model, rank, step: fit(wrapped(model), rank, step), stage=stage)


@pytest.mark.slow
@by_each_compiler
@pooled
def test_weights_used_outside_their_block(compiler):
    class Borrower(Block):
        def forward(self, x, other):
            return self[2](self[0](x) + x @ other[0].weight.T)

    def forward(model, x):
        x = model.blocks[0](x, model.blocks[2]) @ model.blocks[1][2].weight @ model.blocks[1][0].weight
        return model.head(model.blocks[1](x, model.blocks[0]))

    def build():
        model = variant(forward)()
        model.blocks = nn.ModuleList(Borrower(*block) for block in model.blocks)
        return model

    compiled_parity(build, prepare=COMPILERS[compiler])


@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
@by_each_compiler
@pooled
def test_checkpointed_blocks(compiler, reentrant):
    def forward(model, x):
        x = model.blocks[0](x)
        for index in (1, 2, 1):
            x = checkpoint(model.blocks[index], x, use_reentrant=reentrant)
        return model.head(x)

    compiled_parity(lambda: with_own_blocks(variant(forward)), prepare=COMPILERS[compiler])


@pooled
def test_autocast_and_a_penalty_in_a_compiled_loss():
    penalty = torch.compile(lambda params: sum(param.square().sum() for param in params), **BACKEND)

    def loss_of(model, rank, step):
        with torch.autocast("cpu"):
            return fit(model, rank, step) + 0.1 * penalty(list(model.blocks[1].parameters()))

    compiled_parity(with_own_blocks, loss_of, COMPILERS["engine.compile"])


@pytest.mark.parametrize("call", ["with arguments", "as a closure", "reentrant"])
@pooled
def test_a_recomputation_runs_the_compiled_code_that_forward_ran(call):
    """Inductor's dropout draws other numbers than eager's, so a recomputation must not fall back."""

    def marking(graph, inputs):
        return lambda *args: [2 * output for output in graph(*args)]

    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(11))
            self.body = torch.compile(lambda x: x * self.gain, backend=marking)

        def forward(self, x):
            if call == "as a closure":
                return checkpoint(lambda: self.body(x).square(), use_reentrant=False)
            return checkpoint(lambda y: self.body(y).square(), x, use_reentrant=call == "reentrant")

    torch.compiler.reset()
    engine, plain = start(nn.Sequential(Gain(), Gain()), config(3)), nn.Sequential(Gain(), Gain())
    inputs = [batch(0, 0).requires_grad_() for _ in range(2)]
    for model, x in zip((engine, plain), inputs, strict=True):
        model(x).sum().backward()
    assert torch.equal(inputs[0].grad, inputs[1].grad)


@pytest.mark.slow
@pooled
def test_an_exception_in_a_compiled_block_leaves_the_engine_usable():
    def prepare(engine):
        engine.compile(**BACKEND)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            engine(torch.ones(4, 5))

    compiled_parity(lambda: seeded(with_own_blocks), prepare=prepare)
