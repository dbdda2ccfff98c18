"""zero.Init gives the weights of a plain build, in a share of the memory."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from weights.memory import MIB, cap_memory, linux_only
from weights.twins import Twins, small

from support.pool import pooled
from support.training import close, config, on_ranks, same_weights, seeded, start, weights
from truezero import zero
from truezero.core.runtime import info_of
from truezero.errors import UsageError


def partitioned(model):
    return [bool(info_of(param)) and not info_of(param).flat.is_unsharded for param in model.parameters()]


class Reinitialising(nn.Module):
    """The habits of real constructors."""

    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.empty(1, 8))
        early_alias = self.token.data
        self.embed, self.head = nn.Embedding(9, 8, padding_idx=0), nn.Linear(8, 9)
        self.head.weight = self.embed.weight
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 5), 2, enable_nested_tensor=False)
        self.recurrent, self.norm = nn.LSTM(8, 3), nn.BatchNorm1d(3)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2))
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
        self.rewrapped = nn.Parameter(self.recurrent.bias_hh_l0.detach())
        self.twin = copy.deepcopy(self.normed)
        self.odd = nn.ParameterDict({"scalar": torch.tensor(2.0), "empty": torch.ones(0), "turned": torch.rand(3, 5).T})
        self.counts = nn.Parameter(torch.arange(5), requires_grad=False)
        early_alias.normal_()
        self.apply(self.initialise)
        nn.init.orthogonal_(self.recurrent.weight_hh_l0)
        self.recurrent.bias_ih_l0.data[3:6].fill_(1)
        self.twin.bias.data = self.normed.bias.data * 2 + torch.rand(3)
        self.register_buffer("derived", self.embed.weight.detach().sum(0))

    def initialise(self, module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=0.1)
            module.bias.detach().uniform_()


@pooled(ranks=3)
def test_the_same_seed_gives_the_model_of_a_plain_build():
    plain, state = seeded(Reinitialising), torch.get_rng_state()
    with zero.Init():
        model = seeded(Reinitialising)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(partitioned(model))
    assert model.head.weight is model.embed.weight
    for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert isinstance(param, nn.Parameter)
        assert (param.shape, param.dtype, param.requires_grad) == (
            expected.shape,
            expected.dtype,
            expected.requires_grad,
        )
    same_weights(model, plain, 0)
    close({name: value.clone() for name, value in model.state_dict().items()}, dict(plain.state_dict()), 0)


@pooled(ranks=3)
def test_other_seeds_on_each_rank_give_the_model_of_rank_0():
    with zero.Init():
        model = seeded(Reinitialising, seed=dist.get_rank())
    same_weights(model, seeded(Reinitialising), 0)


@pooled
def test_as_a_decorator_nested_and_repeated():
    @zero.Init(config_dict_or_path=config(3))
    def build(depth):
        return nn.Sequential(nn.Linear(3, 3), *([build(depth - 1)] if depth else []))

    for _ in range(2):
        model = seeded(lambda: build(2))
        assert all(partitioned(model))
        plain = seeded(lambda: nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))))
        close(list(weights(model).values()), list(plain.parameters()), 0)


@pooled
def test_a_constructor_that_raises_leaves_nothing_patched():
    set_state = nn.Module.__setstate__
    with pytest.raises(KeyError), zero.Init(config_dict_or_path=config(3)):
        nn.Sequential(nn.Linear(3, 3), {}["missing"])
    assert not any(partitioned(small())) and nn.Module.__setstate__ is set_state


@pooled
def test_disabled_it_partitions_nothing():
    set_state = nn.Module.__setstate__
    with zero.Init(enabled=False):
        model = seeded(small)
    assert not any(partitioned(model)) and nn.Module.__setstate__ is set_state


@pooled
def test_on_a_finished_module():
    model = seeded(small)
    zero.Init(module=model)
    assert all(partitioned(model))
    same_weights(model, seeded(small), 0)


@pytest.mark.parametrize("modifier", [0, 1])
@pooled
def test_a_constructor_may_leave_a_parameter_to_one_rank(modifier):
    class Chosen(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(70))
            with zero.GatheredParameters(self.weight, modifier_rank=modifier):
                if dist.get_rank() == modifier:
                    self.weight.data.fill_(3)

    with zero.Init():
        model = Chosen()
    assert model.weight.tolist() == [3] * 70


@pooled
def test_ranks_that_build_different_modules_are_told():
    with pytest.raises(UsageError, match=r"(?s)different modules.*rank 1: Linear.weight.*\[4, 2\]"), zero.Init():
        nn.Linear(2, 3 + dist.get_rank())


@pytest.mark.parametrize(("stage", "precision"), [(0, None), (1, "bf16"), (2, "fp16"), (3, None), (3, "bf16")])
@pooled
def test_initialize_takes_wholly_and_partly_partitioned_models(stage, precision):
    settings = config(stage, precision=precision)
    with zero.Init(config_dict_or_path=settings):
        wholly = seeded(small)
    assert {param.dtype for param in wholly.parameters()} == {
        {"bf16": torch.bfloat16, "fp16": torch.float16, None: torch.float32}[precision]
    }
    partly = seeded(small)
    zero.Init(module=partly.blocks[1][0])
    for model in (wholly, partly):
        Twins(settings, model=model).check()  # The masters have the fp32 bits of a plain build.


@pytest.mark.parametrize(
    "settings", [config(3, mics_shard_size=2), config(3, zero_hpz_partition_size=2)], ids=["MiCS", "hpZ"]
)
@pooled(ranks=4)
def test_a_model_built_within_groups_trains_with_or_without_them(settings):
    with zero.Init(config_dict_or_path=config(3, mics_shard_size=2)):
        model = seeded(small, seed=dist.get_rank())
    Twins(settings, model=model).check()


@pooled
def test_a_partitioned_model_can_be_cast_loaded_and_copied():
    with zero.Init():
        model = seeded(small)
    plain = seeded(small, 1)
    model.load_state_dict(plain.state_dict())
    assert all(partitioned(model.double()))
    whole = copy.deepcopy(model)
    assert not any(partitioned(whole))
    for each in (model, whole):
        same_weights(each, plain.double(), 0)


class Wide(nn.Module):
    """24 layers of 4 MiB, which the parent initialises again."""

    def __init__(self, copied):
        super().__init__()
        first = nn.Linear(2048, 2048)
        self.layers = nn.ModuleList(
            [first, *[copy.deepcopy(first) if copied else nn.Linear(2048, 2048) for _ in range(23)]]
        )
        for at, layer in enumerate(self.layers):
            nn.init.constant_(layer.weight, at)


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("copied", [False, True], ids=["constructed", "deepcopy"])
def test_a_model_larger_than_each_ranks_memory(copied):
    def run():
        with zero.Init():
            warm_up = small()
        start(warm_up, config(3))
        # A quarter of 384 MiB, the layer being built, the one before it, and a shard on its way. The layers are large
        # enough that Python's own allocations, of a few MiB, do not matter.
        _kept = cap_memory(144 * MIB)
        with pytest.raises(RuntimeError, match="allocate"):
            Wide(copied)
        with zero.Init():
            model = Wide(copied)
        assert [layer.weight[-1, -1].item() for layer in model.layers] == list(range(24))

    on_ranks(run, 4)


@pooled
def test_a_state_dict_tells_tied_weights_by_their_addresses():
    """As `save_pretrained` and safetensors do, which then write from those addresses."""

    def build():
        model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(6)))
        model[5].weight = model[0].weight
        return model

    with zero.Init():
        model = seeded(build)
    state = model.state_dict()
    addresses = [values.untyped_storage().data_ptr() for values in state.values()]
    assert len(set(addresses)) == 5 and addresses[0] == addresses[5]
    assert addresses == [values.data_ptr() for values in state.values()]
    close({name: values.clone() for name, values in state.items()}, dict(seeded(build).state_dict()), 0)
