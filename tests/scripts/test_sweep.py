"""Every in-place method, writing operator and collective, on everything that the engine hands out.

Each must give the weights of one process after the next step, or raise truezero's own error.
"""

import functools
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

from scripts import operations
from scripts.operations import values
from support.pool import pooled, remote
from support.training import close, config, start, weights
from truezero.errors import UsageError

TARGETS = {
    "parameter": lambda param, optimizer: param,
    "data": lambda param, optimizer: param.data,
    "detach": lambda param, optimizer: param.detach(),
    "data of a view": lambda param, optimizer: param[:].data,
    "grad": lambda param, optimizer: param.grad,
    "state": lambda param, optimizer: optimizer.state[param]["momentum_buffer"],
    "ds_tensor": lambda param, optimizer: param.ds_tensor.view(4, 4),
}
USUAL = [(3, "parameter"), (2, "data of a view"), (2, "grad"), (2, "state"), (3, "ds_tensor")]
EVERYWHERE = [(stage, target) for stage in (0, 2, 3) for target in TARGETS if stage == 3 or target != "ds_tensor"]
placements = pytest.mark.parametrize(
    ("stage", "target"), [pytest.param(*each, marks=() if each in USUAL else pytest.mark.slow) for each in EVERYWHERE]
)
# They need a tensor's memory or change its strides, and a proxy has neither.
REFUSED_BY_PROXIES = {
    *("apply_", "map_", "map2_", "set_"),
    *("t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"),
    "linalg_matrix_rank",  # It resizes its output, and resizes it back.
}


class Linear(nn.Module):
    """Weights, gradients and momenta are all `values()` when the operation comes."""

    def __init__(self, count, stacked):
        super().__init__()
        self.values = values().repeat(1 + stacked, 1)
        self.weights = nn.ParameterList(self.values.clone() for _ in range(count))

    def forward(self):
        return sum((weight * self.values).sum() for weight in self.weights)


def compare(stage, target, actions, plain_actions):
    """Runs each action on a parameter of its own, and returns the positions of those that were refused."""
    model, plain = (Linear(len(actions), target == "ds_tensor") for _ in range(2))
    engine = start(model, config(stage), lambda model: torch.optim.SGD(model.parameters(), 0, 0.5))
    optimizer, refused = torch.optim.SGD(plain.parameters(), 0, 0.5), []
    engine.backward(engine()), engine.step(), plain().backward(), optimizer.step(), optimizer.zero_grad()
    engine.backward(engine()), plain().backward()
    for at, (param, twin) in enumerate(zip(model.weights, plain.weights, strict=True)):
        try:
            actions[at](TARGETS[target](param, engine.optimizer))
        except UsageError:
            refused.append(at)
            continue
        for each in twin.data.split(4) if target == "ds_tensor" else [TARGETS[target](twin, optimizer)]:
            plain_actions[at](each)
    engine.optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] = 0.5
    engine.step(), optimizer.step()
    return refused, list(weights(model).values()), [twin.detach() for twin in plain.weights]


@remote
def sweep(stage, target, found):
    if target == "parameter":  # Overlapping strides have a test of their own.
        found = [each for each in found if operations.works_on_a_parameter(each) and "as_strided_." not in each[0]]
    for first in range(0, len(found), 40):
        batch = found[first : first + 40]
        actions = [functools.partial(operations.apply, each) for each in batch]
        names = [f"{name} {arguments}" for name, arguments in batch]
        try:
            refused, got, want = compare(stage, target, actions, actions)
        except UsageError as error:
            error.add_note("\n".join(f"weights.{at}: {name}" for at, name in enumerate(names)))
            raise
        close(dict(zip(names, got, strict=True)), dict(zip(names, want, strict=True)))
        allowed = REFUSED_BY_PROXIES if target in ("grad", "state", "ds_tensor") else set()
        allowed = allowed | {"set_data"} if target == "ds_tensor" else allowed  # There the target is a view.
        assert {batch[at][0].partition(".")[0] for at in refused} <= allowed


@pytest.fixture(scope="module")
def methods():
    return operations.methods()


@pytest.fixture(scope="module")
def operators():
    return operations.operators()


def test_the_sweep_has_arguments_for_every_method_that_writes_floats(methods):
    missing = set(operations.method_names()) - {name for name, _ in methods}
    integer_only = {name for name in missing if name.startswith(("bitwise_", "gcd", "lcm"))}
    reshaping = {"as_strided_", "resize_", "resize_as_", "resize_as_sparse_", "squeeze_", "unsqueeze_", "rename_"}
    no_values = {"detach_", "requires_grad_", "share_memory_", "sparse_resize_", "sparse_resize_and_clear_"}
    # On these values they change nothing, or give NaN or another dtype.
    not_here = {"abs_", "absolute_", "acosh_", "arccosh_", "conj_physical_", "nan_to_num_", "relu_", "float_power_"}
    other_rank = {"addmv_", "baddbmm_"}
    assert missing - integer_only - reshaping - no_values - not_here - other_rank <= {"frac_"}


@placements
def test_in_place_methods(methods, stage, target):
    sweep({"stage": stage, "target": target, "found": methods})


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "target"), EVERYWHERE)
def test_writing_operators(operators, stage, target):
    assert len(operators) > 700
    sweep({"stage": stage, "target": target, "found": operators})


def _receive(tensor):
    peer = 1 - dist.get_rank()
    sending = dist.isend(values(1), peer)
    dist.recv(tensor, peer)
    sending.wait()


def _gather(tensor):
    for rank in range(2):
        dist.gather(values(1), [tensor, values()] if dist.get_rank() == rank else None, rank)


# Each leaves the same values on both ranks.
COLLECTIVES = {
    "all_reduce": dist.all_reduce,
    "async": lambda tensor: dist.all_reduce(tensor, dist.ReduceOp.PRODUCT, async_op=True).wait(),
    "coalesced": lambda tensor: dist.group.WORLD.allreduce_coalesced([tensor]).wait(),
    "broadcast": lambda tensor: [dist.broadcast(values(1) if dist.get_rank() == r else tensor, r) for r in range(2)],
    "all_gather": lambda tensor: dist.all_gather([values(), tensor], values(dist.get_rank())),
    "all_gather_into_tensor": lambda tensor: dist.all_gather_into_tensor(tensor, values(dist.get_rank())[:2]),
    "reduce_scatter": lambda tensor: dist.reduce_scatter(tensor, [values(1), values(1)]),
    "reduce_scatter_tensor": lambda tensor: dist.reduce_scatter_tensor(tensor, values(1).repeat(2, 1)),
    "all_to_all": lambda tensor: dist.all_to_all_single(tensor, values(dist.get_rank())[:2].repeat(2, 1)),
    "scatter": lambda tensor: dist.scatter(tensor, [values(1)] * 2 if dist.get_rank() == 0 else None),
    "gather": _gather,
    "recv": _receive,
    "functional": lambda tensor: tensor.copy_(functional.all_reduce(tensor, "sum", dist.group.WORLD) + 0),
    "functional in place": lambda tensor: functional.wait_tensor(
        torch.ops._c10d_functional.all_reduce_(tensor, "sum", dist.group.WORLD.group_name)
    ),
}
# On a proxy, the two ranks would write at different times, or while the other waits where it cannot serve.
UNEVEN = ("broadcast", "gather", "recv")


@pytest.mark.filterwarnings("ignore")
@placements
@pooled
def test_collectives(stage, target):
    names = [
        name
        for name in COLLECTIVES
        if target in ("parameter", "data", "detach", "data of a view") or name not in UNEVEN
    ]
    actions = [torch.no_grad()(COLLECTIVES[name]) for name in names]
    refused, got, want = compare(stage, target, actions, actions)
    close(dict(zip(names, got, strict=True)), dict(zip(names, want, strict=True)))
    assert not refused


@pytest.mark.parametrize("target", ["parameter", "grad", "state"])
@pooled
def test_a_collective_that_leaves_the_ranks_different_is_refused(target):
    with pytest.raises(UsageError, match=r"weights\.0"):
        compare(
            2,
            target,
            [
                torch.no_grad()(
                    lambda tensor: dist.scatter(tensor, [values(1), values(2)] if dist.get_rank() == 0 else None)
                )
            ],
            [id],
        )


@pytest.mark.parametrize("target", ["parameter", "grad", "state"])
@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_a_change_of_shape_is_refused(stage, target):
    try:
        refused = compare(stage, target, [torch.no_grad()(lambda tensor: tensor.unsqueeze_(0))], [id])[0]
    except UsageError as error:
        refused = ["weights.0 the shape [1, 4, 4]" in str(error)]
    assert refused in ([0], [True]) and refused[0] is not False


@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_overlapping_strides_are_refused(stage):
    with pytest.raises(UsageError, match=r"weights\.0 .* new layout"):
        compare(stage, "parameter", [torch.no_grad()(lambda tensor: tensor.as_strided_((4, 4), (1, 1)))], [id])


@pytest.mark.parametrize("target", ["grad", "state"])
@pooled
def test_rebinding_a_proxy_writes_it_and_rebinding_its_view_is_refused(target):
    actions = [
        lambda tensor: torch.ops.aten.set_data(tensor, values(1)),
        lambda tensor: setattr(tensor[:], "data", values(1)),
    ]
    refused, got, want = compare(2, target, actions, actions)
    assert refused == [1]
    close(got, want)


@pooled
def test_a_gradient_among_the_outputs_of_an_all_gather_is_written_on_the_scripts_thread():
    engine, threads = start(Linear(1, False), config(2)), set()
    engine.backward(engine())
    gradient = engine.module.weights[0].grad
    write = type(gradient.source).write

    def noting(source, values):
        threads.add(threading.current_thread())
        write(source, values)

    with mock.patch.object(type(gradient.source), "write", noting):
        dist.all_gather([values(), gradient], values(dist.get_rank()))
    assert threads == {threading.main_thread()}
    close(gradient.clone(), values(1))
