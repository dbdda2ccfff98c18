"""Reports a run's progress to the console, TensorBoard, CSV files and Weights & Biases."""

import importlib
from typing import Any

from truezero.features.monitor.monitor import Monitor
from truezero.features.monitor.record import StepRecord

__all__ = ["Monitor", "StepRecord"]


def __getattr__(name: str) -> Any:
    """For `import truezero as deepspeed`: says why `deepspeed.monitor`'s classes are missing."""
    return importlib.import_module("truezero.compat.modules").look_up("monitor", name)
