"""The safe_get_ and safe_set_ functions: full and local; weight, gradient and optimizer state; every group."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from weights.twins import Twins, everywhere, noise, run_scenario, small

from support.pool import pooled
from support.training import close, config
from truezero import utils
from truezero.core.runtime import info_of
from truezero.errors import UsageError
from truezero.zero import GatheredParameters


def two_groups(params):
    groups = [{"params": params[::2], "lr": 0.02}, {"params": params[1::2], "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=0.01, eps=0.01)


def pairs(twins):
    """From both groups, and such that some are cut between the ranks and some lie on one."""
    return [(twins.model.get_parameter(name), twins.masters[name]) for name in list(twins.masters)[3:7]]


def piece(param, whole):
    return whole.reshape(-1)[info_of(param).piece.in_tensor]


def full_weight(twins):
    for param, master in pairs(twins):
        utils.safe_set_full_fp32_param(param, master.copy_(noise(master, 1)))
    twins.round_masters()


def local_weight(twins):
    for param, master in pairs(twins):
        local = utils.safe_get_local_fp32_param(param)
        close(local, piece(param, master), 0)
        utils.safe_set_local_fp32_param(param, local * 0.7)
        master.mul_(0.7)
    twins.round_masters()


def getters_return_copies(twins):
    for param, _ in pairs(twins):
        utils.safe_get_full_fp32_param(param).zero_()
        utils.safe_get_local_fp32_param(param).zero_()
        utils.safe_get_full_optimizer_state(param, "exp_avg").zero_()


def weight_while_gathered(twins):
    with GatheredParameters(twins.model.parameters(), modifier_rank=0):
        twins.edit(lambda model: model.blocks[1][2].bias.data.add_(0.1))
        full_weight(twins)
        for param, master in pairs(twins):
            close(param.detach(), master.to(param.dtype), 0)


def gradients(twins):
    assert utils.safe_get_full_grad(twins.model.head.bias) is None
    twins.backward()
    for at, (param, master) in enumerate(pairs(twins)):
        close(utils.safe_get_full_grad(param), master.grad, 1e-6)
        close(utils.safe_get_local_grad(param), piece(param, master.grad), 1e-6)
        master.grad = noise(master, 2)
        if at < 2:
            utils.safe_set_full_grad(param, master.grad)
        else:
            utils.safe_set_local_grad(param, piece(param, master.grad))
        close(utils.safe_get_full_grad(param), master.grad, 1e-6)
    twins.step()


def gradients_through_a_function(twins):
    twins.backward()
    utils.safe_update_full_grad_vectorized(twins.model.parameters(), lambda grad, param: grad / param.ndim)
    for master in twins.masters.values():
        master.grad /= master.ndim
    twins.step()


def optimizer_state(twins):
    for param, master in pairs(twins):
        state = twins.optimizer.state[master]
        for key, value in state.items():
            close(utils.safe_get_full_optimizer_state(param, key), value, 1e-6)
        close(utils.safe_get_local_optimizer_state(param, "exp_avg"), piece(param, state["exp_avg"]), 1e-6)
        utils.safe_set_full_optimizer_state(param, state["exp_avg"].copy_(noise(master, 3)), "exp_avg")
        utils.safe_set_local_optimizer_state(param, piece(param, state["exp_avg_sq"].add_(0.1)), "exp_avg_sq")
        utils.safe_set_full_optimizer_state(param, state["step"].add_(2), "step")
        utils.safe_set_local_optimizer_state(param, utils.safe_get_local_optimizer_state(param, "step") + 1, "step")
        state["step"] += 1


def bad_values(twins):
    param = twins.model.head.weight
    with pytest.raises(UsageError, match=r"head\.weight has shape \[11, 3\]"):
        utils.safe_set_full_fp32_param(param, torch.zeros((11, 3) if dist.get_rank() else (3, 11)))
    with pytest.raises(UsageError, match=r"head\.weight is a float"):
        utils.safe_set_full_grad(param, 0.0)
    with pytest.raises(UsageError, match=r"no 'momentum' for head\.weight.*exp_avg, exp_avg_sq"):
        utils.safe_get_full_optimizer_state(param, "momentum")


# Each with a stage. At stage 0 every rank's piece is the whole.
SETTERS = {
    "weight": (3, utils.safe_set_full_fp32_param),
    "gradient": (2, utils.safe_set_full_grad),
    "state": (1, lambda param, value: utils.safe_set_full_optimizer_state(param, value, "exp_avg")),
    "piece": (0, lambda param, value: utils.safe_set_local_fp32_param(param, value.flatten())),
}


@pytest.mark.parametrize("target", SETTERS)
@pooled(ranks=3)
def test_values_that_differ_between_ranks_are_refused_and_change_nothing(target):
    stage, setter = SETTERS[target]
    twins = Twins(config(stage), optimizer=two_groups)
    twins.backward(), twins.step(), twins.backward()
    value = torch.ones(3, 11)
    value[0, 0] += dist.get_rank() == 2
    with pytest.raises(UsageError, match=r"head\.weight differs between the ranks, on rank 2"):
        setter(twins.model.head.weight, value)
    twins.step()
    close(utils.safe_get_full_fp32_param(twins.model.head.weight), twins.masters["head.weight"].detach())


SCENARIOS = [
    *(full_weight, local_weight, getters_return_copies, weight_while_gathered, gradients),
    *(gradients_through_a_function, optimizer_state, bad_values),
]


@everywhere
@pytest.mark.parametrize("scenario", SCENARIOS)
@pooled
def test_getters_and_setters(scenario, settings, ranks):
    run_scenario(scenario, settings, optimizer=two_groups)


@pytest.mark.parametrize("stage", [1, 3])
@pooled(ranks=3)
def test_a_gradient_set_within_the_window_is_added_to(stage):
    twins = Twins(config(stage, accumulation=2))
    twins.backward()
    twins.step()
    for param, master in pairs(twins):
        close(utils.safe_get_full_grad(param), master.grad, 1e-6)
        utils.safe_set_full_grad(param, master.grad.fill_(0.5))
    twins.backward()
    twins.step()
    assert twins.engine.was_step_applied()


@pooled
def test_state_of_an_optimizer_that_takes_whole_tensors():
    twins = Twins(config(3), optimizer=torch.optim.Adafactor)
    param, master = twins.model.head.weight, twins.masters["head.weight"]
    assert utils.safe_get_full_optimizer_state(param, "row_var") is None
    with pytest.raises(UsageError, match="after the first step"):
        utils.safe_set_full_optimizer_state(param, torch.ones(3, 1), "row_var")
    twins.train()
    rows = twins.optimizer.state[master]["row_var"]
    close(utils.safe_get_full_optimizer_state(param, "row_var"), rows)
    utils.safe_set_full_optimizer_state(param, rows.mul_(9), "row_var")
    variance = twins.optimizer.state[twins.masters["head.bias"]]["variance"].add_(1)
    utils.safe_set_local_optimizer_state(twins.model.head.bias, piece(twins.model.head.bias, variance), "variance")
    twins.check()


@pooled
def test_scalar_and_frozen_parameters():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.factor = small().requires_grad_(False), nn.ParameterList([torch.tensor(1.5)])

        def forward(self, x):
            return self.body(x) * self.factor[0]

    twins = Twins(config(3), Scaled, optimizer=lambda params: torch.optim.Adam(params, eps=0.01))
    twins.backward()
    frozen, factor = twins.model.body.head.bias, twins.model.factor[0]
    assert utils.safe_get_full_grad(frozen) is None
    assert utils.safe_get_full_grad(factor).shape == ()
    twins.step()
    assert utils.safe_get_full_optimizer_state(frozen, "exp_avg") is None
    assert utils.safe_get_full_optimizer_state(factor, "exp_avg").shape == ()
    assert utils.safe_get_local_optimizer_state(factor, "step").item() == 1
    utils.safe_set_full_fp32_param(factor, twins.masters["factor.0"].fill_(0.5))
    utils.safe_set_full_fp32_param(frozen, twins.masters["body.head.bias"].fill_(0.1))
    twins.round_masters()
    twins.check()
