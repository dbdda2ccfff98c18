"""Makes accelerate's loaders give all ranks of a `truezero.sequence_parallel` group the same batch.

It does nothing unless the active DeepSpeed config has the key.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from truezero import torch_private
from truezero.config import load_settings
from truezero.config.settings import check_divides
from truezero.errors import ConfigError
from truezero.intercept.patching import patched


def share_batches_within_groups(module: Any) -> None:
    """`module` is `accelerate.accelerator`."""
    module.prepare_data_loader = _by_group(module.prepare_data_loader)
    module.Accelerator.gather_for_metrics = _once_for_each_group(module.Accelerator.gather_for_metrics)


def _group_size() -> int:
    state = sys.modules["accelerate.state"].AcceleratorState()
    config = getattr(state.deepspeed_plugin, "deepspeed_config", {})
    if "truezero" not in config:
        return 1
    size = load_settings({"truezero": config["truezero"]}).truezero.sequence_parallel
    check_divides("sequence_parallel", size, state.num_processes, "ranks")
    return size


def _by_group(prepare: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(prepare)
    def prepare_data_loader(loader: Any, *args: Any, **kwargs: Any) -> Any:
        if (size := _group_size()) > 1:
            _fit_prompt_sampler(loader, size)
            kwargs["num_processes"] //= size
            kwargs["process_index"] //= size
            kwargs["dispatch_batches"] = False  # The dispatcher counts all ranks by itself.
        return prepare(loader, *args, **kwargs)

    return prepare_data_loader


def _fit_prompt_sampler(loader: Any, size: int) -> None:
    """trl's GRPO and RLOO deal each round's prompts out to all ranks, and group completions across ranks."""
    sampler: Any = getattr(loader, "sampler", None)
    if not hasattr(sampler, "mini_repeat_count"):
        return
    if loader.batch_size % sampler.mini_repeat_count:
        raise ConfigError(
            f"With sequence_parallel, all {sampler.mini_repeat_count} completions of a prompt must be on one rank, but "
            f"a rank generates {loader.batch_size} at a time. Make per_device_train_batch_size x steps_per_generation, "
            "and per_device_eval_batch_size, multiples of num_generations."
        )
    sampler.batch_size = max(sampler.batch_size // size, 1)


def _once_for_each_group(gather: Callable[..., Any]) -> Callable[..., Any]:
    """Otherwise a metric would see each sample once for each rank of its group, and lose some of the last batch."""

    @functools.wraps(gather)
    def gather_for_metrics(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if (size := _group_size()) == 1:
            return gather(accelerator, *args, **kwargs)
        module = sys.modules["accelerate.accelerator"]
        gather_tensors, gather_objects = accelerator.gather, module.gather_object

        def of_first_ranks(gathered: Tensor) -> Tensor:
            return gathered.unflatten(0, (accelerator.num_processes, -1))[::size].flatten(0, 1)

        def tensors(given: Any) -> Any:
            return torch_private.map_instances(Tensor, of_first_ranks, gather_tensors(given))

        def objects(given: Any) -> Any:
            return gather_objects([] if accelerator.process_index % size else given)

        with patched(accelerator, "gather", tensors), patched(module, "gather_object", objects):
            return gather(accelerator, *args, **kwargs)

    return gather_for_metrics
