"""Checkpoints keyed by parameter name: saving, loading on any layout, reading DeepSpeed's, and exporting."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """For `import truezero as deepspeed`: `deepspeed.checkpoint.utils`."""
    return importlib.import_module("truezero.compat.modules").look_up("checkpoint", name)
