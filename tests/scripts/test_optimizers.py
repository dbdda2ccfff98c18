"""Optimizers that the engine does not know, from real packages where there are any, train and resume."""

import copy
import sys
from collections import defaultdict

import bitsandbytes
import galore_torch
import prodigyopt
import pytest
import schedulefree
import torch
import torch.distributed as dist
import torchao.optim
from torch import nn

from scripts.optimizers import GlobalNorm, Lookahead, RowWise
from support.pool import pooled
from support.training import Stack, close, config, parity, same_weights, seeded, sgd, squared, start, train, train_plain
from truezero.errors import CheckpointError, UsageError
from truezero.optim.kinds import is_tensor_wise


def galore(model):
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    low_rank = {"params": matrices, "rank": 2, "update_proj_gap": 50, "scale": 0.25, "proj_type": "std"}
    return galore_torch.GaLoreAdamW([{"params": rest}, low_rank], lr=0.01, eps=1e-2, no_deprecation_warning=True)


def in_training_mode(optimizer):
    optimizer.train()
    return optimizer


OPTIMIZERS = {
    "schedulefree": lambda model: in_training_mode(schedulefree.AdamWScheduleFree(model.parameters(), eps=1e-3)),
    "prodigy": lambda model: prodigyopt.Prodigy(model.parameters(), d0=1e-3, eps=1e-3),
    "galore": galore,
    "torchao": lambda model: torchao.optim.AdamW8bit(model.parameters(), eps=1e-2),
    "bitsandbytes": lambda model: bitsandbytes.optim.AdamW8bit(model.parameters(), eps=1e-2),
    "row-wise": lambda model: RowWise(model.parameters()),
    "global norm": lambda model: GlobalNorm(model.parameters()),
    "lookahead": lambda model: Lookahead(list(model.parameters())),
}


def wide():
    """Its first weight is large enough for 8-bit moments."""
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 5))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("stage", "next_stage"), [(3, 2), pytest.param(0, 3, marks=pytest.mark.slow)])
@pooled
def test_it_trains_and_resumes_at_another_stage(tmp_path, name, stage, next_stage):
    with torch.compiler.set_stance("force_eager"):  # torchao compiles its update, which only takes time here.
        engine, plain = start(seeded(wide), config(stage), OPTIMIZERS[name]), seeded(wide)
        close(train(engine, range(3)), train_plain(plain, optimizer := OPTIMIZERS[name](plain), range(3)))
        engine.save_checkpoint(tmp_path)
        (engine := start(seeded(wide, 1), config(next_stage), OPTIMIZERS[name])).load_checkpoint(tmp_path)
        close(train(engine, range(3, 6)), train_plain(plain, optimizer, range(3, 6)))
        same_weights(engine.module, plain)


@pytest.mark.parametrize("stage", [0, 3])
@pooled
def test_a_schedule_free_optimizer_switches_the_weights_for_evaluation(stage):
    model, plain, build = seeded(Stack), seeded(Stack), OPTIMIZERS["schedulefree"]
    engine, optimizer = start(model, config(stage), build), build(plain)
    for steps in (range(3), range(3, 5)):
        train(engine, steps), train_plain(plain, optimizer, steps)
        training_loss = squared(plain, 0, 9)
        engine.optimizer.eval(), optimizer.eval()
        assert abs(squared(plain, 0, 9) - training_loss) > 1e-3
        close(squared(engine, 0, 9), squared(plain, 0, 9))
        engine.optimizer.train(), optimizer.train()
    same_weights(model, plain)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pooled
def test_the_state_dict_of_rank_zero_resumes_it_at_another_stage(tmp_path, name):
    with torch.compiler.set_stance("force_eager"):
        engine, plain = start(seeded(wide), config(3), OPTIMIZERS[name]), seeded(wide)
        assert engine.optimizer.updater.replicated == (name in ("prodigy", "global norm"))
        train(engine, range(2)), train_plain(plain, optimizer := OPTIMIZERS[name](plain), range(2))
        if dist.get_rank() == 0:
            torch.save(engine.optimizer.state_dict(), tmp_path / "optimizer.pt")
        dist.barrier()
        engine = start(copy.deepcopy(plain), config(2), OPTIMIZERS[name])
        engine.optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt", weights_only=False))
        close(train(engine, range(2, 4)), train_plain(plain, optimizer, range(2, 4)))
        same_weights(engine.module, plain)


@pytest.mark.parametrize(
    "kind",
    [
        *(bitsandbytes.optim.PagedLion8bit, bitsandbytes.optim.AdEMAMix, torchao.optim.AdamW4bit),
        *(galore_torch.GaLoreAdafactor, galore_torch.GaLoreAdamW, galore_torch.GaLoreAdamW8bit),
        *(schedulefree.AdamWScheduleFree, schedulefree.RAdamScheduleFree, schedulefree.SGDScheduleFree),
    ],
)
def test_the_listed_classes_of_other_packages_are_recognised(kind):
    assert is_tensor_wise(object.__new__(kind))


@pooled
def test_bitsandbytes_finds_the_settings_that_it_keeps_by_position():
    manager = bitsandbytes.optim.GlobalOptimManager.get_instance()

    def build(model):
        manager.initialize()
        manager.override_config(model[0].weight, "lr", 0.0)
        manager.register_parameters(model.parameters())
        return OPTIMIZERS["bitsandbytes"](model)

    try:
        parity(wide, config(2), optimizer=build, steps=1)
    finally:
        manager.initialize()


@pooled
def test_sparse_gradients_inside_a_wrapper():
    def loss_of(model, rank, step):
        return model(torch.tensor([rank, step + 3])).square().sum()

    parity(
        lambda: nn.Embedding(9, 4, sparse=True),
        config(2),
        loss_of,
        lambda model: Lookahead(list(model.parameters()), torch.optim.SparseAdam),
    )


@pooled
def test_an_object_that_another_rank_keeps_refuses_to_be_used():
    engine = start(seeded(wide), config(2), galore)
    train(engine, [0])
    try:
        has_it = engine.optimizer.state[engine.module[0].weight]["projector"].rank == 2
    except UsageError as error:
        assert "another rank keeps" in str(error)
        has_it = False
    dist.all_reduce(count := torch.tensor(int(has_it)))
    assert count == 1


@pooled
def test_an_object_of_a_foreign_class_stops_the_save(tmp_path):
    class Keeping(RowWise):
        def step(self):
            super().step()
            for state in self.state.values():
                state["stream"] = sys.stdout

    engine = start(seeded(Stack), config(2), lambda model: Keeping(model.parameters()))
    train(engine, [0])
    with pytest.raises(CheckpointError, match=r"state of .*stream"):
        engine.save_checkpoint(tmp_path)


@pooled(ranks=1)
def test_the_work_of_a_step_grows_in_proportion_to_the_groups():
    def one_group_each(model):
        return torch.optim.AdamW([{"params": param} for param in model.parameters()])

    def calls_in_a_step(depth):
        engine = start(Stack(depth=depth), config(3), one_group_each)
        train(engine, [0])
        engine.backward(squared(engine, 0, 1))
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        engine.step()
        sys.setprofile(None)
        return len(calls)

    assert calls_in_a_step(30) < 11 * calls_in_a_step(3)


@pooled
def test_modes_that_take_arguments():
    class Shifting(RowWise):
        is_training = True

        @torch.no_grad()
        def train(self, mode=True):
            for param in self.param_groups[0]["params"] if mode != self.is_training else ():
                param.add_(-1 if mode else 1)
            self.is_training = mode

        def eval(self):
            self.train(False)

    engine = start(model := seeded(Stack), config(3), lambda model: Shifting(model.parameters()))
    for switch, shift in ((engine.optimizer.eval, 1), (lambda: engine.optimizer.train(True), 0)):
        switch()
        close(model.head.bias.detach(), seeded(Stack).head.bias.detach() + shift)


@pooled
def test_a_state_that_does_not_fit_on_one_rank_is_refused_on_all_and_changes_nothing():
    engine = start(seeded(Stack), config(2))
    train(engine, [0])
    saved, before = (
        engine.optimizer.state_dict(),
        engine.optimizer.state[engine.module.head.bias]["momentum_buffer"] + 0,
    )
    if dist.get_rank() == 1:
        saved["param_groups"] *= 2
    with pytest.raises(UsageError, match="different number of parameter groups"):
        engine.optimizer.load_state_dict(saved)
    close(engine.optimizer.state[engine.module.head.bias]["momentum_buffer"] + 0, before, 0)


@pooled
def test_groups_that_are_added_later_get_the_same_owners_whenever_a_rank_asks():
    def build(model):
        return RowWise(model.head.parameters())

    engine, plain = start(model := seeded(Stack), config(2), build), seeded(Stack)
    optimizer = build(plain)
    for pick in (lambda m: [m.blocks[0][0].bias], lambda m: list(m.blocks[1].parameters())):
        engine.optimizer.add_param_group({"params": pick(model)}), optimizer.add_param_group({"params": pick(plain)})
        if dist.get_rank() == 0:
            engine.optimizer.state_dict()
    train(engine, range(2)), train_plain(plain, optimizer, range(2))
    same_weights(model, plain)


@pooled
def test_a_wrapper_that_skips_the_base_constructor_trains_and_resumes(tmp_path):
    class Bare(torch.optim.Optimizer):
        def __init__(self, model):
            self.inner = sgd(model)
            self.param_groups, self.defaults, self.state = self.inner.param_groups, {}, defaultdict(dict)

        def step(self):
            self.inner.step()

    engine, plain = start(seeded(Stack), config(3), Bare), seeded(Stack)
    train(engine, range(2)), engine.save_checkpoint(tmp_path)
    (engine := start(seeded(Stack, 1), config(3), Bare)).load_checkpoint(tmp_path)
    train(engine, [2]), train_plain(plain, sgd(plain), range(3))
    same_weights(engine.module, plain)


@pooled
def test_clipping_by_a_high_global_norm_inside_the_optimizer():
    class Clipping(torch.optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1e4)
            super().step()

    parity(Stack, config(2), lambda *args: 1e5 * squared(*args), lambda model: Clipping(model.parameters(), 1e-5))
