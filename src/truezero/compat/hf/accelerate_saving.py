"""Adapts how accelerate saves: its copy of the weights, and its deletion of older checkpoints."""

import functools
import sys
from typing import Any

from truezero.compat import alias


def copy_experts_one_by_one(module: Any) -> None:
    """Below stage 3, accelerate saves a model's `state_dict()`, which would put all experts on one device.

    `module` is `accelerate.accelerator`. Nothing changes for a model without `expert_parallel`.
    """
    plain = module.Accelerator.get_state_dict

    @functools.wraps(plain)
    def get_state_dict(accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not alias.is_engine(model) or model.settings.zero.stage == 3 or model.settings.expert_ranks == 1:
            return plain(accelerator, model, *args, **kwargs)
        from truezero.checkpoint.methods import on_host  # Loaded with the engine, and too slow for every import.

        return on_host(accelerator.unwrap_model(model).state_dict(keep_vars=True))

    module.Accelerator.get_state_dict = get_state_dict


def delete_only_after_commit(module: Any) -> None:
    """Under `total_limit`, `save_state` begins by deleting the oldest checkpoint, so the newest must be whole."""
    plain = module.Accelerator.save_state

    @functools.wraps(plain)
    def save_state(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        writer = sys.modules.get("truezero.checkpoint.writer")
        if writer and accelerator.distributed_type == "DEEPSPEED":
            writer.finish_background_save()
        return plain(accelerator, *args, **kwargs)

    module.Accelerator.save_state = save_state
