"""The update of sampled parameters is that of the user's optimizer in one process, or the table says why not."""

import os
import random
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from support.auditing import VICTIM, Net, audited, engine_for, failure, passes_unnoticed, report, victim
from support.pool import pooled
from support.training import adamw, config, seeded, sgd, start, train, trainable
from truezero.core.storage import fetch
from truezero.features.audit import update
from truezero.optim.lamb import Lamb
from truezero.optim.lion import Lion
from truezero.optim.muon import Muon
from truezero.utils import declare_tensor_wise

MATCH = "sampled pieces match a plain step"


@declare_tensor_wise
class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups, self.steps = inner, inner.param_groups, 0

    def step(self):
        self.inner.step()
        self.steps += 1
        for param in (param for group in self.param_groups for param in group["params"]):
            slow = self.state[param].setdefault("slow", param.detach().clone())
            if self.steps % 2 == 0:
                param.data.copy_(slow.lerp_(param.detach(), 0.5))


class Normalised(torch.optim.SGD):
    """Needs all parameters at once."""

    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        super().step()


class Noisy(torch.optim.SGD):
    def __init__(self, model, noise, **attributes):
        super().__init__(trainable(model), lr=0.05)
        vars(self).update(attributes, noise=noise)

    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data.add_(param.grad + self.noise(self), alpha=-0.05)


def two_groups(model):
    matrices, rest = ([param for param in trainable(model) if param.ndim == ndim] for ndim in (2, 1))
    return torch.optim.AdamW([{"params": matrices}, {"params": rest, "lr": 0.0101}], lr=0.01)


OPTIMIZERS = {
    "sgd": sgd,
    "two groups": two_groups,
    "coupled decay": lambda model: torch.optim.Adam(trainable(model), weight_decay=0.1, amsgrad=True),
    "fused": lambda model: torch.optim.AdamW(trainable(model), fused=True),
    "nadam": lambda model: torch.optim.NAdam(trainable(model)),
    "lion": lambda model: Lion(trainable(model)),
    "muon": lambda model: Muon(trainable(model)),
    "lamb": lambda model: Lamb(trainable(model)),
    "adafactor": lambda model: torch.optim.Adafactor(trainable(model)),
    "wrapper": lambda model: Lookahead(adamw(model)),
    "global norm": lambda model: Normalised(trainable(model), lr=0.1, momentum=0.9),
}


def update_counts(folder):
    return [step["checks"]["update"]["counts"] for step in report(folder)["steps"]]


def all_match(folder):
    assert all(list(counts) == [MATCH] and counts[MATCH] >= 16 for counts in update_counts(folder)), report(folder)


def not_checked(folder, reason):
    for step in report(folder)["steps"]:
        assert step["checks"]["update"]["result"] == "-"
        assert {reason in why for why in step["checks"]["update"]["not_checked"]} == {True}, step


@pytest.mark.parametrize("name", OPTIMIZERS)
@pooled(ranks=3)
def test_optimizers(tmp_path, name):
    passes_unnoticed(Net, config(3, clip=0.1), tmp_path, optimizer=OPTIMIZERS[name])
    all_match(tmp_path)


@pytest.mark.parametrize(
    ("stage", "precision", "name"),
    [(0, None, "wrapper"), (0, "bf16", "sgd"), (1, "fp16", "muon"), (2, "fp16", "fused")],
)
@pooled(ranks=3)
def test_stages_and_precisions(tmp_path, stage, precision, name):
    passes_unnoticed(Net, config(stage, 2, 0.1, precision), tmp_path, optimizer=OPTIMIZERS[name])
    all_match(tmp_path)


@pytest.mark.parametrize("name", ["two groups", "lamb"])
@pooled
def test_offload(tmp_path, name):
    disk = {"device": "nvme", "nvme_path": str(tmp_path)}
    settings = config(3, precision="bf16", offload_param=disk, offload_optimizer=disk)
    passes_unnoticed(Net, settings, tmp_path, optimizer=OPTIMIZERS[name])
    all_match(tmp_path)


@pytest.mark.parametrize("name", ["coupled decay", "lion"])
@pooled
def test_a_million_elements_among_which_some_cancel(tmp_path, name):
    settings = audited(config(2, clip=0.1), tmp_path, first_steps=3)
    train(start(seeded(lambda: nn.Linear(1000, 1000)), settings, OPTIMIZERS[name]), range(3))
    assert [list(counts) for counts in update_counts(tmp_path)] == [[MATCH]] * 3


@pooled
def test_sparse_gradients(tmp_path):
    def loss_of(engine, rank, step):
        return engine(torch.tensor([rank, 4 + step])).square().sum()

    def build():
        return nn.Embedding(9, 5, sparse=True)

    passes_unnoticed(build, config(2), tmp_path, loss_of, lambda model: torch.optim.SparseAdam(trainable(model)))
    assert update_counts(tmp_path) == [{MATCH: 1}] * 2


@pytest.mark.parametrize("name", ["two groups", "wrapper"])
@pooled
def test_sample_of_a_larger_model(tmp_path, name):
    with mock.patch.object(update, "_MOST_ELEMENTS", 150):
        passes_unnoticed(Net, config(3), tmp_path, optimizer=OPTIMIZERS[name])
    for check in (step["checks"]["update"] for step in report(tmp_path)["steps"]):
        assert (check["result"], list(check["counts"])) == ("partial", [MATCH, "not checked"])
        assert len(check["not_checked"]["too large"]) == 6


@pooled
def test_sample_is_bounded_covers_the_groups_and_varies(tmp_path):
    members = engine_for(tmp_path, config(3), optimizer=two_groups).optimizer.members()
    with mock.patch.object(update, "_MOST_ELEMENTS", 250):
        samples = [update.choose_sample(members, step) for step in range(1, 60)]
    assert all(sum(info.shape.numel() for info in sample) <= 250 for sample in samples)
    assert all({members[info] for info in sample} == {0, 1} for sample in samples)
    assert {info for sample in samples for info in sample} == set(members)


def test_rounding_that_a_sign_magnifies_is_allowed_only_where_it_occurs():
    want, before = torch.tensor([0.1, 0.1]), torch.zeros(2)
    shaken = [torch.tensor([-0.1, 0.1])]
    assert update._difference(torch.tensor([-0.1, 0.1]), slice(None), want, before, shaken) == 0
    assert update._difference(torch.tensor([0.1, -0.1]), slice(None), want, before, shaken) == pytest.approx(2)


# What cannot be checked.


@pooled
def test_optimizer_that_needs_more_than_the_sample(tmp_path):
    with mock.patch.object(update, "_MOST_ELEMENTS", 500):
        passes_unnoticed(Net, config(3), tmp_path, optimizer=OPTIMIZERS["global norm"])
    not_checked(tmp_path, "needs all at once")


NOISES = {
    "torch": lambda _: torch.rand(()),
    "python": lambda _: random.random(),
    "private": lambda optimizer: torch.rand((), generator=optimizer.generator),
}


@pytest.mark.parametrize("source", NOISES)
@pooled
def test_optimizer_that_draws(tmp_path, source):
    def optimizer(model):
        random.seed(0)
        return Noisy(model, NOISES[source], generator=torch.Generator().manual_seed(dist.get_rank()))

    passes_unnoticed(Net, config(2), tmp_path, optimizer=optimizer)
    not_checked(tmp_path, "draws random numbers")


@pooled
def test_optimizer_that_is_not_deterministic(tmp_path):
    train(engine_for(tmp_path, config(2), optimizer=lambda model: Noisy(model, lambda _: os.urandom(1)[0] / 1e4)), [0])
    not_checked(tmp_path, "not deterministic")


@pooled
def test_optimizer_that_cannot_be_copied(tmp_path):
    passes_unnoticed(Net, config(2), tmp_path, optimizer=lambda model: Noisy(model, lambda _: 0, lock=threading.Lock()))
    not_checked(tmp_path, "raised TypeError")


@pooled
def test_counter_outside_the_optimizer_counts_only_real_steps(tmp_path):
    calls = []
    engine = engine_for(tmp_path, config(0), optimizer=lambda model: Noisy(model, lambda _: calls.append(0) or 0))
    calls.clear()
    train(engine, [0])
    assert len(calls) == 16
    not_checked(tmp_path, "keeps state outside itself")


@pooled
def test_global_step_hook_sees_no_copy(tmp_path):
    engine, stepped = engine_for(tmp_path, config(2)), set()
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.add(optimizer)):
        train(engine, [0])
    assert stepped == {engine.optimizer.optimizer}
    not_checked(tmp_path, "step hooks")


@pooled
def test_own_step_hook_runs_once_and_is_no_obstacle(tmp_path):
    engine, calls = engine_for(tmp_path, config(2)), []
    engine.optimizer.register_step_post_hook(lambda *_: calls.append(0))
    train(engine, [0])
    assert calls == [0]
    all_match(tmp_path)


# Planted faults.


def second_update_fails(folder, name, fault, clip=0.0):
    """`fault(engine, update, members, with_grads, divisor)` takes the place of the second update."""
    engine = engine_for(folder, config(3, clip=clip), optimizer=OPTIMIZERS[name])
    train(engine, [0])
    sound = engine.optimizer.updater.update
    engine.optimizer.updater.update = lambda *args: fault(engine, sound, *args)
    found = failure(engine, folder, steps=[1])
    assert (found["check"], found["step"]) == ("update", 2)
    return found


@pytest.mark.parametrize("name", ["lamb", "muon", "wrapper"])
@pooled
def test_wrong_scale(tmp_path, name):
    second_update_fails(tmp_path, name, lambda _, update, members, used, divisor: update(members, used, divisor * 1.01))


@pooled
def test_forgotten_clip(tmp_path):
    second_update_fails(tmp_path, "adafactor", lambda _, update, members, used, __: update(members, used, 2), clip=0.1)


@pooled
def test_clip_by_a_wrong_norm(tmp_path):
    engine = engine_for(tmp_path, config(3, clip=0.1), optimizer=OPTIMIZERS["lamb"])
    squares = engine.optimizer.model.grads.squares
    engine.optimizer.model.grads.squares = lambda: 1.1 * squares()
    assert failure(engine, tmp_path)["check"] == "update"


@pooled
def test_learning_rate_of_another_group(tmp_path):
    def fault(engine, update, members, used, divisor):
        return update(members, used | {victim(engine): 1}, divisor)

    found = second_update_fails(tmp_path, "two groups", fault)
    assert found["parameter"] == VICTIM
    assert "learning rate" in found["cause"]


@pooled
def test_stale_moment(tmp_path):
    def fault(engine, update, *args):
        old = fetch(victim(engine).state.values["exp_avg"]).clone() if victim(engine).piece.numel else None
        update(*args)
        if old is not None:
            fetch(victim(engine).state.values["exp_avg"]).copy_(old)

    found = second_update_fails(tmp_path, "two groups", fault)
    assert found["parameter"] == VICTIM
    assert "in exp_avg." in found["problem"]


@pytest.mark.parametrize("name", ["two groups", "lamb"])
@pooled
def test_misplaced_moment(tmp_path, name):
    def fault(engine, update, *args):
        if (moment := victim(engine).state.values.get("exp_avg_sq")) is not None:
            fetch(moment).copy_(fetch(moment).roll(1))
        update(*args)

    assert second_update_fails(tmp_path, name, fault)["parameter"] == VICTIM


@pooled
def test_skipped_update(tmp_path):
    def fault(engine, update, members, used, divisor):
        return update(members, {info: at for info, at in used.items() if info is not victim(engine)}, divisor)

    assert second_update_fails(tmp_path, "sgd", fault)["parameter"] == VICTIM


@pooled
def test_doubled_update(tmp_path):
    def fault(engine, update, *args):
        optimizer = engine.optimizer.optimizer
        with mock.patch.object(optimizer, "step", lambda step=optimizer.step: (step(), step())):
            return update(*args)

    assert "made twice" in second_update_fails(tmp_path, "sgd", fault)["cause"]
