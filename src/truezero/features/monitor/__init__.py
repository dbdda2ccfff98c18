"""Tells the user what a run is doing.

progress.py  record.py  monitor.py  writers.py   a step's figures, for the console, TensorBoard, CSV files and W&B
step_meter.py  work.py                           where a step's time goes; its tokens and FLOPs
profile.py  recording.py  advice.py              `--profile` and `flops_profiler`; the settings to try
late_ranks.py  tokens.py                         one line each: a rank that is always late; what `fast` saves
"""

from truezero.features.monitor.monitor import Monitor
from truezero.features.monitor.record import StepRecord

__all__ = ["Monitor", "StepRecord"]
