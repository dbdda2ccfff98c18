"""A script's changes to weights and gradients reach the next step, wherever the masters are."""

import torch
import torch.distributed as dist
from torch import nn

import truezero
from device.cases import HOST, case, plain_on_device, variants
from support.training import Stack, close, config, same_weights, seeded, sgd, squared, start, train, train_plain
from truezero import utils
from truezero.zero.overwriting import Overwriter

OFFLOADED = {"stage": 3, "offload_optimizer": HOST, "offload_param": HOST}
placements = variants(
    "zero",
    {"2": {"stage": 2}, "3": {"stage": 3}, "3-offload": OFFLOADED},
    slow={"0": {"stage": 0}, "1": {"stage": 1}, "2-offload": {"stage": 2, "offload_optimizer": HOST}},
)


def check_weight_edit(zero, edit, edit_plain=None):
    """Both edits get the weight of a middle block, between two steps."""
    model, plain = seeded(Stack), plain_on_device()
    engine, optimizer = start(model, config(**zero)), sgd(plain)
    close(train(engine, [0]), train_plain(plain, optimizer, [0]))
    with torch.no_grad():
        edit(model.blocks[1][0].weight)
        (edit_plain or edit)(plain.blocks[1][0].weight)
    close(train(engine, [1]), train_plain(plain, optimizer, [1]))
    same_weights(model, plain)


def check_gradient_edit(zero, edit, edit_plain=None):
    """Both edits get the model, between backward and the step."""
    model, plain = seeded(Stack), plain_on_device()
    engine, optimizer = start(model, config(**zero)), sgd(plain)
    optimizer.register_step_pre_hook(lambda *_: (edit_plain or edit)(plain))
    for step in range(2):
        engine.backward(squared(engine, dist.get_rank(), step))
        edit(model)
        engine.step()
    train_plain(plain, optimizer, range(2))
    same_weights(model, plain)


@placements
@case
def test_a_write_through_data(zero):
    check_weight_edit(zero, lambda weight: weight.data.neg_())


@placements
@case
def test_a_write_by_the_modifier_rank(zero):
    def on_one_rank(weight):
        with truezero.zero.GatheredParameters([weight], modifier_rank=0):
            if dist.get_rank() == 0:
                weight.neg_()

    check_weight_edit(zero, on_one_rank, torch.neg_)


@placements
@case
def test_setting_a_master(zero):
    def negate(weight):
        utils.safe_set_full_fp32_param(weight, -utils.safe_get_full_fp32_param(weight))

    check_weight_edit(zero, negate, torch.neg_)


@placements
@case
def test_clipping_by_the_script(zero):
    def clip(model):
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1

    check_gradient_edit(zero, clip)


@placements
@case
def test_setting_a_gradient(zero):
    def negate(model):
        utils.safe_set_full_grad(model.head.weight, -utils.safe_get_full_grad(model.head.weight))

    def negate_plain(model):
        model.head.weight.grad.neg_()

    check_gradient_edit(zero, negate, negate_plain)


@variants("zero", {"3": {"stage": 3}, "3-offload": OFFLOADED})
@case
def test_a_model_built_under_zero_init(zero):
    settings, plain = config(**zero), plain_on_device()
    with truezero.zero.Init(config_dict_or_path=settings):
        model = seeded(Stack)
    close(train(start(model, settings), range(2)), train_plain(plain, sgd(plain), range(2)))
    same_weights(model, plain)


@variants("zero", {"3": {"stage": 3}}, slow={"3-offload": OFFLOADED})
@case
def test_rank_0_loads_a_model_as_transformers_does(zero):
    settings, plain, values = config(**zero), plain_on_device(), seeded(Stack)
    with truezero.zero.Init(config_dict_or_path=settings):
        model = seeded(Stack, 7)
    overwriter = Overwriter(model)
    for name, module in model.named_modules():
        if params := list(module.parameters(recurse=False)):
            with overwriter.block(params, modifier_rank=0):
                if torch.distributed.get_rank() == 0:
                    module.load_state_dict(values.get_submodule(name).state_dict())
    overwriter.flush()
    close(train(start(model, settings), range(2)), train_plain(plain, sgd(plain), range(2)))
