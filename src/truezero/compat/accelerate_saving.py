"""Below stage 3, accelerate saves a model's `state_dict()`, which would put all spread experts on one device."""

import functools
import sys
from typing import Any


def copy_experts_one_by_one(module: Any) -> None:
    """`module` is `accelerate.accelerator`. Nothing changes for a model without `expert_parallel`."""
    plain = module.Accelerator.get_state_dict

    @functools.wraps(plain)
    def get_state_dict(accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        engines = sys.modules.get("truezero.engine")
        is_ours = engines is not None and isinstance(model, engines.Engine)
        if not is_ours or model.settings.zero.stage == 3 or model.settings.expert_ranks == 1:
            return plain(accelerator, model, *args, **kwargs)
        from truezero.checkpoint.methods import on_host  # Loaded with the engine, and too slow for every import.

        return on_host(accelerator.unwrap_model(model).state_dict(keep_vars=True))

    module.Accelerator.get_state_dict = get_state_dict
