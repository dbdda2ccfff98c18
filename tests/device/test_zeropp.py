"""hpZ, MiCS, qwZ and qgZ, on two nodes of two ranks."""

import pytest
import torch
import torch.distributed as dist

from device.cases import HOST, case, plain_on_device, variants
from support.training import Stack, config, masters, parity, seeded, squared, start, train, train_plain

on_two_nodes = case(ranks=4, nodes=2)
QWZ, QGZ = {"zero_quantized_weights": True}, {"zero_quantized_gradients": True}
# Quantisation is noise without bias, which averages out of the scale of a matrix's update. The nearest wrong scale, a
# sum over three of four ranks, is off by 0.25.
SCALE_BOUND = 0.03
# An int4 code errs by at most half a step in the root mean square, which is 1/14 of its block's largest value. That is
# 0.2 of the typical value of a normal block of 64. Replicas quantise their sum once more, which makes it 0.3. int8 has
# 18 times as many steps, and weights are quantised once.
INT4_NOISE, INT8_NOISE = 0.3, 0.2 / 18


def hpz():
    return {"zero_hpz_partition_size": min(dist.get_world_size(), 2)}


def mics():
    return {"mics_shard_size": max(dist.get_world_size() // 2, 1)}


@variants("place", {"device": {}, "host": HOST})
@on_two_nodes
def test_hpz_equals_plain_training(place):
    parity(Stack, config(3, accumulation=2, offload_param=place, **hpz()), steps=2)


@variants("place", {"device": {}}, slow={"host": HOST})
@on_two_nodes
def test_mics_equals_plain_training(place):
    parity(Stack, config(3, accumulation=2, offload_optimizer=place, **mics()), steps=2)


def wide():
    return Stack(width=61, depth=2)


def bare_sgd(model):
    """With no momentum, decay or clipping, the update is the gradient times a constant."""
    return torch.optim.SGD(model.parameters(), lr=0.01)


def check_quantized_updates(settings, noise, loss_of=squared):
    """Each block matrix must move as in plain training: as far along that direction, and little across it."""
    model, plain = seeded(wide), plain_on_device(wide)
    before = {name: param.detach().clone() for name, param in plain.named_parameters()}
    train(start(model, settings, bare_sgd), range(2), loss_of)
    train_plain(plain, bare_sgd(plain), range(2))
    after = masters(model)
    got = {name: (after[name] - before[name]).cpu().flatten() for name in before}
    want = {name: (param.detach() - before[name]).cpu().flatten() for name, param in plain.named_parameters()}
    for name in (name for name in before if name.startswith("blocks") and name.endswith("weight")):
        scale = got[name].dot(want[name]) / want[name].dot(want[name])
        assert abs(scale - 1) < SCALE_BOUND, f"the update of {name} has the scale {scale:.3f}"
    got, want = torch.cat(list(got.values())), torch.cat(list(want.values()))
    error = (got - want).norm() / want.norm()
    assert error < noise, f"the update errs by {error:.3f} of its norm"


@on_two_nodes
def test_qwz_keeps_the_scale_of_the_update():
    check_quantized_updates(config(3, **QWZ), INT8_NOISE)


@pytest.mark.parametrize("stage", [0, pytest.param(1, marks=pytest.mark.slow), 2, 3])
@on_two_nodes
def test_qgz_keeps_the_scale_of_the_update(stage):
    check_quantized_updates(config(stage, **QGZ), INT4_NOISE)


@pytest.mark.parametrize("groups", ["hpZ", "MiCS"])
@on_two_nodes
def test_qwz_and_qgz_in_groups_keep_the_scale_of_the_update(groups):
    check_quantized_updates(config(3, **QWZ, **QGZ, **(hpz() if groups == "hpZ" else mics())), INT4_NOISE)


@on_two_nodes
def test_the_bound_catches_gradients_that_are_a_tenth_too_small():
    with pytest.raises(AssertionError, match=r"has the scale 0\.[89]"):
        check_quantized_updates(config(3, **QWZ, **QGZ), INT4_NOISE, lambda *args: 0.9 * squared(*args))
