"""Every way to write a weight reaches the next forward and the next update, or is refused on all ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from weights.twins import Twins, everywhere, noise, other_state, refused, run_scenario, small

from support.pool import pooled
from support.training import close, config, masters, seeded, squared, start, train
from truezero.errors import UsageError
from truezero.zero import GatheredParameters, register_external_parameter, unregister_external_parameter


def inner(model):
    return model.blocks[1][0]


def by_rank(twins, rank, params, action):
    """`action` runs on one rank only."""

    def declared(model):
        with GatheredParameters(params(model), modifier_rank=rank), torch.no_grad():
            if dist.get_rank() == rank:
                action(model)

    twins.edit(declared, torch.no_grad()(action))


def part_of_a_weight(twins):
    by_rank(twins, 1, lambda model: inner(model).weight, lambda model: inner(model).weight[3:9, 2].fill_(0.25))


def untidy_list_in_another_order(twins):
    def params(model):
        listed = [inner(model).bias, None, model.head.weight, torch.ones(2), inner(model).bias, nn.Parameter()]
        return iter(listed[:: -1 if dist.get_rank() else 1])

    by_rank(twins, 0, params, lambda model: (inner(model).bias.data.add_(0.1), model.head.weight.mul_(0.5)))


def modifier_wins(twins):
    def declared(model):
        with GatheredParameters(model.head.parameters(), modifier_rank=1):
            model.head.weight.data.copy_(noise(model.head.weight, dist.get_rank()))

    twins.edit(declared, lambda plain: plain.head.weight.data.copy_(noise(plain.head.weight, 1)))


def nested(twins):
    def edit(model, rank):
        layer = inner(model)
        with GatheredParameters(model.parameters(), modifier_rank=0), torch.no_grad():
            if rank in (0, None):
                layer.weight[0].data.fill_(0.1)
            with GatheredParameters(layer.weight, modifier_rank=1):
                if rank in (1, None):
                    layer.weight[1].data.fill_(0.2)
            with GatheredParameters(layer.parameters()):
                if rank in (0, None):
                    layer.weight[2].data.fill_(0.3)
            if rank in (0, None):
                layer.bias[:4].data.fill_(0.4)

    twins.edit(lambda model: edit(model, dist.get_rank()), lambda plain: edit(plain, None))


def undeclared_after_a_nested_block(twins):
    def edit(model):
        with GatheredParameters(inner(model).parameters()):
            with GatheredParameters(inner(model).weight, modifier_rank=0):
                pass
            inner(model).bias[:3].data.fill_(-0.3)

    twins.edit(edit)


def exception_on_the_modifier(twins):
    def edit(model):
        try:
            with GatheredParameters(model.head.bias, modifier_rank=1):
                if dist.get_rank() == 1:
                    model.head.bias.data.fill_(0.125)
                    raise KeyError
        except KeyError:
            assert dist.get_rank() == 1
        else:
            assert dist.get_rank() != 1

    twins.edit(edit, lambda plain: plain.head.bias.data.fill_(0.125))


def forward_inside_the_block(twins):
    with GatheredParameters(twins.model.parameters(), modifier_rank=0):
        twins.edit(lambda model: inner(model).weight.data.mul_(0.9))
        twins.check_forward()
        twins.train()
        twins.edit(lambda model: model.head.weight[0].data.mul_(0.9))


def load_state_dict(twins):
    twins.edit(lambda model: model.load_state_dict(other_state(model, 5)))


def load_own_state_dict(twins):
    twins.edit(lambda model: model.load_state_dict(model.state_dict()))


def in_place(twins):
    @torch.no_grad()
    def edit(model):
        inner(model).weight.clamp_(-0.2, 0.2)
        model.head.weight[1] = 0.5
        torch.mul(model.head.bias, 2, out=model.head.bias)
        torch._foreach_mul_(list(model.blocks[0].parameters()), 0.5)
        torch.manual_seed(3)
        nn.init.normal_(inner(model).bias, std=0.1)

    twins.edit(edit)


def through_data(twins):
    def edit(model):
        for param in model.parameters():
            param.data += 0.01
        inner(model).weight.data[2].zero_()
        model.head.weight.detach().T[0].fill_(0.3)
        model.head.bias.detach().view(torch.uint8).numpy()[:] = 0

    twins.edit(edit)


def under_inference_mode(twins):
    twins.edit(torch.inference_mode()(lambda model: (inner(model).weight.mul_(1.5), model.head.bias.data.add_(1))))


def rebinding_and_back(twins):
    kept = {}

    def swap(model):
        kept[model] = [param.data for param in model.parameters()]
        for param in model.parameters():
            param.data = noise(param, 7)

    def restore(model):
        for param, values in zip(model.parameters(), kept.pop(model), strict=True):
            param.data = values

    twins.edit(swap)
    twins.check_forward()
    twins.check_weights()
    twins.edit(restore)


def from_a_vector(twins):
    def edit(model):
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()) * 0.9, model.parameters())

    twins.edit(edit)


def alias_kept_over_steps(twins):
    aliases = {model: inner(model).weight.data for model in (twins.model, twins.plain)}
    twins.train()
    close(*aliases.values(), 0)
    twins.edit(lambda model: aliases[model].mul_(0.5))
    twins.check()


def between_backward_and_step(twins):
    twins.backward()
    twins.edit(lambda model: inner(model).weight.data[4:].fill_(0.05))
    twins.step()


WRITES = [
    *(part_of_a_weight, untidy_list_in_another_order, modifier_wins, nested, undeclared_after_a_nested_block),
    *(exception_on_the_modifier, forward_inside_the_block, load_state_dict, load_own_state_dict, in_place),
    *(through_data, under_inference_mode, rebinding_and_back, from_a_vector, alias_kept_over_steps),
    between_backward_and_step,
]


def undeclared_on_one_rank(twins):
    with refused("blocks.1.0.weight"):
        with GatheredParameters(inner(twins.model).weight):
            if dist.get_rank() == 1:
                inner(twins.model).weight.data.add_(1)
        masters(twins.model)  # Below stage 3, the first call in which all ranks take part.


def undeclared_and_found_in_forward(twins):
    with refused("blocks.1.0.weight"):
        alias = inner(twins.model).weight.data
        if dist.get_rank() == 0:
            alias.add_(1)
        del alias
        squared(twins.engine, dist.get_rank(), 0)
        masters(twins.model)


def by_another_rank_than_declared(twins):
    with refused("head.weight"), GatheredParameters(twins.model.head.weight, modifier_rank=0):
        if dist.get_rank() == 1:
            twins.model.head.weight.data.add_(1)


def outside_the_list(twins):
    with refused("blocks.1.0.bias"):
        with GatheredParameters(inner(twins.model).weight, modifier_rank=0):
            bias = inner(twins.model).bias.data
            if dist.get_rank() == 0:
                bias.add_(1)
        masters(twins.model)  # A persistent bias lies in another flat than the listed weight.


def different_on_each_rank(twins):
    before = masters(twins.model)
    with refused("head.weight"):
        twins.model.head.weight.data.add_(1 + dist.get_rank())
        masters(twins.model)
    # Where the edit has overwritten the master itself on every rank, rank 0's values are left.
    if not torch.equal(masters(twins.model)["head.weight"], before["head.weight"]):
        twins.edit(lambda model: None, lambda plain: plain.head.weight.data.add_(1))
    twins.edit(lambda model: model.head.weight.data.copy_(before["head.weight"]))


def another_dtype_or_shape(twins):
    for values in (twins.plain.head.bias.double(), torch.zeros(5)):
        with pytest.raises(UsageError, match=r"head\.bias.*before initialize"):
            twins.model.head.bias.data = values.detach()


def no_such_rank(twins):
    with pytest.raises(UsageError, match="modifier_rank is 9"):
        GatheredParameters(twins.model.head.bias, modifier_rank=9)


REFUSALS = [
    *(undeclared_on_one_rank, undeclared_and_found_in_forward, by_another_rank_than_declared, outside_the_list),
    *(different_on_each_rank, another_dtype_or_shape, no_such_rank),
]


@everywhere
@pytest.mark.parametrize("write", WRITES)
@pooled
def test_a_write_is_seen(write, settings, ranks):
    run_scenario(write, settings)


@everywhere
@pytest.mark.parametrize("write", REFUSALS)
@pooled
def test_a_write_that_cannot_be_kept_is_refused_and_undone(write, settings, ranks):
    run_scenario(write, settings)


@pytest.mark.parametrize("write", [part_of_a_weight, through_data])
@pooled
def test_frozen_weights_take_edits(write):
    def partly_frozen():
        model = small()
        model.blocks[1].requires_grad_(False)
        return model

    run_scenario(write, config(3, precision="bf16"), build=partly_frozen)


@pooled
def test_a_write_that_backward_would_miss_raises_as_in_torch():
    engine = start(seeded(small), config(3))
    loss = squared(engine, dist.get_rank(), 0)
    with torch.no_grad():
        engine.head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(loss)


@pooled
def test_parameters_of_another_module_need_no_registering():
    class Borrowing(nn.Module):
        def __init__(self, lender):
            super().__init__()
            self.own, self.lent = nn.Linear(11, 11), [lender.weight]
            register_external_parameter(self, lender.weight)

        def forward(self, x):
            return self.own(x) @ self.lent[0]

    def build():
        first = nn.Linear(11, 11)
        return nn.Sequential(first, Borrowing(first))

    twins = Twins(config(3), build)
    twins.check()
    unregister_external_parameter(twins.model[1], twins.model[0].weight)
    twins.edit(lambda model: model[0].weight.data.mul_(2))
    twins.check()


@pooled
def test_only_parameters_can_be_registered():
    model = start(small(), config(3)).module
    with pytest.raises(UsageError, match=r"nn\.Parameter"):
        register_external_parameter(model, torch.ones(1))


@pytest.mark.parametrize("stage", [1, 3])
@pooled
def test_a_destroyed_engine_leaves_the_edited_weights(stage):
    model = seeded(small)
    engine = start(model, config(stage, precision="bf16"))
    train(engine, range(1))
    model.head.bias.data.fill_(0.5)
    engine.destroy()
    assert model.head.bias.tolist() == [0.5] * 3
    assert masters(start(model, config(3, precision="bf16")).module)["head.bias"].tolist() == [0.5] * 3
