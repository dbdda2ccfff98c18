"""Parameters of any kind train like one process."""

import functools
import warnings
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
from models.kit import chain, fit, variant
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import truezero
from support.pool import everywhere, everywhere_on_three, on_gloo
from support.training import (
    Stack,
    adamw,
    batch,
    close,
    config,
    masters,
    parity,
    same_weights,
    seeded,
    sgd,
    start,
    train,
    train_plain,
    weights,
)
from truezero.config import load_settings
from truezero.errors import UsageError
from truezero.execution.runtime import runtime
from truezero.params.sharded_parameter import raw_data
from truezero.plan.units import plan_units


class Marked(nn.Parameter):
    pass


class Menagerie(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[2][0].weight = self.blocks[0][0].weight
        self.blocks[1].append(nn.Linear(11, 11)).append(nn.Linear(11, 11))
        self.blocks[1][4].weight = self.blocks[1][3].weight
        self.blocks.append(self.blocks[0])
        self.blocks[1][2].weight.requires_grad_(False)
        self.blocks[2][2].weight = nn.Parameter(torch.randn(17, 11).T / 4)
        self.blocks[2][2].bias = Marked(torch.randn(22)[::2])
        self.scale, self.nothing = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.zeros(0, 3))
        self.order = nn.Parameter(torch.randperm(11), requires_grad=False)
        self.mask = nn.Parameter(torch.rand(11) > 0.3, requires_grad=False)
        self.precise = nn.Parameter(torch.rand(3, dtype=torch.float64))
        self.phases = nn.ParameterDict({"first": torch.randn(3, dtype=torch.complex64)})
        self.shifts = nn.ParameterList([torch.randn(3), torch.randn(1, 3)])

    def forward(self, x):
        y = super().forward(x[:, self.order] * self.mask) * self.scale + self.nothing.sum() + sum(self.shifts)
        return (y * self.precise).float() + (y * self.phases["first"]).abs()


@pytest.mark.parametrize("optimizer", [sgd, adamw])
@everywhere_on_three
def test_tied_frozen_scalar_empty_strided_integer_and_mixed(stage, optimizer):
    model = parity(Menagerie, config(stage, clip=1.0), fit, optimizer).module
    assert model.blocks[2][0].weight is model.blocks[0][0].weight
    assert isinstance(model.blocks[2][2].bias, Marked)
    with truezero.zero.GatheredParameters(model.parameters()):
        assert type(model.blocks[2][2].bias) is Marked


class First(nn.Module):
    """Calls a layer that takes several inputs, or gives several outputs."""

    def __init__(self, layer, inputs=1):
        super().__init__()
        self.layer, self.inputs = layer, inputs

    def forward(self, x):
        return self.layer(*[x] * self.inputs)[0]


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(11, 11))


def convolution():
    layer = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
    return nn.Sequential(nn.Unflatten(0, (1, 2, 2)), layer, nn.Flatten(0, 2))


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.Sequential(nn.Linear(11, 11), nn.Tanh()))


LAYERS = {
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(11, 11)),
    "old weight norm": old_weight_norm,
    "orthogonal": lambda: nn.utils.parametrizations.orthogonal(nn.Linear(11, 11)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(11, 11), "weight", 0.3),
    "LSTM": lambda: First(nn.LSTM(11, 11, num_layers=2)),
    "GRU": lambda: First(nn.GRU(11, 11)),
    "RNN cell": lambda: nn.RNNCell(11, 11),
    "attention": lambda: First(nn.MultiheadAttention(11, 1), inputs=3),
    "encoder layer": lambda: nn.TransformerEncoderLayer(11, 1, 9),
    "batch norm": lambda: nn.Sequential(nn.Linear(11, 11, bias=False), nn.BatchNorm1d(11)),
    "channels last": convolution,
    "TorchScript": scripted,
}


@pytest.mark.parametrize("layer", LAYERS)
@on_gloo
def test_torch_layers(layer):
    parity(chain(LAYERS[layer]), config(3), fit)


@on_gloo
def test_a_model_that_is_all_torchscript():
    parity(scripted, config(3), fit)


@on_gloo
def test_a_padded_encoder_in_eval_mode():
    def build():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 9, batch_first=True), 2).eval()

    engine, x = start(seeded(build), config(3)), torch.ones(2, 3, 8).cumsum(2)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        got, want = (model(x, src_key_padding_mask=padding) for model in (engine, seeded(build)))
    close(got[~padding], want[~padding])


@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "SparseAdam"])
@everywhere
def test_sparse_embedding_gradients(stage, kind):
    def loss_of(model, rank, step):
        rows = model(torch.tensor([rank, 3 + step, 3 + step, 9, 10]))
        return rows[: 5 if step < 2 else 4].square().mean()  # Later, row 10 is looked up and gets no gradient.

    def optimizer(model):
        return getattr(torch.optim, kind)(model.parameters(), lr=0.1)

    parity(lambda: nn.Sequential(nn.Embedding(12, 7, sparse=True)), config(stage, accumulation=2), loss_of, optimizer)


@everywhere
def test_freezing_and_thawing_in_mid_run(stage):
    def build():
        model = Stack()
        model.blocks[0].requires_grad_(False)
        model.blocks[2][0].bias.requires_grad_(False)
        return model

    model, plain = seeded(build), seeded(build)
    engine, plain_optimizer = start(model, config(stage), adamw), adamw(plain)
    for step in range(4):
        for each, optimizer in ((model, engine.optimizer), (plain, plain_optimizer)):
            each.blocks[1].requires_grad_(step != 2)
            if step == 1:
                each.requires_grad_(True)
                optimizer.add_param_group({"params": [*each.blocks[0].parameters(), each.blocks[2][0].bias]})
        close(train(engine, [step]), train_plain(plain, plain_optimizer, [step]))
    same_weights(model, plain)


@everywhere
def test_mixed_16_and_32_bit_parameters(stage):
    def forward(model, x):
        return model.head(model.blocks[0](x) * model.gain.float())

    build = variant(forward, gain=lambda: nn.Parameter(torch.ones(11, dtype=torch.bfloat16)))
    engine, plain = start(seeded(build), config(stage)), seeded(build)
    assert engine.gain.dtype == torch.bfloat16
    close(train(engine, range(1), fit), train_plain(plain, sgd(plain), range(1), fit))
    got, want = weights(engine.module), dict(plain.named_parameters())
    torch.testing.assert_close(got.pop("gain"), want.pop("gain"))
    close(got, want)


class Router(nn.Linear):
    """Computes in fp32 whatever the model's dtype: by casting itself, as Switch Transformers do, or its weights."""

    def __init__(self, casts_itself):
        super().__init__(11, 11)
        self.casts_itself = casts_itself

    def forward(self, x):
        if self.casts_itself:
            self.to(torch.float32)
        return nn.functional.linear(x.float(), self.weight.float(), self.bias.float()).to(x.dtype)


@pytest.mark.parametrize("checkpointed", [False, True])
@everywhere
def test_a_module_that_casts_itself_to_fp32_in_forward(stage, checkpointed):
    def trained(casts_itself):
        def build():
            model = Stack()
            model.blocks[1] = Router(casts_itself)
            if checkpointed:
                model.blocks[1].forward = functools.partial(checkpoint, model.blocks[1].forward, use_reentrant=False)
            return model

        engine = start(seeded(build), config(stage, accumulation=2, precision="bf16"))
        before = masters(engine.module)
        train(engine, range(6))
        assert all(param.dtype == torch.bfloat16 for param in engine.parameters())
        with pytest.raises(UsageError, match="while an engine trains it"):
            engine.blocks[1].float()
        return {name: master - before[name] for name, master in masters(engine.module).items()}

    # They differ by one bf16 rounding of the router's gradient, which casting itself spares it.
    got, want = trained(True), trained(False)
    for name, change in want.items():
        assert (got[name] - change).norm() <= 4 * torch.finfo(torch.bfloat16).eps * change.norm(), name


@pytest.mark.parametrize("change", ["added", "replaced", "on one rank"])
@everywhere
def test_a_parameter_attached_later_is_named(stage, change):
    engine = start(seeded(Stack), config(stage))
    if change == "replaced":
        engine.blocks[1][0].bias = nn.Parameter(torch.zeros(17))
    elif change == "added" or dist.get_rank() == 1:
        engine.blocks[1][0].bias_too = nn.Parameter(torch.zeros(17))
    with pytest.raises(UsageError, match=r"blocks\.1\.0\.bias.*initialize"):
        train(engine, range(1))


@everywhere
def test_a_second_initialize_takes_in_a_new_layer(stage):
    model, plain = seeded(Stack), seeded(Stack)
    train(start(model, config(stage)), range(1))
    train_plain(plain, sgd(plain), range(1))
    model.head, plain.head = seeded(lambda: nn.Linear(11, 2), dist.get_rank()), seeded(lambda: nn.Linear(11, 2))
    close(train(start(model, config(3 - stage)), range(2)), train_plain(plain, sgd(plain), range(2)))
    same_weights(model, plain)


class Unrepeated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(11, 300), nn.Linear(300, 300), nn.Linear(300, 200)

    def forward(self, x):
        return self.third(self.second(self.first(x)).tanh())


def unit_names(model):
    return [unit.name for unit in plan_units(model, load_settings(config(3)), runtime.leaf_modules)]


def test_units_of_a_model_without_repeated_blocks():
    assert unit_names(Unrepeated()) == ["model", "first", "second", "third"]


def test_one_huge_block_is_split_unless_it_is_a_leaf():
    model = nn.Sequential(Unrepeated())
    assert unit_names(model) == ["model", "0", "0.first", "0.second", "0.third"]
    truezero.utils.set_z3_leaf_modules(model, [Unrepeated])
    assert unit_names(model) == ["model", "0"]


@pytest.mark.parametrize("leaf", [False, True])
@on_gloo
def test_split_blocks_and_leaves_train(leaf):
    def build():
        model = nn.Sequential(Unrepeated())
        truezero.utils.set_z3_leaf_module(model[0], leaf)
        return model

    parity(build, config(3), fit)


@everywhere
def test_a_model_of_one_layer_with_fewer_elements_than_ranks(stage):
    parity(lambda: nn.Linear(1, 1, bias=False), config(stage), lambda m, rank, step: m(batch(rank, step, 1)).sum())


@everywhere
def test_weights_that_a_kernel_moves_with_no_new_version(stage):
    """As cuDNN does in `flatten_parameters`."""

    def forward(self, x):
        for param in self.head.parameters():
            if type(param) is nn.Parameter:
                raw_data.__set__(param, raw_data.__get__(param).clone())
        return Stack.forward(self, x)

    parity(variant(forward), config(stage))


def put_on_a_queue(model):
    ForkingPickler.dumps(model.state_dict())


@pytest.mark.parametrize("share", [nn.Module.share_memory, put_on_a_queue])
@everywhere
def test_weights_that_were_sent_to_another_process_go_on_training(stage, share):
    def loss_of(model, rank, step):
        if step == 1:
            share(model)
        return fit(model, rank, step)

    parity(Stack, config(stage), loss_of)


ALIASES = {
    "parameter": lambda model: setattr(model.blocks[0][2].weight, "data", model.blocks[0][0].weight.data.t()),
    "buffer": lambda model: model.register_buffer("row", model.head.weight.data[1]),
    "view": lambda model: setattr(model, "transposed", model.head.weight.t()),
}


@pytest.mark.parametrize("alias", ALIASES)
@on_gloo
def test_tensors_that_share_a_weights_memory_are_refused(alias):
    model = seeded(Stack)
    ALIASES[alias](model)
    with pytest.raises(UsageError, match=r"weight.* share memory"):
        start(model, config(1))


@on_gloo
def test_interleaved_parts_of_one_tensor_share_nothing():
    def build():
        model = Stack()
        model.blocks[0][2].bias.data, model.blocks[1][2].bias.data = torch.randn(11, 2).unbind(1)
        return model

    parity(build, config(1))
