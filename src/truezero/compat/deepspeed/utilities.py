"""Small helpers that scripts and libraries import from DeepSpeed."""

import argparse
import contextlib
import copy
import functools
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from truezero import log
from truezero.compat.deepspeed.accelerator import get_accelerator
from truezero.compat.deepspeed.comm import get_rank
from truezero.data import DistributedLoader
from truezero.optim.sharded import ShardedOptimizer
from truezero.zero import GatheredParameters

DeepSpeedOptimizer, DeepSpeedDataLoader = ShardedOptimizer, DistributedLoader
DeepSpeedOptimizerCallable = Callable[..., torch.optim.Optimizer]
DeepSpeedSchedulerCallable = Callable[[torch.optim.Optimizer], Any]
TORCH_DISTRIBUTED_DEFAULT_PORT = 29500

# Trainer and lightning turn DeepSpeed's logger down to warnings. Through a logger of their own they cannot silence
# what the config asked truezero to print.
logger = log.logger.getChild("deepspeed")


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    """Log on the listed ranks; -1 means all."""
    if ranks and (get_rank() in ranks or -1 in ranks):
        logger.log(level, f"[Rank {get_rank()}] {message}")


@functools.cache
def _log_once(message: str, ranks: tuple[int, ...], level: int) -> None:
    log_dist(message, ranks, level)


def log_dist_once(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    _log_once(message, tuple(ranks or ()), level)


def set_log_level_from_string(log_level_str: str, custom_logger: logging.Logger | None = None) -> None:
    (custom_logger or logger).setLevel(log_level_str.upper())


def instrument_w_nvtx(func: Callable[..., Any]) -> Callable[..., Any]:
    """Names the function's calls in a profiler trace."""
    return torch.profiler.record_function(func.__qualname__)(func)


def set_random_seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def empty_cache() -> None:
    get_accelerator().empty_cache()


@contextlib.contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    """Gather all weights once, so that each rank generates without the others. All ranks enter."""
    with GatheredParameters(model.parameters()):
        yield model


class TorchCheckpointEngine:
    """Scripts replace `load` to let DeepSpeed unpickle anything. truezero's checkpoints do not come through here."""

    def __init__(self, config_params: Any = None) -> None:
        self.config_params = config_params

    def save(self, state_dict: Any, path: str) -> None:
        torch.save(state_dict, path)

    def load(self, path: str, map_location: Any = None) -> Any:
        return torch.load(path, map_location=map_location, weights_only=True)


def move_to_device(item: Any, device: Any, criterion_func: Callable[[Any], bool] | None = None) -> Any:
    """`item` with the tensors in its lists, tuples and dicts on `device`.

    A tensor that `criterion_func` accepts moves in place. The others are copied.
    """
    if criterion_func is not None and criterion_func(item):
        item.data = item.to(device).data
        return item
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(move_to_device(x, device, criterion_func) for x in item)
    if isinstance(item, dict):
        return {key: move_to_device(value, device, criterion_func) for key, value in item.items()}
    return item.to(device) if hasattr(item, "to") else item


def see_memory_usage(message: str, force: bool = False) -> None:
    if force and get_rank() == 0:
        device = get_accelerator()
        now, peak = device.memory_allocated() / 2**30, device.max_memory_allocated() / 2**30
        print(f"{message}: {now:.2f} GiB in use on {device.device_name()}, {peak:.2f} GiB at the peak")
        device.reset_peak_memory_stats()


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="a flag for the script's own use")
    group.add_argument("--deepspeed_config", help="the config file that `initialize(args=args)` reads")
    group.add_argument("--deepscale", action="store_true", dest="deepspeed", help=argparse.SUPPRESS)
    group.add_argument("--deepscale_config", dest="deepspeed_config", help=argparse.SUPPRESS)
    return parser


@contextlib.contextmanager
def OnDevice(dtype: torch.dtype | None, device: str | torch.device = "meta", enabled: bool = True) -> Iterator[None]:
    """Tensors and modules made inside are on `device`, and floating ones have `dtype`."""
    if not enabled:
        yield
        return
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(before)


def clone_tensors_for_torch_save(item: Any, device: str | torch.device = "cpu") -> Any:
    """Copy the tensors in `item` out of the flat buffers that they view. Tied weights stay one tensor."""
    clones: dict[tuple[Any, ...], torch.Tensor] = {}

    def clone(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.detach()
            place = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
            if place not in clones:
                clones[place] = value.to(device, copy=True)
            originals.append(value)  # alive until the end, so that no other tensor takes its address
            return clones[place]
        if isinstance(value, dict):
            cloned = copy.copy(value)
            cloned.update({key: clone(entry) for key, entry in value.items()})
            return cloned
        if type(value) in (list, tuple):
            return type(value)(map(clone, value))
        return value

    originals: list[torch.Tensor] = []
    return clone(item)


def zero_wrapper_for_fp_tensor_constructor(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """transformers swaps this out so that `zero.Init` leaves `torch.arange` alone. Ours wraps no constructor."""
    return fn
