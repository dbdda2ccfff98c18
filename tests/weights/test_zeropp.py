"""hpZ, qwZ, qgZ and MiCS."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from weights.twins import Twins, small

from support.pool import pooled
from support.training import (
    Stack,
    adamw,
    close,
    config,
    masters,
    seeded,
    squared,
    start,
    train,
    weights,
)
from truezero import utils
from truezero.core.runtime import runtime
from truezero.distributed import quantize
from truezero.distributed.group import Group
from truezero.errors import ConfigError
from truezero.zero import GatheredParameters

HPZ, QWZ, QGZ = {"zero_hpz_partition_size": 2}, {"zero_quantized_weights": True}, {"zero_quantized_gradients": True}


on_two_nodes = pooled(ranks=4, per_node=2)


@contextlib.contextmanager
def traffic(purpose):
    """The dtype and the receiver of each message that this rank sends to gather or to reduce."""
    sent, all_to_all = [], Group.all_to_all

    def noting(group, outgoing, incoming):
        if any(key[0] == purpose and handle is group.handle for key, handle in runtime.world._handles.items()):
            sent.extend((part.dtype, peer) for part, peer in zip(outgoing, group.ranks, strict=True) if part.numel())
        return all_to_all(group, outgoing, incoming)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Group, "all_to_all", noting)
        yield sent


def leaving_the_node(sent):
    assert sent
    return sum(peer // 2 != dist.get_rank() // 2 for _, peer in sent)


def with_a_frozen_block():
    model = small()
    model.blocks[1].requires_grad_(False)
    return model


@pytest.mark.parametrize(("precision", "zero"), [(None, {}), ("bf16", QWZ | QGZ)], ids=["fp32", "bf16-qwZ-qgZ"])
@on_two_nodes
def test_hpz_changes_no_bit(precision, zero):
    def result(precision, zero):
        engine = start(seeded(with_a_frozen_block), config(3, 2, 0.5, precision, **zero), adamw)
        losses = train(engine, range(2))
        engine.blocks[1][0].weight.data.mul_(0.5)
        return losses + train(engine, range(2, 4)), masters(engine.module)

    close(result(precision, zero | HPZ), result(precision, zero), 0)


@on_two_nodes
def test_hpz_gathers_leave_the_node_only_for_weights_that_have_changed():
    engine = start(seeded(with_a_frozen_block), config(3, accumulation=2, **HPZ))

    def flats_from_the_other_node():
        with traffic("gather") as forward:
            loss = squared(engine, dist.get_rank(), 0)
        with traffic("gather") as backward:
            engine.backward(loss)
        engine.step()
        return leaving_the_node(forward) / 2, leaving_the_node(backward) / 2

    assert [flats_from_the_other_node() for _ in range(4)] == [(3, 0), (0, 0), (2, 0), (0, 0)]
    utils.safe_set_full_fp32_param(engine.blocks[1][0].bias, torch.ones(17))
    assert flats_from_the_other_node() == (3, 0)
    with GatheredParameters(engine.parameters(), modifier_rank=0):
        pass
    assert flats_from_the_other_node() == (0, 0)


@pytest.mark.parametrize(
    ("key", "size"), [("zero_hpz_partition_size", 2), ("mics_shard_size", 2), ("mics_shard_size", 6)]
)
@pooled(ranks=3)
def test_a_size_that_does_not_divide_the_ranks_is_refused(key, size):
    model = seeded(small)
    with pytest.raises(ConfigError, match=f"{key} is {size}.*one of 1, 3"):
        start(model, config(3, **{key: size}))
    Twins(config(3, **{key: 3}), model=model).check()


def rounded(values):
    blocks = nn.functional.pad(values.flatten(), (0, -values.numel() % quantize.BLOCK))
    return quantize.from_int8(quantize.to_int8(blocks))[: values.numel()].view_as(values).to(values.dtype)


class Recomputed(Stack):
    def __init__(self):
        super().__init__(depth=2)

    def forward(self, x):
        x = x + self.blocks[0](x)
        return self.head(x + checkpoint(self.blocks[1], x, use_reentrant=False))


@pytest.mark.parametrize(
    ("precision", "zero"),
    [(None, QWZ), ("bf16", QWZ | HPZ), ("fp16", {"zero_quantized_nontrainable_weights": True})],
    ids=["fp32", "bf16-hpZ", "fp16-frozen-only"],
)
@pooled
def test_qwz_trains_exact_masters_with_rounded_weights(precision, zero):
    def build():
        model = Recomputed()
        model.blocks[1][2].requires_grad_(False)
        return model

    twins = Twins(config(3, precision=precision, **zero), build)
    for _ in range(2):
        twins.check_weights()
        for param in twins.plain.parameters():
            if "zero_quantized_weights" in zero or not param.requires_grad:
                param.data = rounded(param.data)
        with traffic("gather") as sent:
            twins.check_forward()
            twins.backward()
        assert torch.uint8 in dict(sent)
        twins.step()
        twins.edit(lambda model: model.blocks[1][2].weight.data[2:5].mul_(2))


def gradients(build, zero, around_forward=False, around_backward=False):
    engine = start(seeded(build), config(3, **zero))
    with GatheredParameters(engine.parameters(), enabled=around_forward):
        loss = squared(engine, dist.get_rank(), 0)
    with GatheredParameters(engine.parameters(), enabled=around_backward):
        engine.backward(loss)
    return [utils.safe_get_full_grad(param) for param in engine.parameters()]


@pooled
def test_qwz_backward_sees_exact_weights_when_the_script_gathers_for_forward():
    close(gradients(Recomputed, QWZ, around_forward=True), gradients(Recomputed, {}), 0)


@pooled
def test_qwz_backward_sees_what_forward_saw_when_the_script_gathers_for_backward():
    close(gradients(small, QWZ, around_backward=True), gradients(small, QWZ), 0)


def total_gradient(engine):
    engine.backward(squared(engine, dist.get_rank(), 0))
    return torch.cat([utils.safe_get_full_grad(param).flatten() for param in engine.parameters()])


@pytest.mark.parametrize(
    ("stage", "zero", "per_node"),
    [
        (0, {}, 2),
        (3, {}, 2),
        (2, {}, 4),
        pytest.param(1, {}, 1, marks=pytest.mark.slow),
        pytest.param(3, {"mics_shard_size": 2}, 2, marks=pytest.mark.slow),
    ],
)
@pooled(ranks=4)
def test_qgz_sends_int4_and_is_right_on_average(stage, zero, per_node):
    def layer():
        return nn.Linear(11, 40)

    exact = total_gradient(start(seeded(layer), config(stage, **zero)))
    engine = start(seeded(layer), config(stage, **zero, **QGZ), lambda m: torch.optim.SGD(m.parameters(), 0.0))
    errors = []
    with traffic("reduce") as sent:
        for _ in range(16):
            errors.append(total_gradient(engine) - exact)
            engine.step()
    assert set(dict(sent)) == {torch.uint8}
    if stage == 3 and not zero:  # One message to the other node for each step, and only to this rank's counterpart.
        assert [peer for _, peer in sent if peer != dist.get_rank()] == [
            dist.get_rank() ^ 1,
            dist.get_rank() ^ 2,
        ] * 16
    errors = torch.stack(errors)
    typical = errors.norm(dim=1).mean()
    assert 0 < typical < 0.3 * exact.norm()
    # Independent errors without bias shrink to a quarter in the mean of 16.
    assert errors.mean(0).norm() < 0.3 * typical
    everyone = [torch.empty_like(errors) for _ in range(4)]
    dist.all_gather(everyone, errors)
    close(everyone, [errors] * 4, 0)


@pytest.mark.parametrize(
    ("stage", "precision", "bad"), [(3, "fp16", torch.inf), (2, "bf16", torch.nan), (0, None, -torch.inf)]
)
@on_two_nodes
def test_qgz_does_not_hide_a_non_finite_gradient(stage, precision, bad):
    def spoilt_backward(engine, bad):
        spoil = engine.head.bias.register_hook(lambda grad: grad.index_fill(0, torch.tensor(1), bad))
        if dist.get_rank() != 3:
            spoil.remove()
        engine.backward(squared(engine, dist.get_rank(), 0))
        spoil.remove()

    engine = start(seeded(lambda: Stack(depth=0)), config(stage, precision=precision, **QGZ))
    before = masters(engine.module)
    spoilt_backward(engine, bad)
    engine.step()
    assert engine.skipped_steps == 1
    close(masters(engine.module), before, 0)

    spoilt_backward(engine, bad)
    utils.safe_set_full_grad(engine.head.bias, torch.zeros(3))
    engine.step()
    assert engine.was_step_applied()


@on_two_nodes
def test_mics_shards_within_groups_and_keeps_the_replicas_equal():
    twins = Twins(config(3, accumulation=2, mics_shard_size=2), model=seeded(small, dist.get_rank()))
    with traffic("gather") as sent:
        twins.check()
    assert leaving_the_node(sent) == 0
    pieces = [None] * 4
    dist.all_gather_object(pieces, [utils.safe_get_local_fp32_param(param) for param in twins.model.parameters()])
    close(pieces[:2], pieces[2:], 0)
    whole = [torch.cat(halves) for halves in zip(*pieces[:2], strict=True)]
    close(whole, [values.flatten() for values in weights(twins.model).values()], 0)
