import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from truezero.config import load_settings
from truezero.config.recipes import OptimizerRecipe
from truezero.errors import ConfigError, UsageError
from truezero.optim.build import build_optimizer
from truezero.optim.lamb import Lamb
from truezero.optim.lion import Lion
from truezero.optim.muon import Muon


def build(kind, params, names=None, **arguments):
    recipe = load_settings({"optimizer": {"type": kind, "params": arguments}}).optimizer
    return build_optimizer(recipe, params, names or {})


def weights(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator)) for shape in shapes]


def train(params, *optimizers, steps=range(3)):
    for step in steps:
        for param in params:
            param.grad = torch.sin(param.detach() * 3 + step)
        for optimizer in optimizers:
            optimizer.step()


def test_lion_by_hand():
    param = nn.Parameter(torch.tensor([1.0, 1.0, 1.0]))
    optimizer = Lion([param], lr=0.1, betas=(0.9, 0.5), weight_decay=1.0)
    for grad, expected in [([2.0, -2.0, 0.0], [0.8, 1.0, 0.9]), ([-8.0, 10.0, 0.0], [0.62, 0.8, 0.81])]:
        param.grad = torch.tensor(grad)
        optimizer.step()
        assert_close(param.detach(), torch.tensor(expected))


@pytest.mark.parametrize(("scale", "max_coeff"), [(1.0, 10.0), (100.0, 0.3), (0.0, 10.0)])
def test_lamb_follows_its_formula(scale, max_coeff):
    param = nn.Parameter(weights((4, 3))[0].detach() * scale)
    optimizer = Lamb([param], lr=0.1, weight_decay=0.1, max_coeff=max_coeff)
    expected, mean, square = param.detach().double(), 0, 0
    for step in (1, 2, 3):
        train([param], optimizer, steps=[step])
        grad = param.grad.double()
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        direction = mean / (square.sqrt() + 1e-8) + 0.1 * expected
        trust = min(max(expected.norm() / direction.norm(), 0.01), max_coeff) if expected.any() else 1
        expected = expected - 0.1 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * trust * direction
        assert_close(param.detach(), expected.float())


def test_muon_is_torchs_muon_and_adamw():
    names = ["layer.weight", "embed_tokens.weight", "lm_head.weight", "layer.bias"]
    ours, theirs = (weights((6, 4), (5, 4), (5, 4), (6,)) for _ in range(2))
    train(ours, build("Muon", ours, dict(zip(ours, names, strict=True)), lr=0.01, muon_lr=0.05, weight_decay=0.2))
    adamw = torch.optim.AdamW(theirs[1:], lr=0.01, betas=(0.9, 0.95), eps=1e-10, weight_decay=0.2)
    train(theirs, torch.optim.Muon(theirs[:1], lr=0.05, weight_decay=0.2), adamw)
    assert_close(ours, theirs, rtol=0, atol=0)


def test_muon_on_filters_and_stacked_experts():
    filters, experts = weights((4, 3, 2, 2), (2, 5, 3))
    filters = nn.Parameter(filters.detach().contiguous(memory_format=torch.channels_last))
    matrices = [nn.Parameter(matrix.detach().clone()) for matrix in (filters.flatten(1), *experts)]
    train([filters, experts], Muon([filters, experts]))
    train(matrices, torch.optim.Muon(matrices, lr=0.02, weight_decay=0))
    assert_close([filters.flatten(1), *experts], [matrix.clone() for matrix in matrices])


def test_muon_keeps_the_settings_of_groups():
    first, second, bias = weights((2, 2), (2, 2), (2,))
    groups = [{"params": [first, bias], "weight_decay": 0.5}, {"params": second, "lr": 0.7, "use_muon": False}]
    found = [(group["use_muon"], group["lr"], group["weight_decay"]) for group in build("Muon", groups).param_groups]
    assert found == [(True, 0.02, 0.5), (False, 3e-4, 0.5), (False, 0.7, 0.0)]


@pytest.mark.parametrize("kind", ["Lion", "Lamb", "Muon"])
def test_runs_on_stand_ins_for_some_parameters_and_resumes(kind):
    """The engine swaps the tensors in the groups, and leaves a rank only those that it owns."""
    plain, original, stand_ins = (weights((4, 3), (3,), (2, 2)) for _ in range(3))
    train(plain, build(kind, plain, weight_decay=0.1), steps=range(4))

    def on_stand_ins():
        optimizer = build(kind, original, weight_decay=0.1)
        swap = dict(zip(original[1:], stand_ins[1:], strict=True))
        for group in optimizer.param_groups:
            group["params"] = [swap[param] for param in group["params"] if param in swap]
        return optimizer

    before, after = on_stand_ins(), on_stand_ins()
    train(stand_ins[1:], before, steps=range(2))
    after.load_state_dict(copy.deepcopy(before.state_dict()))
    train(stand_ins[1:], after, steps=range(2, 4))
    assert_close(stand_ins[1:], plain[1:], rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["Lion", "Lamb", "Muon"])
def test_parameters_without_gradient_are_left_alone(kind):
    params = weights((2, 2), (2,), (2, 2))
    optimizer = build(kind, params, weight_decay=0.5)
    train(params[2:], optimizer)
    assert_close(params[:2], weights((2, 2), (2,)), rtol=0, atol=0)
    assert len(optimizer.state) == 1


@pytest.mark.parametrize(
    ("kind", "arguments", "expected", "weight_decay"),
    [
        ("Adam", {}, torch.optim.AdamW, 0),
        ("Adam", {"adam_w_mode": False, "weight_decay": 0.1}, torch.optim.Adam, 0.1),
        ("AdamW", {"adam_w_mode": False}, torch.optim.AdamW, 0),
        ("AdamW", {"torch_adam": True}, torch.optim.AdamW, 0.01),
        ("sgd", {"momentum": 0.9}, torch.optim.SGD, 0),
        ("RMSprop", {"alpha": 0.5}, torch.optim.RMSprop, 0),
    ],
)
def test_deepspeeds_defaults(kind, arguments, expected, weight_decay):
    group = {"params": weights((2,))}
    optimizer = build(kind, iter([group]), **arguments)
    assert (type(optimizer), group["weight_decay"]) == (expected, weight_decay)
    assert optimizer.param_groups[0] is group


@pytest.mark.parametrize("kind", OptimizerRecipe.params_of)
def test_every_declared_param_is_taken(kind):
    special = {"betas": [0.5, 0.5], "dampening": 0}
    for name, field in OptimizerRecipe.params_of[kind].model_fields.items():
        value = special.get(name, False if field.annotation == bool | None else 0.5)
        params = weights((2, 2), (2,))
        train(params, build(kind, params, **{name: value}), steps=[0])
        assert not torch.equal(params[0], weights((2, 2))[0])


def test_errors():
    with pytest.raises(ConfigError, match=r"RMSprop do not fit.*betas.*It takes lr, alpha"):
        build("RMSprop", weights((2,)), betas=[0.9, 0.9])
    with pytest.raises(ConfigError, match=r"Cannot build optimizer SGD.*Nesterov"):
        build("SGD", weights((2,)), nesterov=True)
    with pytest.raises(UsageError, match="no parameter to train"):
        build("Adam", [])
