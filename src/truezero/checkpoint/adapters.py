"""Notes at a save which tensors make up a peft model's adapters, so that an export needs neither peft nor the model."""

import enum
import json
import sys
from typing import Any

import torch
from torch import Tensor, nn

from truezero.checkpoint.live import plain_name
from truezero.log import warn_once


def describe(model: nn.Module) -> dict[str, Any]:
    """For each adapter, its `config` as JSON and its `tensors`. All ranks call this, since peft reads some weights.

    `tensors` maps each key of peft's file to a name in the checkpoint, or to values that peft has computed.
    """
    peft, model = sys.modules.get("peft"), getattr(model, "_orig_mod", model)
    if peft is None or not isinstance(model, peft.PeftModel):
        return {}
    try:
        return {name: _describe(peft, model, name) for name in model.peft_config}
    except Exception as error:  # The checkpoint itself is whole without this.
        warn_once(f"truezero export will give no adapter for this run, because peft raised {error!r}.")
        return {}


def _describe(peft: Any, model: Any, adapter: str) -> dict[str, Any]:
    listed = nn.Module.state_dict(model, keep_vars=True)
    tensors_by_name = {name: value for name, value in listed.items() if torch.is_tensor(value)}
    names = {id(value): plain_name(name) for name, value in tensors_by_name.items()}
    with torch.no_grad():
        chosen = peft.get_peft_model_state_dict(model, dict(tensors_by_name), adapter, save_embedding_layers=False)
    tensors: dict[str, str | Tensor] = {
        plain_name(key): names.get(id(value)) or value.detach().to("cpu", copy=True) for key, value in chosen.items()
    }
    config = model.peft_config[adapter].to_dict() | {"inference_mode": True}
    return {"config": json.dumps(config, default=_plain, indent=2, sort_keys=True) + "\n", "tensors": tensors}


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else value.value if isinstance(value, enum.Enum) else str(value)
