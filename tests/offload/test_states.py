"""`offload_states` and `reload_states`. On CPU only a move to disk can be seen, and it takes the same path."""

import pytest
import torch.distributed as dist

from support.pool import pooled
from support.training import (
    Stack,
    adamw,
    close,
    config,
    same_weights,
    seeded,
    squared,
    start,
    train,
    train_plain,
)
from truezero.core.disk import DiskTensor
from truezero.errors import UsageError
from truezero.offload_states import OffloadDeviceEnum, OffloadStateTypeEnum


def in_files(engine):
    flats = engine._sharded.flats
    kinds = {
        "masters": [flat.master.stored for flat in flats],
        "gradients": [flat.grad.sharded_grad for flat in flats],
        "moments": [info.state.values.get("exp_avg") for flat in flats for info in flat.infos],
    }
    return {kind for kind, values in kinds.items() if any(isinstance(value, DiskTensor) for value in values)}


@pytest.mark.parametrize(
    ("include", "moved"),
    [
        (None, {"masters", "gradients", "moments"}),
        ([OffloadStateTypeEnum.hp_params], {"masters"}),
        ({"optim_states", "lp_grads"}, {"gradients", "moments"}),
        ("optim_states", {"moments"}),
        (["lp_params", "contiguous_grad_buffer"], set()),
    ],
)
@pooled
def test_include_chooses_what_moves(tmp_path, include, moved):
    settings = config(3, precision="bf16", offload_optimizer={"nvme_path": str(tmp_path)})
    engine = start(seeded(Stack), settings, adamw)
    train(engine, range(1))
    engine.backward(squared(engine, dist.get_rank(), 1))
    engine.offload_states(include, OffloadDeviceEnum.nvme, non_blocking=True)
    assert in_files(engine) == moved
    engine.reload_states()
    assert not in_files(engine)


@pytest.mark.parametrize("stage", [1, 3])
@pooled
def test_training_goes_on_with_or_without_a_reload(tmp_path, stage):
    model, plain = seeded(Stack), seeded(Stack)
    engine = start(model, config(stage, 2, 0.3, offload_optimizer={"nvme_path": str(tmp_path)}), adamw)
    losses = []
    for step in range(8):
        loss = squared(engine, dist.get_rank(), step)
        engine.offload_states(device="cpu")
        engine.backward(loss)
        engine.offload_states(device="nvme")
        if step % 3 == 0:
            engine.reload_states()
        engine.step()
        losses.append(loss.item())
    close(losses, train_plain(plain, adamw(plain), range(8), accumulation=2, clip=0.3))
    same_weights(model, plain)


@pooled
def test_gathered_weights_are_dropped_also_without_an_optimizer():
    engine = start(seeded(Stack), config(3, stage3_max_reuse_distance=10**9), optimizer=None)
    before = squared(engine, 0, 0).item()
    assert any(flat.buffer for flat in engine._sharded.flats)
    engine.offload_states()
    assert not any(flat.buffer for flat in engine._sharded.flats)
    assert squared(engine, 0, 0).item() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"include": ["weights"]}, "'weights' for include. Choose from optim_states, hp_params"),
        ({"device": "cuda"}, "'cuda' for device. Choose from none, cpu, nvme"),
        ({"device": "nvme"}, "Set offload_optimizer.nvme_path"),
    ],
)
@pooled
def test_wrong_arguments_are_named(arguments, message):
    engine = start(Stack(), config(3))
    with pytest.raises(UsageError, match=message):
        engine.offload_states(**arguments)
