"""Optimizers compute what they would in one process, with their state divided among the ranks where that can be."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from models.kit import along, fit
from torch.optim import Optimizer

from scripts.optimizers import Lookahead
from support.pool import everywhere, everywhere_on_three, pooled
from support.training import Stack, adamw, close, config, parity, same_weights, seeded, start, train, train_plain
from truezero.errors import UsageError
from truezero.optim.lamb import Lamb
from truezero.optim.lion import Lion
from truezero.optim.muon import Muon
from truezero.utils import declare_tensor_wise, safe_get_full_optimizer_state


@declare_tensor_wise
class RowWise(Optimizer):
    """A user's class of the usual kind, which needs whole tensors and counts its calls."""

    def __init__(self, params, lr=0.02):
        super().__init__(params, {"lr": lr})
        self.calls = 0

    def params(self):
        return [param for group in self.param_groups for param in group["params"] if param.grad is not None]

    def momentum(self, param):
        return self.state[param].setdefault("momentum", torch.zeros_like(param))

    def size(self):
        return self.param_groups[0]["lr"] / self.calls

    @torch.no_grad()
    def step(self):
        self.calls += 1
        size = self.size()
        for param in self.params():
            momentum = self.momentum(param).mul_(0.9).add_(param.grad)
            param.data = param.data - size * momentum / (momentum.norm(dim=-1, keepdim=True) + 0.1)


class OwnDictionary(RowWise):
    def __init__(self, params):
        super().__init__(params)
        self.momenta = {param: torch.zeros_like(param) for param in self.param_groups[0]["params"]}

    def momentum(self, param):
        return self.momenta[param]


class OwnList(RowWise):
    def __init__(self, params):
        super().__init__(params)
        self.momenta = [torch.zeros_like(param) for param in self.param_groups[0]["params"]]

    def momentum(self, param):
        return self.momenta[[id(other) for other in self.param_groups[0]["params"]].index(id(param))]


class GlobalNorm(RowWise):
    def size(self):
        self.param_groups[0]["norm"] = math.sqrt(sum(param.grad.square().sum().item() for param in self.params()))
        return super().size() / max(1.0, self.param_groups[0]["norm"])


@declare_tensor_wise
class BareLookahead(Lookahead):
    """Leaves the inner optimizer out of its `state_dict`."""

    state_dict, load_state_dict = Optimizer.state_dict, Optimizer.load_state_dict

    def __init__(self, params):
        super().__init__(params, lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9))


@declare_tensor_wise
class NormalisedAdam(torch.optim.Adam):
    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                param.grad /= param.grad.norm()
        super().step()


class ClippingAdam(torch.optim.Adam):
    """Couples its tensors in a method that `step` calls."""

    def __init__(self, params):
        super().__init__(params, lr=0.01, eps=1e-2)

    def _init_group(self, group, *lists):
        torch.nn.utils.clip_grad_norm_(group["params"], 0.1)
        return super()._init_group(group, *lists)


def kept_elements(engine):
    """For each rank, how many elements of state it keeps."""
    states = [info.state.values for info in engine.optimizer.members()]
    mine = sum(value.numel() for state in states for value in state.values() if torch.is_tensor(value) and value.ndim)
    kept = [None] * dist.get_world_size()
    dist.all_gather_object(kept, mine)
    return kept


sometimes_unused = along(lambda rank, step: [0, 1 + step % 2] if rank else [1 + step % 2])


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, Lamb, RowWise, BareLookahead, NormalisedAdam])
@everywhere_on_three
def test_whole_tensor_optimizers_are_divided(stage, kind):
    engine = parity(Stack, config(stage, clip=2.0), sometimes_unused, lambda model: kind(model.parameters()))
    kept = kept_elements(engine)
    assert max(kept) < 0.5 * sum(kept) if stage else len(set(kept)) == 1


@pytest.mark.parametrize("kind", [OwnDictionary, OwnList, GlobalNorm, ClippingAdam])
@everywhere
def test_optimizers_that_keep_their_own_state_or_look_at_all_parameters(stage, kind):
    engine = parity(Stack, config(stage), sometimes_unused, lambda model: kind(model.parameters()))
    assert kind is not GlobalNorm or engine.optimizer.param_groups[0]["norm"] > 0


@pytest.mark.parametrize(("kind", "divided"), [(RowWise, True), (GlobalNorm, False)])
@pooled
def test_a_declaration_does_not_cover_subclasses(kind, divided):
    engine = start(model := Stack(), config(3), lambda model: kind(model.parameters()))
    train(engine, range(1))
    assert (sum(kept_elements(engine)) == sum(param.numel() for param in model.parameters())) == divided


@pooled
def test_an_optimizer_that_draws_makes_the_update_of_rank_zero():
    class Sampling(RowWise):
        def params(self):
            return [param for param in super().params() if random.random() < 0.5]

    engine, plain = start(seeded(Stack), config(2), lambda model: Sampling(model.parameters())), seeded(Stack)
    random.seed(dist.get_rank())
    before = random.getstate()
    train(engine, range(2))
    assert (random.getstate() == before) == (dist.get_rank() > 0)
    random.seed(0)
    train_plain(plain, Sampling(plain.parameters()), range(2))
    same_weights(engine.module, plain)


@pytest.mark.parametrize("kind", [torch.optim.Muon, Muon])
@pooled
def test_muon(kind):
    def optimizer(model):
        return kind([param for param in model.parameters() if param.ndim == 2], lr=0.02)

    def same_batch(model, rank, step):
        """The mean of equal gradients is exact, so that Muon's bf16 sees the bits of one process."""
        return fit(model, 0, step)

    assert all(kept_elements(parity(Stack, config(3), same_batch, optimizer)))


ELEMENT_WISE = {
    **{name: {} for name in ("Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")},
    "Adagrad": {"initial_accumulator_value": 0.1, "lr_decay": 0.1},
    "Adam": {"amsgrad": True, "maximize": True, "weight_decay": 0.1, "eps": 1e-4},
    "AdamW": {"foreach": True, "eps": 1e-4},
    "RMSprop": {"centered": True, "momentum": 0.5, "eps": 1e-3},
    "SGD": {"momentum": 0.9, "dampening": 0.5, "fused": True},
    "Lion": {},
}


@pytest.mark.parametrize("name", ELEMENT_WISE)
@pooled
def test_element_wise_optimizers(name):
    def optimizer(model):
        kind = Lion if name == "Lion" else getattr(torch.optim, name)
        return kind(model.parameters(), lr=0.01, **ELEMENT_WISE[name])

    parity(Stack, config(2), fit if name == "SGD" else sometimes_unused, optimizer)


@everywhere
def test_a_parameter_that_no_rank_used_keeps_its_value_moments_and_count(stage):
    model, plain = seeded(Stack), seeded(Stack)
    engine, optimizer = start(model, config(stage), adamw), adamw(plain)
    loss_of = along(lambda rank, step: [0, 1] if (rank, step) in ((0, 0), (1, 3)) else [0])
    for steps in ([0], [1, 2], [3]):
        close(train(engine, steps, loss_of), train_plain(plain, optimizer, steps, loss_of))
        same_weights(model, plain)
        state = optimizer.state[plain.blocks[1][0].weight]
        close(safe_get_full_optimizer_state(model.blocks[1][0].weight, "exp_avg"), state["exp_avg"])
        assert model.blocks[2][0].weight not in engine.optimizer.state
    assert state["step"] == 2
    assert [int(engine.optimizer.state[param]["step"]) for param in model.blocks[1].parameters()] == [2] * 4


@pooled
def test_an_optimizer_that_fails_on_one_rank_stops_all():
    @declare_tensor_wise
    class Fragile(RowWise):
        def size(self):
            return 1 / (dist.get_rank() * self.param_groups[0]["lr"]) if self.param_groups[0].get("armed") else 0.1

    engine = start(Stack(), config(3), lambda model: Fragile(model.parameters()))
    engine.optimizer.param_groups[0]["armed"] = True
    with pytest.raises(UsageError, match=r"Fragile\.step\(\) raised ZeroDivisionError"):
        train(engine, range(1))


@pytest.mark.parametrize("name", ["Lamb", "Muon"])
@pooled
def test_lamb_and_muon_from_the_config(name):
    engine = start(seeded(Stack), config(3) | {"optimizer": {"type": name, "params": {"lr": 0.01}}}, None)
    losses = train(engine, [0] * 4)
    assert type(engine.optimizer.optimizer).__name__ == name and losses[-1] < losses[0]
