"""Makes accelerate, Trainer and trl take each `truezero.sequence_parallel` group for one process.

A group's ranks then load the same batch, and gathers, sums and counts see it once, as under DDP with one rank for each
group. accelerate's `PartialState` still counts ranks, so there is one main process, and each rank has its own files.
Nothing changes unless the active DeepSpeed config has the key.
"""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from truezero import torch_private
from truezero.config import load_settings
from truezero.config.settings import check_divides
from truezero.errors import ConfigError
from truezero.semantics.patching import patched


def adapt_accelerate(module: Any) -> None:
    """Patch `accelerate.accelerator` so that its loaders, counts and gathers see a sequence group as one process."""
    utils: Any = sys.modules["accelerate.utils"]
    accelerator, operations = module.Accelerator, utils.operations
    accelerator.num_processes = property(lambda self: self.state.num_processes // _group_size())
    accelerator.process_index = property(lambda self: self.state.process_index // _group_size())
    accelerator.is_last_process = property(lambda self: self.state.is_last_process)
    module.prepare_data_loader = _by_group(module.prepare_data_loader)
    module.PartialState.split_between_processes = _between_groups(module.PartialState.split_between_processes)
    module.reduce = utils.reduce = _summing_groups(module.reduce)
    # trl imports `gather` and `gather_object` by name, maybe before us. Both look these up at each call.
    operations._gpu_gather = _tensors_of_groups(operations._gpu_gather)
    operations._gpu_gather_object = _objects_of_groups(operations._gpu_gather_object)


def adapt_trainer(module: Any) -> None:
    """Patch `transformers.trainer` to count a sequence group's samples once."""
    # Trainer counts samples and operations without accelerate.
    for name in ("get_total_train_batch_size", "floating_point_ops"):
        if hasattr(module.Trainer, name):
            setattr(module.Trainer, name, _per_group(getattr(module.Trainer, name)))
    if hasattr(module, "skip_first_batches"):
        module.skip_first_batches = _keeping_epochs(module.skip_first_batches)


def adapt_generation_config(module: Any) -> None:
    """`module` holds trl's `GRPOConfig` or `RLOOConfig`, which deal a round's prompts out to `world_size` processes."""
    kind = getattr(module, "GRPOConfig", None) or module.RLOOConfig
    if not hasattr(kind.world_size, "fget"):  # The RLOO of old releases has a field of that name.
        return
    finish, ranks = kind.__post_init__, kind.world_size.fget

    def count_groups(args: Any) -> int:
        return ranks(args) // _size_in(getattr(args, "deepspeed_plugin", None), ranks(args))

    @functools.wraps(finish)
    def finish_for_groups(args: Any) -> None:
        with patched(kind, "world_size", property(count_groups)):
            finish(args)
        if args.use_vllm and args.vllm_mode == "colocate" and count_groups(args) < ranks(args):
            raise ConfigError(
                "With sequence_parallel a group's ranks need the same completions, but a colocated vLLM samples on "
                'each rank by itself. Set vllm_mode="server", or remove sequence_parallel.'
            )

    kind.__post_init__ = finish_for_groups


def _group_size() -> int:
    state = sys.modules["accelerate.state"].AcceleratorState
    if not state._shared_state.get("deepspeed_plugins"):
        return 1
    return _size_in(state().deepspeed_plugin, state().num_processes)


def _size_in(plugin: Any, ranks: int) -> int:
    options = getattr(plugin, "deepspeed_config", {}).get("truezero")
    if not isinstance(options, dict) or "sequence_parallel" not in options:
        return 1
    size = _parsed_size(json.dumps(options["sequence_parallel"], default=str))
    check_divides("sequence_parallel", size, ranks, "ranks")
    return size


@functools.cache
def _parsed_size(value: str) -> int:
    """Cached, since Trainer reads `num_processes` many times in a step."""
    return load_settings({"truezero": {"sequence_parallel": json.loads(value)}}).truezero.sequence_parallel


def _by_group(prepare: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(prepare)
    def prepare_data_loader(loader: Any, *args: Any, **kwargs: Any) -> Any:
        if _group_size() > 1:
            _fit_prompt_sampler(loader, kwargs["num_processes"])
            kwargs["dispatch_batches"] = False  # The dispatcher counts all ranks by itself.
        return prepare(loader, *args, **kwargs)

    return prepare_data_loader


def _fit_prompt_sampler(loader: Any, groups: int) -> None:
    """trl's sampler deals prompts out to all ranks if its config was made before truezero was imported."""
    sampler: Any = getattr(loader, "sampler", None)
    if not hasattr(sampler, "mini_repeat_count"):
        return
    prompts, rest = divmod(loader.batch_size * groups, sampler.mini_repeat_count)
    if rest:
        raise ConfigError(
            f"With sequence_parallel, {groups} groups generate {loader.batch_size} completions each at a time, which "
            f"is no multiple of num_generations, {sampler.mini_repeat_count}. Change per_device_train_batch_size, "
            "steps_per_generation or per_device_eval_batch_size."
        )
    sampler.batch_size = min(sampler.batch_size, prompts)


def _keeping_epochs(skip: Callable[..., Any]) -> Callable[..., Any]:
    """On a resume, older Trainers tell only the new loader the epoch. Ulysses' adapter would shuffle as in epoch 0."""

    @functools.wraps(skip)
    def skip_first_batches(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        rest = skip(dataloader, *args, **kwargs)
        ulysses = sys.modules.get("truezero.compat.deepspeed.ulysses")
        if ulysses and isinstance(dataloader, ulysses.UlyssesSPDataLoaderAdapter):
            rest.set_epoch = dataloader.set_epoch
        return rest

    return skip_first_batches


def _between_groups(split: Callable[..., Any]) -> Callable[..., Any]:
    """Make `split_between_processes` split by group, since a gather keeps only each group's first rank."""

    @functools.wraps(split)
    @contextlib.contextmanager
    def split_between_processes(state: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        size = _group_size()
        with contextlib.ExitStack() as stack:
            with (
                patched(state, "num_processes", state.num_processes // size),
                patched(state, "process_index", state.process_index // size),
            ):
                share = stack.enter_context(split(state, *args, **kwargs))
            yield share

    return split_between_processes


def _summing_groups(reduce_over_ranks: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(reduce_over_ranks)
    def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
        reduced, size = reduce_over_ranks(tensor, reduction, scale), _group_size()
        if reduction != "sum" or size == 1:
            return reduced

        def once(total: Tensor) -> Tensor:
            """Count each group once. Integers are rounded up, so that a flag that one rank has set stays set."""
            return total / size if total.is_floating_point() else (total + size - 1) // size

        return torch_private.map_instances(Tensor, once, reduced)

    return reduce


def _tensors_of_groups(gather: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def gather_from_first_ranks(given: Any) -> Any:
        if (size := _group_size()) == 1:
            return gather(given)
        ranks = sys.modules["accelerate.state"].PartialState().num_processes

        def of_first_ranks(gathered: Tensor) -> Tensor:
            return gathered.unflatten(0, (ranks, len(gathered) // ranks))[::size].flatten(0, 1)

        return sys.modules["accelerate.utils"].recursively_apply(of_first_ranks, gather(given))

    return gather_from_first_ranks


def _objects_of_groups(gather: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def gather_from_first_ranks(given: Any) -> Any:
        is_first = sys.modules["accelerate.state"].PartialState().process_index % _group_size() == 0
        return gather(given if is_first else [])

    return gather_from_first_ranks


def _per_group(count: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(count)
    def count_once(*args: Any, **kwargs: Any) -> int:
        counted = count(*args, **kwargs)
        return counted if (size := _group_size()) == 1 else counted // size

    return count_once
