import functools
import inspect

import pytest
import torch

from truezero.compat import optimizers as ops
from truezero.errors import UsageError
from truezero.optim.lamb import Lamb
from truezero.optim.lion import Lion


def trained(make):
    weight = torch.nn.Parameter(torch.linspace(-1, 2, 5))
    optimizer = make([weight], lr=0.1, weight_decay=0.3)
    for step in range(3):
        weight.grad = (weight.detach() + step).sin()
        optimizer.step()
    return weight.detach(), inspect.unwrap(type(optimizer).step)


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (ops.FusedAdam, torch.optim.AdamW),
        (functools.partial(ops.FusedAdam, adam_w_mode=False), torch.optim.Adam),
        (ops.DeepSpeedCPUAdam, torch.optim.AdamW),
        (functools.partial(ops.DeepSpeedCPUAdam, adamw_mode=False), torch.optim.Adam),
        (ops.DeepSpeedCPUAdagrad, torch.optim.Adagrad),
        (ops.DeepSpeedCPULion, Lion),
        (ops.FusedLion, Lion),
        (ops.FusedLamb, Lamb),
    ],
)
def test_each_name_is_a_plain_optimizer_with_its_step(ours, plain):
    (got, got_step), (want, want_step) = trained(ours), trained(plain)
    assert torch.equal(got, want) and got_step is want_step


@pytest.mark.parametrize(
    ("ours", "original"),
    [
        (ops.DeepSpeedCPUAdam, functools.partial(torch.optim.AdamW, betas=(0.5, 0.7), eps=0.1)),
        (ops.DeepSpeedCPUAdagrad, functools.partial(torch.optim.Adagrad, initial_accumulator_value=2.0)),
    ],
)
def test_groups_taken_over_by_accelerate_keep_their_settings(ours, original):
    def taken_over(params, **settings):
        groups = original(params, **settings).param_groups
        optimizer = ours(groups, **settings)
        assert optimizer.param_groups[0] is groups[0]
        return optimizer

    assert torch.equal(trained(taken_over)[0], trained(original)[0])


@pytest.mark.parametrize("original", [torch.optim.SGD, torch.optim.RAdam, torch.optim.Adafactor])
def test_another_optimizer_is_not_turned_into_adam(original):
    with pytest.raises(UsageError, match="zero_force_ds_cpu_optimizer"):
        ops.DeepSpeedCPUAdam(original([torch.nn.Parameter(torch.ones(1))]).param_groups)


@pytest.mark.parametrize(
    ("optimizer", "setting"),
    [
        (ops.FusedAdam, {"bias_correction": False}),
        (ops.FusedLamb, {"max_grad_norm": 1}),
        (ops.FusedLamb, {"amsgrad": True}),
    ],
)
def test_refused_arguments(optimizer, setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        optimizer([torch.nn.Parameter(torch.ones(1))], **setting)


@pytest.mark.parametrize("name", ["DeepSpeedCPUAdam", "DeepSpeedCPUAdagrad", "DeepSpeedCPULion"])
def test_cpu_optimizers_keep_fp32_state_for_16_bit_weights_outside_an_engine(name):
    kind = getattr(ops, name)
    weights = [torch.nn.Parameter(torch.ones(3, dtype=dtype)) for dtype in (torch.bfloat16, torch.float32)]
    narrow, wide = (kind([weight], lr=0.125) for weight in weights)
    for step in range(4):
        for weight, optimizer in zip(weights, (narrow, wide), strict=True):
            weight.grad = torch.full_like(weight, 1 + step / 128)
            optimizer.step()
        narrow.load_state_dict(narrow.state_dict())
    torch.testing.assert_close(narrow.state[weights[0]], wide.state[weights[1]], rtol=0, atol=0)
    torch.testing.assert_close(weights[0], weights[1].bfloat16())
