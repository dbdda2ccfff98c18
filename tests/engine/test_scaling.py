"""Loss scaling, non-finite gradients and the accumulation window."""

import pytest
import torch
import torch.distributed as dist

from support.pool import pooled
from support.training import (
    Stack,
    adamw,
    batch,
    close,
    config,
    masters,
    on_ranks,
    same_weights,
    seeded,
    sgd,
    squared,
    start,
    train,
    train_plain,
)
from truezero.errors import NonFiniteError, UsageError
from truezero.utils import safe_get_full_optimizer_state


def poisoned_on_rank_1(model, rank, step):
    loss = squared(model, rank, step)
    return loss + model.head.bias.float().sum() * (float("inf") if rank == 1 else 0.0)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pooled
def test_fp16_overflow_on_one_rank_skips_the_step_on_all(stage):
    model, settings = seeded(Stack), config(stage, precision="fp16")
    settings["fp16"] |= {"hysteresis": 2, "loss_scale_window": 2}
    engine = start(model, settings)
    engine.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(engine.optimizer, 0.5)
    before, scales = masters(model), []
    for step in range(3):
        train(engine, [step], poisoned_on_rank_1)
        scales.append(engine.loss_scale())
    assert engine.optimizer.overflow and not engine.was_step_applied()
    assert (engine.skipped_steps, engine.get_lr()) == (3, [0.05])
    close(masters(model), before, 0)
    for step in range(3):
        train(engine, [step])
        scales.append(engine.loss_scale())
    assert scales == [256, 128, 64, 64, 64, 128]
    assert engine.get_lr() == [0.00625]


@pooled
def test_fp16_needs_a_scaled_loss():
    model, other = seeded(Stack), seeded(Stack)
    engine = start(model, config(2, accumulation=2, precision="fp16"))
    with pytest.raises(UsageError, match=r"engine\.scale"):
        squared(engine, dist.get_rank(), 0).backward()
    engine.zero_grad()
    for step in range(2):
        engine.scale(squared(engine, dist.get_rank(), step)).backward()
        engine.step()
    train(start(other, config(2, accumulation=2, precision="fp16")), range(2))
    close(masters(model), masters(other), 1e-6)


def test_a_non_finite_gradient_is_skipped_and_named_and_many_stop_the_run(capfd):
    def run():
        model = seeded(Stack)
        engine = start(model, config(3) | {"truezero": {"max_skipped_steps": 3}}, adamw)
        train(engine, range(1))
        weights, moment = masters(model), safe_get_full_optimizer_state(model.head.bias, "exp_avg")
        train(engine, range(2), poisoned_on_rank_1)
        with pytest.raises(NonFiniteError, match=r"3 steps in a row.*head\.bias"):
            train(engine, range(1), poisoned_on_rank_1)
        close(masters(model), weights, 0)
        close(safe_get_full_optimizer_state(model.head.bias, "exp_avg"), moment, 0)
        assert safe_get_full_optimizer_state(model.head.bias, "step") == 1

    on_ranks(run)
    assert "Step 2 is skipped, because the gradient of head.bias" in capfd.readouterr().err


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("style", ["bare", "no_sync", "forced", "self_scaled"])
@pooled
def test_ways_to_accumulate(style, stage):
    model, plain = seeded(Stack), seeded(Stack)
    engine = start(model, config(stage, accumulation=3))
    for step in range(6):
        loss, closes = squared(engine, dist.get_rank(), step), step % 3 == 2
        if style in ("forced", "self_scaled"):
            engine.set_gradient_accumulation_boundary(closes)
        assert engine.is_gradient_accumulation_boundary() == closes
        if style == "bare":
            loss.backward()
        elif style == "self_scaled":
            engine.backward(loss / 3, scale_wrt_gas=False)
        elif style == "no_sync":
            with engine.no_sync():
                engine.backward(loss)
        else:
            engine.backward(loss)
        if closes or style in ("bare", "no_sync"):
            engine.step()
    train_plain(plain, sgd(plain), range(6), accumulation=3)
    same_weights(model, plain)
    assert (engine.global_steps, engine.global_samples) == (2, 2 * 3 * 4 * 2)


@pooled
def test_buffers_and_integers_keep_their_dtype():
    class Counting(Stack):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(11)
            self.table = torch.nn.Parameter(torch.arange(5), requires_grad=False)

        def forward(self, x):
            return super().forward(self.norm(x))

    model = Counting()
    engine = start(model, config(3, precision="bf16"))
    train(engine, range(2), lambda engine, rank, step: engine(batch(rank, step).bfloat16()).sum())
    assert model.head.weight.dtype == torch.bfloat16
    assert model.norm.running_mean.dtype == torch.float32
    assert model.norm.num_batches_tracked == 2
    assert model.table.tolist() == [0, 1, 2, 3, 4]
