"""Small gradients survive fp16, and weights of unusual dtypes and classes train, save and load."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import truezero
from support.pool import pooled
from support.training import (
    Stack,
    batch,
    close,
    config,
    masters,
    same_weights,
    seeded,
    sgd,
    squared,
    start,
    train,
    train_plain,
)
from truezero import utils
from truezero.errors import UsageError
from truezero.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint


def tiny_loss(model, rank, step):
    return 1e-7 * squared(model, rank, step)


@pooled
def test_under_fp16_reading_and_assigning_a_gradient_loses_nothing():
    engine = start(seeded(Stack), config(2) | {"fp16": {"enabled": True, "loss_scale": 2**24}})
    engine.backward(tiny_loss(engine, dist.get_rank(), 0))
    param = engine.module.blocks[0][0].weight
    before = utils.safe_get_full_grad(param)
    assert before.all() and not before.half().all()
    param.grad = param.grad * 2
    close(utils.safe_get_full_grad(param), before * 2, 0)


@pooled
def test_autocast_with_fp16_scales_the_loss():
    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=5e5)

    settings = config(2) | {"torch_autocast": {"enabled": True, "dtype": "float16"}}
    engine, plain, first = start(seeded(Stack), settings, optimizer), seeded(Stack), seeded(Stack)
    train(engine, [0], tiny_loss), train_plain(plain, optimizer(plain), [0], tiny_loss)
    for name, values in masters(engine.module).items():
        want, began = plain.get_parameter(name), first.get_parameter(name)
        assert (values - want).norm() < 0.02 * (want - began).norm(), name


@pytest.mark.parametrize("in_zero_init", [False, True])
@pooled
def test_weights_that_the_model_lists_stay_in_fp32(in_zero_init):
    class Router(nn.Module):
        _keep_in_fp32_modules_strict = ("offsets",)

        def __init__(self):
            super().__init__()
            self.gate, self.offsets = nn.Linear(11, 3), nn.Parameter(torch.tensor([9.0, 9.01, 9.02]))

    settings = config(3, precision="bf16")
    with truezero.zero.Init(config_dict_or_path=settings, enabled=in_zero_init):
        model = Router()
    start(model, settings)
    assert model.gate.weight.dtype == torch.bfloat16
    close(model.offsets.detach(), torch.tensor([9.0, 9.01, 9.02]), 0)


@pooled
def test_buffer_dtype_casts_buffers_but_not_running_statistics():
    model = nn.Sequential(nn.Linear(11, 4), nn.BatchNorm1d(4))
    model.register_buffer("table", torch.ones(3))
    start(model, config(2, precision="bf16") | {"data_types": {"buffer_dtype": "bf16"}})
    assert (model.table.dtype, model[1].running_mean.dtype) == (torch.bfloat16, torch.float32)


class HeadInForward(torch.autograd.Function):
    """Runs the head's backward already in forward, as tiled losses do."""

    @staticmethod
    def forward(ctx, x, head, factor):
        with torch.enable_grad():
            (loss := factor * head(x := x.detach().requires_grad_()).square().mean()).backward()
        ctx.save_for_backward(x.grad)
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] * gradient, None, None


class Tiled(Stack):
    def forward(self, x, factor):
        return HeadInForward.apply(self.blocks[0](x), self.head, factor)


@pytest.mark.parametrize("engine_divides", [True, False])
@pytest.mark.parametrize("stage", [1, 3])
@pooled
def test_a_backward_inside_the_loss_gets_the_scale_of_the_one_that_follows(stage, engine_divides):
    engine, plain = start(seeded(Tiled), config(stage, 3)), seeded(Tiled)
    for step in range(3):
        loss = engine(batch(dist.get_rank(), step), 1 if engine_divides else 1 / 3)
        engine.backward(loss, scale_wrt_gas=engine_divides), engine.step()
        for rank in range(2):
            plain(batch(rank, step), 1 / 6).backward()
    sgd(plain).step()
    same_weights(engine.module, plain)


class OnFloat8(nn.Linear):
    def __init__(self):
        super().__init__(11, 11)
        self.base = nn.Parameter((torch.randn(11, 11) / 4).to(torch.float8_e4m3fn), requires_grad=False)

    def forward(self, x):
        return super().forward(x) + x @ self.base.float()


def with_float8():
    return nn.Sequential(OnFloat8(), OnFloat8())


def with_torchao():
    model = Stack()
    quantize_(model.blocks[1].requires_grad_(False), Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize("build", [with_float8, with_torchao])
@pytest.mark.parametrize("stage", [2, 3])
@pooled
def test_frozen_quantized_weights_start_from_rank_0_train_and_resume(tmp_path, stage, build):
    engine, plain = start(seeded(build, dist.get_rank()), config(stage)), seeded(build)
    close(train(engine, range(2)), train_plain(plain, optimizer := sgd(plain), range(2)))
    engine.save_checkpoint(tmp_path)
    (engine := start(seeded(build, 5), config(stage))).load_checkpoint(tmp_path)
    close(train(engine, range(2, 4)), train_plain(plain, optimizer, range(2, 4)))


@pooled
def test_a_tensor_subclass_is_exported_as_its_values(tmp_path):
    start(seeded(with_torchao), config(2)).save_checkpoint(tmp_path)
    saved = get_fp32_state_dict_from_zero_checkpoint(tmp_path)["blocks.1.0.weight"]
    close(saved, seeded(with_torchao).blocks[1][0].weight.dequantize(), 0)


@pooled
def test_training_float8_weights_is_refused():
    with pytest.raises(UsageError, match=r"0\.base is torch\.float8_e4m3fn, which cannot be trained"):
        start(with_float8().requires_grad_(), config(3))
