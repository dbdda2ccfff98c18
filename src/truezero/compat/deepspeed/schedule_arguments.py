"""The constants of `deepspeed.runtime.lr_schedules`, and the command-line arguments that choose a schedule."""

import argparse
import inspect
from collections.abc import Mapping
from typing import Any

from truezero.optim import schedules

# Each argument with DeepSpeed's default. A count of -1 means that the schedule chooses.
_DEFAULTS: dict[str, Any] = {
    "lr_range_test_min_lr": 0.001,
    "lr_range_test_step_rate": 1.0,
    "lr_range_test_step_size": 1000,
    "lr_range_test_staircase": False,
    "cycle_first_step_size": 1000,
    "cycle_first_stair_count": -1,
    "cycle_second_step_size": -1,
    "cycle_second_stair_count": -1,
    "decay_step_size": 1000,
    "cycle_min_lr": 0.01,
    "cycle_max_lr": 0.1,
    "decay_lr_rate": 0.0,
    "cycle_momentum": False,
    "cycle_min_mom": 0.8,
    "cycle_max_mom": 0.9,
    "decay_mom_rate": 0.0,
    "warmup_min_lr": 0.0,
    "warmup_max_lr": 0.001,
    "warmup_num_steps": 1000,
    "warmup_type": "log",
    "warmup_min_ratio": 0.01,
    "cos_min_ratio": 0.01,
}
_PEAK_RATES = {
    "LRRangeTest": "lr_range_test_min_lr",
    "OneCycle": "cycle_max_lr",
    "WarmupLR": "warmup_max_lr",
    "WarmupDecayLR": "warmup_max_lr",
}
_CONSTANTS = {
    **{name.upper(): name for name in (*_DEFAULTS, "lr_schedule", "total_num_steps", "edge_value", "mid_value")},
    "LR_RANGE_TEST": "LRRangeTest",
    "ONE_CYCLE": "OneCycle",
    "WARMUP_LR": "WarmupLR",
    "WARMUP_DECAY_LR": "WarmupDecayLR",
    "WARMUP_COSINE_LR": "WarmupCosineLR",
    "WARMUP_LOG_RATE": "log",
    "WARMUP_LINEAR_RATE": "linear",
}
globals().update(_CONSTANTS)
__all__ = ["add_tuning_arguments", "get_config_from_args", "get_lr_from_config", "parse_arguments"]
__all__ += _CONSTANTS


def add_tuning_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("Learning rate schedule")
    group.add_argument("--lr_schedule", help=f"one of {', '.join(schedules.VALID_LR_SCHEDULES)}")
    for name, default in _DEFAULTS.items():
        kind: dict[str, Any] = {"action": "store_true"} if default is False else {"type": type(default)}
        group.add_argument(f"--{name}", default=default, help="default: %(default)s", **kind)
    return parser


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    return add_tuning_arguments(argparse.ArgumentParser()).parse_known_args()


def get_config_from_args(args: argparse.Namespace) -> tuple[dict[str, Any] | None, str | None]:
    """The config's `scheduler` block and None, or else None and the reason."""
    kind = getattr(args, "lr_schedule", None)
    if kind not in schedules.VALID_LR_SCHEDULES:
        return None, f"--lr_schedule is {kind}. Choose from {', '.join(schedules.VALID_LR_SCHEDULES)}."
    takes = inspect.signature(getattr(schedules, str(kind))).parameters
    return {"type": kind, "params": {k: v for k, v in vars(args).items() if k in takes and v not in (None, -1)}}, None


def get_lr_from_config(config: Mapping[str, Any]) -> tuple[float | None, str]:
    """The rate that a `scheduler` block names and "", or else None and the reason."""
    key = _PEAK_RATES.get(config.get("type", ""))
    if key not in config.get("params", {}):
        return None, f"A scheduler of type {config.get('type')} with these params names no learning rate."
    return config["params"][key], ""
