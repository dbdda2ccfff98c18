"""Lets rank 0 save a peft model by itself under stage 3.

peft is handed the consolidated weights, but still reads `modules_to_save` and prompt encoders from the live model. Only
rank 0 runs that code, while the others wait in a barrier and cannot serve a gather.
"""

import functools
from collections.abc import Callable
from typing import Any

from truezero.compat.engine import DeepSpeedEngine
from truezero.zero import GatheredParameters


def keeping_adapters_whole(consolidate: Callable[..., Any]) -> Callable[..., Any]:
    """After `consolidate`, a peft model's trainable parameters stay gathered until the engine's next forward."""

    @functools.wraps(consolidate)
    def wrapper(engine: DeepSpeedEngine, *args: Any, **kwargs: Any) -> Any:
        state = consolidate(engine, *args, **kwargs)
        if hasattr(engine.module, "peft_config"):
            adapters = GatheredParameters(param for param in engine.module.parameters() if param.requires_grad)
            adapters.__enter__()

            def release(*_: Any) -> None:
                hook.remove()
                adapters.__exit__(None, None, None)

            hook = engine.register_forward_pre_hook(release)
        return state

    return wrapper
