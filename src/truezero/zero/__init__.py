"""Building a model in shards, and working with its whole parameters."""

import importlib
from typing import Any

from truezero.zero.gathered import GatheredParameters, register_external_parameter, unregister_external_parameter
from truezero.zero.init import Init

__all__ = ["GatheredParameters", "Init", "register_external_parameter", "unregister_external_parameter"]


def __getattr__(name: str) -> Any:
    """For `import truezero as deepspeed`: the rest of `deepspeed.zero`."""
    return importlib.import_module("truezero.compat.modules").look_up("zero", name)
