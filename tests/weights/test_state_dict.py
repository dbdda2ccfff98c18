"""`state_dict()` and one-by-one gathers at stage 3, as RL trainers use them to send weights to a server."""

import copy
import io

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from support.pool import pooled
from support.ranks import run_ranks
from support.training import Stack, close, config, seeded, sgd, start, train, train_plain, weights
from truezero.core.flat_param import FlatParam
from truezero.zero import GatheredParameters


def trained():
    engine, plain = start(seeded(Stack), config(3)), seeded(Stack)
    train(engine, range(1))
    train_plain(plain, sgd(plain), range(1))
    return engine, plain


def gathered_flats(engine):
    return sum(flat.buffer is not None for flat in engine._sharded.flats)


@pooled
def test_an_entry_has_no_method_of_its_own_in_the_place_of_a_tensors():
    engine, plain = trained()
    name, entry = next(iter(engine.module.state_dict().items()))
    index = torch.zeros(entry.shape, dtype=torch.long)
    close(entry.gather(0, index), plain.state_dict()[name].gather(0, index))


@pytest.mark.parametrize("listing", ["module", "engine"])
@pooled(ranks=3)
def test_an_entry_is_gathered_only_while_it_is_used(listing):
    engine, plain = trained()
    state = engine.module.state_dict() if listing == "module" else engine.module_state_dict()
    assert gathered_flats(engine) == 0
    for name, value in state.items():
        close(value, plain.state_dict()[name])
        assert gathered_flats(engine) == 1


def through_torch(state):
    torch.save(state, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()))


COPIES = {
    "torch.save": through_torch,
    "safetensors": lambda state: safetensors.torch.load(safetensors.torch.save(state)),
    "deepcopy": copy.deepcopy,
    "numpy": lambda state: {name: torch.from_numpy(value.numpy()) for name, value in state.items()},
}


@pytest.mark.parametrize("way", COPIES)
@pooled(ranks=3)
def test_one_rank_copies_it_into_plain_tensors(way):
    engine, plain = trained()
    if dist.get_rank() == 1:
        copied = COPIES[way](engine.module.state_dict())
        assert {type(value) for value in copied.values()} == {torch.Tensor}
        close(dict(copied), dict(plain.state_dict()))
    dist.barrier()


def swap_and_restore(model, state):
    for param in model.parameters():
        param.data = torch.zeros_like(param)
    model.load_state_dict(state)


HABITS = {
    "a backup outlasts an assignment": swap_and_restore,
    "a write reaches the weight": lambda model, state: state["head.weight"].mul_(2),
    "an assignment does not": lambda model, state: setattr(state["head.bias"], "data", torch.ones(3)),
    "nor does a new shape": lambda model, state: state["head.weight"].t_(),
}


@pytest.mark.parametrize("habit", HABITS)
@pooled
def test_entries_behave_as_in_one_process(habit):
    engine, plain = trained()
    states = [model.state_dict() for model in (engine.module, plain)]
    for model, state in zip((engine.module, plain), states, strict=True):
        HABITS[habit](model, state)
    close(*states)
    close(engine.module.state_dict(), plain.state_dict())


@pooled
def test_entries_follow_the_updates():
    engine, plain = start(seeded(Stack), config(3)), seeded(Stack)
    states = engine.module.state_dict(), plain.state_dict()
    train(engine, range(2))
    train_plain(plain, sgd(plain), range(2))
    close(*states)


def test_one_rank_keeps_its_entries_beyond_the_end_of_the_process_group():
    def run():
        engine, plain = trained()
        state = engine.module.state_dict() if dist.get_rank() == 0 else {}
        dist.destroy_process_group()
        for name, value in state.items():
            assert type(value) is torch.Tensor
            close(value, plain.state_dict()[name])

    run_ranks(run)


@pooled(ranks=3)
def test_gathering_parameters_one_by_one_moves_each_byte_once():
    engine, plain = trained()
    gathered, gather = [], FlatParam.start_all_gather
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FlatParam, "start_all_gather", lambda flat, how: gathered.append(flat) or gather(flat, how))
        for name, param in engine.module.named_parameters():
            with GatheredParameters([param]):
                close(param.data, plain.state_dict()[name])
            assert gathered_flats(engine) == 1
    assert sorted(flat.number for flat in gathered) == [flat.number for flat in engine._sharded.flats]


@pooled
def test_a_model_that_is_assigned_the_entries_shares_the_weights():
    engine, other = start(seeded(Stack), config(3)), Stack()
    other.load_state_dict(engine.module.state_dict(), assign=True)
    train(engine, range(2))
    close(other.state_dict(), weights(engine.module), 0)
