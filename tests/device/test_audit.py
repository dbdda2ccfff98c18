"""On a device the audit passes a sound run, leaves its bits alone, and finds a wrong one."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import truezero
from device.cases import HOST, case, variants
from device.test_no_waits import fused, spoiled_in
from support.training import Stack, close, config, masters, seeded, start, train
from truezero.optim.norm import DeviceScaling

AUDIT = {"audit": {"enabled": True, "output": "audit.json"}}


class Noisy(Stack):
    def __init__(self, preserve_rng_state=True):
        super().__init__(depth=2)
        self.preserve_rng_state = preserve_rng_state
        for block in self.blocks:
            block.insert(2, nn.Dropout(0.3))

    def forward(self, x):
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False, preserve_rng_state=self.preserve_rng_state)
        return self.head(x)


def result(settings):
    engine = start(seeded(Noisy), settings)
    torch.manual_seed(dist.get_rank())
    return train(engine, range(2)), masters(engine.module)


@variants(
    "settings",
    {
        "1": config(1),
        "2-fp16": config(2, precision="fp16"),
        "3": config(3, clip=0.3),
        "3-offload": config(3, precision="bf16", offload_optimizer=HOST, offload_param=HOST),
        "3-quantized": config(3, zero_quantized_weights=True, zero_quantized_gradients=True),
    },
    slow={"0": config(0)},
)
@case
def test_a_sound_run_passes_the_audit_with_the_same_bits(settings):
    close(result(settings | AUDIT), result(settings), 0)
    dist.barrier()
    steps = json.loads(Path("audit.json").read_text())["steps"]
    assert [step["findings"] for step in steps] == [[], []], steps
    for check in ("weights", "recomputation", "gradients"):
        assert steps[0]["checks"][check]["result"] == "ok", steps[0]


def clipped_on_the_device():
    return start(seeded(Stack), config(3, clip=0.3) | {"audit": AUDIT["audit"] | {"first_steps": 3}}, fused)


@pytest.mark.usefixtures("only_accelerators")
@case
def test_audited_steps_clip_and_skip_on_the_device_too():
    with mock.patch.object(DeviceScaling, "of", wraps=DeviceScaling.of) as scaling:
        train(clipped_on_the_device(), range(3), spoiled_in(2))
    assert scaling.call_count == 2  # The host decides on the first update, which makes the state.
    dist.barrier()
    steps = json.loads(Path("audit.json").read_text())["steps"]
    assert [(step["checks"]["update"]["result"], step["findings"]) for step in steps] == [("ok", [])] * 3, steps


@pytest.mark.usefixtures("only_accelerators")
@variants("field", {"no skip": "found_inf", "a wrong clip": "grad_scale"})
@case
def test_the_audit_finds_a_fault_of_the_update_on_the_device(field):
    def faulty(*args, right=DeviceScaling.of):
        scaling = right(*args)
        return scaling._replace(**{field: getattr(scaling, field) * {"found_inf": 0, "grad_scale": 2}[field]})

    with mock.patch.object(DeviceScaling, "of", faulty), pytest.raises(truezero.errors.AuditError, match="step 2"):
        train(clipped_on_the_device(), range(2), spoiled_in(1) if field == "found_inf" else spoiled_in())


@case
def test_the_audit_finds_a_recomputation_with_another_dropout_mask():
    engine = start(seeded(lambda: Noisy(preserve_rng_state=False)), config(3) | AUDIT)
    with pytest.raises(truezero.errors.AuditError, match="recomputation: step 1"):
        train(engine, [0])
