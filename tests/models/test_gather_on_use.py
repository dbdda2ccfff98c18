"""A partitioned parameter works wherever it is used, and is released again."""

import copy
import io
import pickle
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models.kit import biggest_tensor_bytes, chain, fit, loop_parity, module_of, variant, whole_flats
from torch import nn

import truezero
from support.pool import everywhere, pooled
from support.training import Stack, batch, close, config, parity, same_weights, seeded, start, train


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, stash):
        ctx.weight = weight if stash else None
        ctx.save_for_backward(x, None if stash else weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ (ctx.weight if weight is None else weight), gradient.T @ x, None


def up(model, index):
    return model.blocks[index][0].weight


def down(model, index):
    return model.blocks[index][2].weight


USES = {
    "in a parent": lambda m, x: F.linear(F.linear(x, up(m, 1)), weight=down(m, 2)),
    "transposed": lambda m, x: x @ up(m, 1).T @ down(m, 0).t(),
    "in a list": lambda m, x: x @ torch.cat([up(m, 0), up(m, 2)])[12:23],
    "indexed": lambda m, x: x * up(m, 2)[3] + down(m, 1)[torch.tensor([0, 2, 2, 5]), :11],
    "iterated": lambda m, x: x * sum(row for row in up(m, 1)),
    "einsum": lambda m, x: torch.einsum("bi,hi,oh->bo", x, up(m, 0), down(m, 2)),
    "foreach": lambda m, x: x * sum(torch._foreach_norm(list(m.blocks.parameters()))) / 9,
    "as a vector": lambda m, x: x * nn.utils.parameters_to_vector(m.blocks.parameters()).std(),
    "a layer of a block": lambda m, x: m.blocks[2][2](m.blocks[0][0](x)),
    "forward called directly": lambda m, x: m.blocks[1].forward(x),
    "custom function": lambda m, x: Project.apply(Project.apply(x, up(m, 1), False), down(m, 2), True),
    "detached": lambda m, x: x @ up(m, 1).detach().T @ down(m, 1).data.T,
    "cast": lambda m, x: (x.double() @ up(m, 1).double().T).float() @ down(m, 1).type_as(x).T,
    "functional_call": lambda m, x: torch.func.functional_call(m.blocks[0], dict(m.blocks[2].named_parameters()), x),
    "vmap": lambda m, x: torch.vmap(m.blocks[1])(x),
    "jacrev": lambda m, x: x @ torch.func.jacrev(m.blocks[1])(x[0]),
    "distribution": lambda m, x: torch.distributions.Normal(m.blocks[1][2].bias, 2.0).log_prob(x),
}


@pytest.mark.parametrize("where", ["in forward", pytest.param("outside forward", marks=pytest.mark.slow)])
@pytest.mark.parametrize("use", USES)
@pooled
def test_use_outside_its_block(use, where):
    def forward(model, x):
        return model.head(USES[use](model, model.blocks[0](x)))

    def passes(model, rank, step, backward):
        model = module_of(model)
        backward((model if where == "in forward" else model.forward)(batch(rank, step)).square().mean())

    loop_parity(variant(forward), config(3), passes, steps=2)


class Odd(nn.Linear):
    def __init__(self, habit):
        super().__init__(11, 11)
        self.habit = habit

    def forward(self, x, other=None):
        return self.habit(self, x, other)


def stash(block, x, other):
    block.stashed = F.linear(x, block.weight)


BLOCKS = {
    "returns an object": (lambda b, x, o: types.SimpleNamespace(y=x @ b.weight), lambda b, x, y: y.y),
    "returns a closure": (lambda b, x, o: lambda: x @ b.weight, lambda b, x, y: y()),
    "returns its weight": (lambda b, x, o: b.weight, lambda b, x, y: x @ y),
    "returns a view of its weight": (lambda b, x, o: b.weight.T, lambda b, x, y: x @ y),
    "returns an expanded bias": (lambda b, x, o: b.bias.expand(4, 11), lambda b, x, y: x * y),
    "stashes its result": (stash, lambda b, x, y: b.stashed),
    "edits its input": (lambda b, x, o: x.add_(x.clone() @ b.weight), lambda b, x, y: x),
    "has its output edited": (lambda b, x, o: (x @ b.weight).view(2, 2, 11), lambda b, x, y: y.mul_(2).view(4, 11)),
    "uses a sibling's weight": (lambda b, x, o: x @ b.weight @ o.weight, lambda b, x, y: y),
    "calls a sibling": (lambda b, x, o: x @ b.weight if o is None else o(x @ b.weight), lambda b, x, y: y),
    "calls itself": (lambda b, x, o: x @ b.weight if o is None else b(x @ b.weight), lambda b, x, y: y),
    "has a custom function": (lambda b, x, o: Project.apply(x, b.weight, True), lambda b, x, y: y),
    "uses vmap": (lambda b, x, o: torch.vmap(lambda row: b.weight @ row)(x), lambda b, x, y: y),
    "uses func.grad": (lambda b, x, o: torch.func.grad(lambda z: (z @ b.weight).sin().sum())(x), lambda b, x, y: y),
    "uses autograd.grad": (
        lambda b, x, o: torch.autograd.grad((x @ b.weight).sin().sum(), x, create_graph=True)[0],
        lambda b, x, y: y,
    ),
}


@pytest.mark.parametrize("habit", BLOCKS)
@pooled
def test_backward_finds_the_weights_of_a_block_that(habit):
    inside, outside = BLOCKS[habit]

    def forward(model, x):
        x = model.blocks[0](x)
        for block, other in zip(model.odd, reversed(model.odd), strict=True):
            x = outside(block, x, block(x, other)).tanh() * 1
        return model.head(model.blocks[1](x))

    build = variant(forward, odd=lambda: nn.ModuleList([Odd(inside), Odd(inside)]))
    loop_parity(build, config(3), lambda model, rank, step, backward: backward(fit(model, rank, step)), steps=2)


@everywhere
def test_penalty_outside_forward(stage):
    def penalised(model, rank, step):
        return fit(model, rank, step) + 0.1 * sum(p.square().sum() + p.view(-1).norm() for p in model.parameters())

    parity(Stack, config(stage), penalised)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = {"deepcopy": copy.deepcopy, "pickle": lambda m: pickle.loads(pickle.dumps(m)), "save": through_a_file}


@pytest.mark.parametrize("copier", COPIERS)
@everywhere
def test_a_copy_is_an_ordinary_model(stage, copier):
    engine, plain = start(seeded(Stack), config(stage)), seeded(Stack)
    duplicate = COPIERS[copier](engine.module)
    train(engine, range(1))
    assert all(type(param) is nn.Parameter for param in duplicate.parameters())
    if dist.get_rank() == 0:
        for model in (duplicate, plain):
            fit(model, 0, 0).backward()
        close([(p, p.grad) for p in duplicate.parameters()], [(p, p.grad) for p in plain.parameters()], 0)


@everywhere
def test_reading(stage):
    model, plain = start(seeded(Stack), config(stage)).module, seeded(Stack)
    weight, same = up(model, 1), up(plain, 1)
    assert repr(weight) == repr(same) and str(model) == str(plain)
    assert f"{weight[0, 0]:.4f}" == f"{same[0, 0]:.4f}"
    assert weight.tolist() == same.tolist()
    assert np.array_equal(weight.detach().numpy(), same.detach().numpy())
    close(model.state_dict(), plain.state_dict(), 0)
    close(through_a_file(model.state_dict()), plain.state_dict(), 0)
    close(copy.copy(weight), same, 0)


@everywhere
def test_moving_average_of_the_weights(stage):
    averages = {}

    def average(model, step):
        if step == 0:
            averages[model] = torch.optim.swa_utils.AveragedModel(model)
        averages[model].update_parameters(model)

    loop_parity(Stack, config(stage), lambda m, rank, step, backward: backward(fit(m, rank, step)), average)
    plain, *sharded = averages.values()
    close([each.state_dict() for each in sharded], [plain.state_dict()] * 2)


@pooled
def test_metadata_needs_no_other_rank():
    model, plain = start(seeded(Stack), config(3)).module, seeded(Stack)

    def describe(p):
        sizes = p.shape, p.size(0), p.ndim, p.numel(), len(p), p.nbytes, p.element_size(), p.stride()
        return *sizes, p.dtype, p.device, p.layout, p.requires_grad, p.is_leaf, p.is_contiguous(), p.grad, p.is_meta

    if dist.get_rank() == 0:
        assert [describe(p) for p in model.parameters()] == [describe(p) for p in plain.parameters()]
        assert model.to("cpu").float().eval().requires_grad_(True) is model
        close(torch.zeros_like(up(model, 0)), torch.zeros(17, 11))
    assert not whole_flats(model)


def rebound(other, weight):
    other.data = weight
    return other


GUARDED = {
    "Parameter": nn.Parameter,
    "data of a parameter": lambda p: rebound(nn.Parameter(torch.zeros(17, 11)), p),
    "as_subclass": lambda p: p.as_subclass(torch.Tensor),
    "from_dlpack": torch.from_dlpack,
    "NumPy": lambda p: torch.from_numpy(np.array(p)),
    "data of a tensor": lambda p: rebound(torch.zeros(17, 11), p),
    "to_dlpack": lambda p: torch.from_dlpack(torch.utils.dlpack.to_dlpack(p)),
    "new_tensor of a parameter": lambda p: p.new_tensor(p),
}
BYPASSES = {
    "tensor": torch.tensor,
    "as_tensor": lambda p: torch.as_tensor(p, dtype=torch.float64),
    "asarray": lambda p: torch.asarray(p, copy=True),
    "new_tensor": lambda p: torch.zeros(1).new_tensor(p),
    "Tensor": torch.Tensor,
    "set_": lambda p: torch.empty(0).set_(p),
    "TorchScript": lambda p: torch.jit.CompilationUnit("def same(x):\n    return x * 1\n").same(p),
}


def frozen_engine():
    return start(seeded(Stack).requires_grad_(False), config(3), None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", GUARDED)
@pooled
def test_a_guarded_way_around_torch_function_gathers(way):
    model = frozen_engine().module
    taken = GUARDED[way](up(model, 1))
    model(batch(0, 0))
    close(taken, up(seeded(Stack), 1), 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", BYPASSES)
@pooled
def test_a_way_around_torch_function_works_on_dot_data(way):
    model = frozen_engine().module
    taken = BYPASSES[way](up(model, 1).data).float()
    model(batch(0, 0))
    close(taken, up(seeded(Stack), 1), 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", BYPASSES)
@pooled
def test_a_way_around_torch_function_works_while_gathered(way):
    model = frozen_engine().module
    with truezero.zero.GatheredParameters(up(model, 1)):
        taken = BYPASSES[way](up(model, 1)).float().clone()
    close(taken, up(seeded(Stack), 1), 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", BYPASSES)
@pooled
def test_what_cannot_gather_raises_and_names_the_parameter(way):
    engine = frozen_engine()
    name = next(name for name, param in engine.module.named_parameters() if param is up(engine.module, 1))
    with pytest.raises(RuntimeError, match=f"{name} is partitioned.*GatheredParameters"):
        BYPASSES[way](up(engine.module, 1)).sum().item()
    close(engine(batch(0, 0)), seeded(Stack)(batch(0, 0)), 0)


def wide():
    return chain(lambda: nn.Linear(64, 64), depth=8)()


@pooled
def test_what_was_gathered_on_use_is_released():
    engine = start(wide(), config(3))
    penalty = 0
    for param in engine.parameters():
        penalty = penalty + param.square().sum()
        assert len(whole_flats(engine)) == 1
    assert biggest_tensor_bytes(penalty) == 0
    held = []
    for param in engine.parameters():
        param.register_hook(lambda gradient: held.append(len(whole_flats(engine))))
    engine.backward(penalty)
    assert max(held) <= 2 and not whole_flats(engine)


@pooled
def test_what_a_dropped_state_dict_gathered_is_released():
    engine = start(wide(), config(3))
    state = engine.module.state_dict()
    del state
    with torch.no_grad():
        engine(torch.ones(64))
    assert not whole_flats(engine)


@pytest.mark.parametrize("use", ["called", "transposed", "autocast", "autocast, frozen", "autocast, frozen later"])
@pooled
def test_the_graph_keeps_no_weight_alive(use):
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = wide().requires_grad_(use != "autocast, frozen")
            self.gain = nn.Parameter(torch.ones(64))

        def forward(self, x):
            x = x * self.gain
            for layer in self.layers:
                x = x @ layer.weight.T if use == "transposed" else layer(x)
            return x.float().square().sum()

    def loss_of(model, rank, step):
        module_of(model).layers.requires_grad_("frozen" not in use)
        with torch.autocast("cpu", enabled="autocast" in use):
            loss = model(batch(rank, step, 64))
        assert (biggest_tensor_bytes(loss) < 64 * 64) == hasattr(model, "module")
        assert not hasattr(model, "module") or len(whole_flats(model)) <= 1
        return loss

    parity(Parent, config(3), loss_of, steps=2)


@everywhere
def test_one_rank_reads_while_the_others_train_on(stage):
    def logged(model, rank, step):
        if rank == 0:
            return fit(model, rank, step) * sum(param.abs().max().item() for param in model.parameters())
        return fit(model, rank, step)

    parity(Stack, config(stage), logged)


@everywhere
def test_backward_after_an_update_raises_as_in_torch(stage):
    engine, plain = start(seeded(Stack), config(stage)), seeded(Stack)
    same_weights(engine.module, plain)
    stale = fit(engine, 0, 0)
    train(engine, range(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(stale)


@pooled
def test_an_activation_edited_in_place_raises_as_in_torch():
    engine = start(nn.Sequential(nn.Sequential(nn.Linear(11, 11), nn.Tanh()), nn.Linear(11, 3)), config(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(engine.module[0](batch(0, 0)).mul_(2).sum())


def test_a_wrapped_method_in_a_released_pickle_still_loads():
    assert pickle.loads(b"ctruezero.sharding.wrapping\n_same\n(cbuiltins\nlen\ntR.") is len
