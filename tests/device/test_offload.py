"""State in host memory or on disk, which crosses to the device on side streams."""

import gc

import torch
import torch.distributed as dist

from device.cases import DISK, HOST, case, device, plain_on_device, variants
from support.training import Stack, adamw, close, config, parity, same_weights, seeded, sgd, start, train, train_plain


def placed(stage, optimizer=None, param=None):
    return {"stage": stage, "offload_optimizer": optimizer or {}, "offload_param": param or {}}


PLACEMENTS = {
    "0-optimizer": placed(0, HOST),
    "2-optimizer": placed(2, HOST),
    "2-optimizer-unpinned": placed(2, HOST | {"pin_memory": False}),
    "2-optimizer-disk": placed(2, DISK),
    "3-optimizer": placed(3, HOST),
    "3-half-of-optimizer-and-weights": placed(3, HOST | {"ratio": 0.5}, HOST),
    "3-weights": placed(3, param=HOST),
    "3-both": placed(3, HOST, HOST),
    "3-both-disk": placed(3, DISK, DISK),
}


def partly_frozen():
    model = Stack()
    model.blocks[1].requires_grad_(False)
    return model


@variants("zero", PLACEMENTS)
@case
def test_offloaded_gradients_have_the_right_scale(zero):
    parity(partly_frozen, config(reduce_bucket_size=1, **zero), steps=2)


@variants("zero", PLACEMENTS)
@case
def test_offloaded_adam_with_accumulation_and_clipping(zero):
    parity(partly_frozen, config(accumulation=2, clip=0.3, reduce_bucket_size=1, **zero), optimizer=adamw, steps=2)


@variants("reloads", {"reloaded": True, "left-offloaded": False})
@case
def test_training_goes_on_after_offload_states(reloads):
    model, plain = seeded(Stack), plain_on_device()
    engine, optimizer = start(model, config(3)), sgd(plain)
    for step in range(3):
        close(train(engine, [step]), train_plain(plain, optimizer, [step]))
        engine.offload_states()
        if reloads:
            engine.reload_states()
    same_weights(model, plain)


@case(delayed=False)
def test_offload_states_frees_the_weights_and_their_momentum():
    model = seeded(lambda: Stack(width=512))
    state = 2 * sum(param.nbytes for param in model.parameters()) / dist.get_world_size()
    engine = start(model, config(3))
    train(engine, [0])
    if device().type == "cpu":
        engine.offload_states()  # A dry run has no device memory to count.
        return
    gc.collect()  # The engines of earlier cases must not pass for freed state.
    held = torch.accelerator.memory_allocated()
    engine.offload_states()
    freed = held - torch.accelerator.memory_allocated()
    assert freed > 0.95 * state, f"{freed} of {state} bytes were freed"
