"""Apart from `experts.py`, since `make gpu-check` runs without peft."""

import peft

PARAMETERS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def with_lora(build, **changes):
    """On the experts and on attention. B does not start at zero, so that A has a gradient from the first step on."""
    options = {"r": 2, "target_modules": ["q_proj"], "target_parameters": PARAMETERS, "init_lora_weights": False}
    return lambda: peft.get_peft_model(build(), peft.LoraConfig(**options | changes)).train()
