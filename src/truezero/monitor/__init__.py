"""Reports a run's progress to the console, TensorBoard, CSV files and Weights & Biases."""

from truezero.monitor.monitor import Monitor
from truezero.monitor.record import StepRecord

__all__ = ["Monitor", "StepRecord"]
