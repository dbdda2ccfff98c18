"""A run that is saved and resumed equals one that was never stopped, from its very first step."""

import copy

import torch

from device.cases import DISK, HOST, case, plain_on_device, variants
from support.training import Stack, adamw, close, config, masters, same_weights, seeded, start, train, train_plain

ON_HOST, ON_DISK = config(2, offload_optimizer=HOST), config(3, offload_optimizer=DISK, offload_param=DISK)


@variants(
    "settings",
    {"3-to-host": (config(3), ON_HOST), "host-to-3": (ON_HOST, config(3)), "disk-to-0": (ON_DISK, config(0))},
    slow={"3-to-3": (config(3), config(3)), "1-to-disk": (config(1), ON_DISK)},
)
@case
def test_resuming_in_another_placement(settings):
    saving, loading = settings
    plain = plain_on_device()
    expected = train_plain(plain, adamw(plain), range(4))
    first = start(seeded(Stack), saving, adamw)
    train(first, range(2))
    first.save_checkpoint("saved")
    second = start(seeded(Stack, seed=1), loading, adamw)
    second.load_checkpoint("saved")
    close(train(second, range(2, 4)), expected[2:])
    same_weights(second.module, plain)


@variants("settings", {"3": config(3)}, slow={"host": ON_HOST, "disk": ON_DISK})
@case
def test_the_optimizers_state_is_loaded_whole_and_then_follows_a_wrapped_step(settings):
    plain = plain_on_device()
    expected = train_plain(plain, adamw(plain), range(4))
    first = start(seeded(Stack), settings, adamw)
    train(first, range(2))
    state = copy.deepcopy(first.optimizer.state_dict())
    second = start(copy.deepcopy(first.module), settings, adamw)
    second.optimizer.load_state_dict(state)
    close(train(second, [2]), expected[2:3])
    step = second.optimizer.optimizer.step
    second.optimizer.optimizer.step = lambda: step()
    close(train(second, [3]), expected[3:])
    same_weights(second.module, plain)


class Dropping(Stack):
    def forward(self, x):
        return super().forward(torch.nn.functional.dropout(x, 0.3))


@variants("precision", {"fp16": "fp16"}, slow={"bf16": "bf16", "fp32": None})
@case
def test_going_back_repeats_every_bit_with_the_dropout_of_the_device(precision):
    engine = start(seeded(Dropping), config(3, precision=precision), adamw)
    train(engine, [0])
    engine.save_checkpoint("saved")
    expected = train(engine, [1, 2]), masters(engine.module)
    engine.load_checkpoint("saved")
    close((train(engine, [1, 2]), masters(engine.module)), expected, 0)
