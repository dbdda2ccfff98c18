"""Reports a run's progress to the console, TensorBoard, CSV files and Weights & Biases.

`tokens.py` prints how many tokens `fast` saves, or would save.
"""

from truezero.features.monitor.monitor import Monitor
from truezero.features.monitor.record import StepRecord

__all__ = ["Monitor", "StepRecord"]
