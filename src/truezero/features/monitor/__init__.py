"""Reports a run's progress to the console, TensorBoard, CSV files and Weights & Biases."""

from truezero.features.monitor.monitor import Monitor
from truezero.features.monitor.record import StepRecord

__all__ = ["Monitor", "StepRecord"]
