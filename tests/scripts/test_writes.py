"""Writes that are undone, rebinding, aliases, addresses and `ds_tensor`."""

import ctypes
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize
from weights.twins import noise

from support.auditing import audited
from support.pool import pooled
from support.training import (
    Stack,
    close,
    config,
    masters,
    parity,
    same_weights,
    seeded,
    sgd,
    squared,
    start,
    train,
    train_plain,
)
from truezero.errors import UsageError
from truezero.zero import GatheredParameters


def swap_by_copy(params, use):
    kept = [param.detach().clone() for param in params]
    for values in ([0.9 * each for each in kept], kept):
        with GatheredParameters(params, modifier_rank=0):
            for param, new in zip(params, values, strict=True):
                param.data.copy_(new)
        use()


def swap_by_rebinding(params, use):
    kept = [param.data for param in params]
    for values in ([0.9 * each for each in kept], kept):
        for param, new in zip(params, values, strict=True):
            param.data = new
        use()


def swap_through_ds_tensor(params, use):
    kept = [param.ds_tensor.clone() for param in params]
    for values in ([0.9 * each for each in kept], kept):
        for param, new in zip(params, values, strict=True):
            param.ds_tensor.copy_(new)
        use()


def add_and_subtract(params, use):
    for sign in (1, -1):
        with torch.no_grad():
            for seed, param in enumerate(params):
                param.add_(noise(param, seed) / 4, alpha=sign)
        use()


@pytest.mark.parametrize(
    ("stage", "edit"),
    [*itertools.product([1, 3], [swap_by_copy, swap_by_rebinding, add_and_subtract]), (3, swap_through_ds_tensor)],
)
@pooled
def test_a_write_that_is_undone_gives_the_masters_their_bits_back(stage, edit):
    engine = start(seeded(Stack), config(stage, precision="bf16"))
    train(engine, [0])
    before, losses = masters(engine.module), []
    edit(list(engine.parameters()), torch.no_grad()(lambda: losses.append(squared(engine, 0, 0))))
    assert losses[0] != losses[1]
    close(masters(engine.module), before, 0)


@pytest.mark.parametrize("stage", [1, 3])
@pooled
def test_a_write_that_is_only_partly_taken_back_stays(stage):
    engine, plain = start(seeded(Stack), config(stage, precision="bf16")), seeded(Stack).bfloat16()
    with torch.no_grad():
        for change in (0.25, -0.125):
            engine.module.head.weight.add_(change), plain.head.weight.add_(change)
            close(squared(engine, 0, 0), squared(plain, 0, 0), 0)
    close(masters(engine.module)["head.weight"], plain.head.weight.detach().float(), 0)


class FakeQuantized(nn.Linear):
    def forward(self, x):
        kept = self.weight.data
        self.weight.data = (kept * 8).round() / 8
        result = super().forward(x)
        self.weight.data = kept
        return result


@pytest.mark.parametrize("stage", [0, 2, 3])
@pooled
def test_data_that_is_rebound_and_restored_in_forward(stage):
    parity(lambda: nn.Sequential(nn.Linear(11, 9), FakeQuantized(9, 5)), config(stage))


@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_a_tensor_that_was_assigned_to_data_shares_the_weight(stage):
    engine, plain = start(seeded(Stack), config(stage)), seeded(Stack)
    for model in (engine.module, plain):
        model.head.weight.data = values = noise(plain.head.weight, 1)
        values.mul_(2)
    close(train(engine, range(2)), train_plain(plain, sgd(plain), range(2)))


@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_tying_through_data_is_refused(stage):
    engine = start(model := seeded(Stack), config(stage))
    model.blocks[0][0].weight.data = model.blocks[1][0].weight.data
    with pytest.raises(UsageError, match=r"blocks\.0\.0\.weight was set to that of blocks\.1\.0\.weight"):
        train(engine, [0])


@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_aliases_from_before_initialize_follow_the_weight_and_write_to_it(stage):
    model, plain = seeded(Stack), seeded(Stack)
    rows, plain_rows = model.head.weight.data[1:], plain.head.weight.data[1:]
    engine, optimizer = start(model, config(stage)), sgd(plain)
    for step in range(2):
        train(engine, [step]), train_plain(plain, optimizer, [step])
        close(rows, plain_rows)
        rows.mul_(0.5), plain_rows.mul_(0.5)
    same_weights(model, plain)


@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_a_forward_that_writes_through_the_data_of_a_view(stage):
    class Clearing(nn.Linear):
        def forward(self, x):
            self.weight[0].data.zero_()
            return super().forward(x)

    parity(lambda: nn.Sequential(nn.Linear(11, 9), Clearing(9, 5)), config(stage))


def _at(address):
    return torch.frombuffer((ctypes.c_int16 * 4).from_address(address), dtype=torch.bfloat16)


def _through_a_holder(weight):
    (holder := torch.empty(0)).data = weight[2]
    return holder


UNCOUNTED = {
    "data of a row": lambda weight: weight[2].data,
    "data of a transpose": lambda weight: weight.T.data,
    "data of a detached row": lambda weight: weight.detach()[2].data,
    "NumPy": lambda weight: torch.from_numpy(weight[2].detach().view(torch.int16).numpy()).view(weight.dtype),
    "DLPack": lambda weight: torch.from_dlpack(weight[2].detach()),
    "holder": _through_a_holder,
    "address": lambda weight: _at(weight.data_ptr()),
    "address of a row": lambda weight: _at(weight[2].data_ptr()),
}


@pytest.mark.parametrize("alias", UNCOUNTED)
@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_a_write_through_a_view_that_begins_in_a_later_forward_reaches_the_master(stage, alias):
    model = seeded(lambda: nn.Sequential(nn.Linear(11, 9), nn.Linear(9, 5)))
    engine = start(model, config(stage) | {"bf16": {"enabled": True}})
    inputs = torch.ones(4, 11, dtype=torch.bfloat16)
    engine.backward(engine(inputs).sum()), engine.step()
    want = masters(model)
    UNCOUNTED[alias](written := torch.zeros(5, 9, dtype=torch.bfloat16)).fill_(3)
    want["1.weight"][written == 3] = 3

    def restart(layer, _):
        UNCOUNTED[alias](layer.weight).fill_(3)

    model[1].register_forward_pre_hook(restart)
    engine(inputs)
    close(masters(model), want, 0)


SHARING = {
    "data": lambda other, gradient: setattr(other, "data", gradient),
    "storage": lambda other, gradient: other.set_(gradient.untyped_storage()).sum(),
    "unbound storage": lambda other, gradient: other.set_(torch.Tensor.untyped_storage(gradient)).sum(),
}


@pytest.mark.parametrize("way", SHARING)
@pooled
def test_sharing_the_memory_of_a_gradient_is_refused(way):
    engine = start(seeded(Stack), config(2))
    engine.backward(squared(engine, dist.get_rank(), 0))
    with pytest.raises(UsageError, match=r"gradient of head\.weight, which is partitioned"):
        SHARING[way](torch.zeros(3, 11), engine.module.head.weight.grad)


@pooled
def test_a_reference_model_follows_the_policy_under_an_audit_and_a_budget(tmp_path):
    """As trl's `sync_ref_model`. The first commit starts an audit, for which the budget drops the buffers it kept."""
    settings = audited(config(3), tmp_path, first_steps=1) | {"truezero": {"memory_budget": "90%"}}
    policy, reference, plain, plain_reference = (seeded(Stack, seed) for seed in (0, 1, 0, 1))
    engine, _frozen = start(policy, settings), start(reference, config(3), None)
    both = [*policy.parameters(), *reference.parameters()]
    for step in range(4):
        with GatheredParameters(both):  # As for generation, so the budget leaves room for it.
            pass
        train(engine, [step])
    with GatheredParameters(both, modifier_rank=0):
        if dist.get_rank() == 0:
            mix(policy, reference)
    train_plain(plain, sgd(plain), range(4))
    mix(plain, plain_reference)
    same_weights(reference, plain_reference)
    same_weights(policy, plain)


def mix(policy, reference):
    for own, other in zip(policy.parameters(), reference.parameters(), strict=True):
        other.data.mul_(0.4).add_(own.data, alpha=0.6)


@pooled
def test_a_parametrization_that_one_rank_registers_in_forward_is_no_write():
    """peft does this for `target_parameters`."""

    def loss_of(model, rank, step):
        if rank == 0:
            with torch.no_grad():
                squared(model, rank, step)
        return squared(model, rank, step)

    class Squashed(nn.Linear):
        def forward(self, x):
            parametrize.register_parametrization(self, "weight", nn.Tanh())
            result = super().forward(x)
            parametrize.remove_parametrizations(self, "weight", leave_parametrized=False)
            return result

    parity(lambda: nn.Sequential(nn.Linear(11, 9), Squashed(9, 7), nn.Linear(7, 5)), config(3), loss_of)


@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_a_write_through_an_address(stage):
    engine, plain = start(seeded(Stack), config(stage)), seeded(Stack)
    train(engine, [0]), train_plain(plain, optimizer := sgd(plain), [0])
    for model in (engine.module, plain):
        ctypes.c_float.from_address(model.head.weight.data_ptr() + 8).value = 3.0
    close(train(engine, [1, 2]), train_plain(plain, optimizer, [1, 2]))


@pooled
def test_addresses_of_other_units_last_until_the_running_unit_ends():
    class Grouped(Stack):
        def forward(self):
            addresses = [block[0].weight.data_ptr() for block in self.blocks]
            return [ctypes.c_float.from_address(address).value for address in addresses]

    engine = start(seeded(Grouped), config(3, stage3_max_live_parameters=0))
    assert engine() == seeded(Grouped)()


@pytest.mark.parametrize("threshold", [0, 10**5])
@pooled(ranks=3)
def test_ds_tensor_is_cut_as_deepspeed_cuts_it_and_writes_reach_the_weight(threshold):
    engine, plain = start(seeded(Stack), config(3, stage3_param_persistence_threshold=threshold)), seeded(Stack)
    param, whole = engine.module.blocks[0][0].bias, plain.blocks[0][0].bias.data
    close(param.ds_tensor.clone(), torch.cat([whole, torch.zeros(1)]).view(3, 6)[dist.get_rank()], 0)
    param.ds_tensor.fill_(dist.get_rank())
    whole.copy_(torch.arange(17) // 6)
    close(train(engine, range(2)), train_plain(plain, sgd(plain), range(2)))


@pooled
def test_a_broadcast_into_ds_tensor_that_changes_only_one_rank():
    engine = start(seeded(lambda: nn.Linear(4, 2)), config(3))
    dist.broadcast(engine.module.weight.ds_tensor, 0)
    close(engine.module.weight.detach(), seeded(lambda: nn.Linear(4, 2)).weight.detach()[:1].repeat(2, 1), 0)


@pooled
def test_a_sam_step_that_calls_the_model_itself_keeps_the_masters():
    engine = start(seeded(Stack), config(1, precision="bf16"))
    before = masters(engine.module)
    add_and_subtract(list(engine.parameters()), lambda: squared(engine.module, 0, 0).backward())
    close(masters(engine.module), before, 0)


@pooled
def test_slight_noise_of_each_ranks_own_in_a_large_gradient_is_refused_and_training_goes_on():
    engine = start(seeded(lambda: nn.Linear(2000, 2000)), config(2))
    engine.backward(squared(engine, 0, 0))
    grad = engine.module.weight.grad
    grad += noise(grad, dist.get_rank()) * grad.std() / 200
    with pytest.raises(UsageError, match="different values on different ranks"):
        engine.step()
    train(engine, [0])
    assert engine.was_step_applied()


@pytest.mark.parametrize("stage", [0, 3])
@pooled
def test_a_gradient_hook_from_before_initialize_sees_the_gradient_of_one_process(stage):
    def clamp(param):
        param.grad.clamp_(-0.1, 0.1)

    model, plain = seeded(Stack), seeded(Stack)
    for each in (model, plain):
        each.head.weight.register_post_accumulate_grad_hook(clamp)
    train(start(model, config(stage)), [0])
    (sum(squared(plain, rank, 0) for rank in range(2)) / 2).backward(), sgd(plain).step()
    same_weights(model, plain)


@pooled
def test_a_16_bit_edit_after_one_through_ds_tensor_keeps_the_bits_of_the_other_rows():
    engine = start(model := seeded(Stack), config(3, precision="bf16"))
    want = -masters(model)["head.weight"]
    model.head.weight.ds_tensor.neg_()
    model.head.weight.data[0] = want[0] = 0
    close(masters(engine.module)["head.weight"], want, 0)
