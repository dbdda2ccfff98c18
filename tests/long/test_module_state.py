"""Backward repeats a tile with all that its forward pass depended on, whatever the script has changed since."""

import contextlib
import copy
import types

import peft
import pytest
import torch
from peft.helpers import rescale_adapter_scale
from torch import nn

import truezero
from support.language import language_model, settings, text
from support.pool import pooled
from support.training import config, parity, start
from truezero.transforms.tiles import in_tiles

OPTIONS = types.SimpleNamespace(gain=1.0)
SHIFT = 0.0


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.activation, self.down = nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)
        self.nested = {"scales": [1.0]}
        self.register_buffer("offset", torch.zeros(6))

    def forward(self, x):
        return self.down(self.activation(self.up(x) * self.nested["scales"][0] * OPTIONS.gain + SHIFT + self.offset))


@contextlib.contextmanager
def entry(table, key, value):
    before, table[key] = table[key], value
    yield
    table[key] = before


@contextlib.contextmanager
def edited_in_place(mlp):
    yield
    mlp.offset.add_(0.5)


CHANGES = {
    "buffer's values": edited_in_place,
    "peft's scale": lambda mlp: rescale_adapter_scale(mlp, 0.25),
    "entry of a nested list": lambda mlp: entry(mlp.nested["scales"], 0, 3.0),
    "global": lambda mlp: entry(globals(), "SHIFT", 0.5),
    "attribute of a global": lambda mlp: entry(vars(OPTIONS), "gain", 2.0),
    "submodule": lambda mlp: entry(mlp._modules, "activation", nn.Sigmoid()),
    "stand-in weight": lambda mlp: entry(mlp.down._parameters, "weight", mlp.down.weight * 2),
}


@pytest.mark.parametrize("change", CHANGES)
@pooled(ranks=1)
def test_a_change_that_ends_before_backward(change):
    start(nn.Linear(1, 1), config(0))  # Tiles need the runtime.
    tiled = peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False), MLP())
    plain, x = copy.deepcopy(tiled.requires_grad_()), torch.randn(5, 4)
    for mlp in (tiled, plain):
        with CHANGES[change](mlp):
            result = mlp(x) if mlp is plain else in_tiles(mlp, mlp.forward, [x], 0, 2)
        result.square().sum().backward()
    torch.testing.assert_close(*([param.grad for param in mlp.parameters()] for mlp in (tiled, plain)))
    assert (tiled.nested, tiled.up.scaling, OPTIONS.gain, SHIFT) == (plain.nested, plain.up.scaling, 1.0, 0.0)


@pooled(ranks=1)
def test_a_declared_loss_whose_coefficient_changes_before_backward():
    coefficient = [0.0]

    def loss_function(logits, labels, shift_labels=None, num_items_in_batch=None, **_):
        targets = nn.functional.pad(labels[:, 1:], (0, 1), value=-100) if shift_labels is None else shift_labels
        counted = targets != -100
        return coefficient[0] * logits[counted].square().sum() / (num_items_in_batch or counted.sum())

    def build():
        model = language_model(num_hidden_layers=1)()
        model.loss_function = truezero.tokenwise(loss_function)
        return model

    def loss_of(model, rank, step):
        with entry(coefficient, 0, 0.1):
            return model(**text(rank, step)).loss

    parity(build, settings(chunked_loss=15), loss_of, steps=1)
