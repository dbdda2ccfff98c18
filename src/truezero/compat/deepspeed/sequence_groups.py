"""The script's process groups under sequence parallelism: Ulysses' `mpu`, and `deepspeed.utils.groups`."""

from typing import Any

import torch.distributed as dist

from truezero.compat.accelerate_ranks import is_under_accelerate
from truezero.compat.deepspeed.comm import get_rank, get_world_group, get_world_size
from truezero.config import Settings
from truezero.config.settings import check_divides
from truezero.core.runtime import runtime
from truezero.distributed.mpu import check_mesh_param, check_mpu, data_parallel_groups
from truezero.errors import ConfigError, UsageError
from truezero.transforms.sequence.groups import groups

__all__ = [
    "initialize_sequence_parallel",
    *("get_sequence_parallel_group", "get_sequence_parallel_rank", "get_sequence_parallel_world_size"),
    *("get_model_parallel_group", "get_model_parallel_rank", "get_model_parallel_world_size"),
    *("get_sequence_data_parallel_group", "get_sequence_data_parallel_rank", "get_sequence_data_parallel_world_size"),
]


def data_parallel_group(sequence_size: int) -> Any:
    """The ranks that have this one's place in their sequence groups, and so other batches. All ranks call it first."""
    if sequence_size == 1:
        return get_world_group()
    if (group := data_parallel_groups.get(sequence_size)) is None:
        ranks = [list(range(place, get_world_size(), sequence_size)) for place in range(sequence_size)]
        group = data_parallel_groups[sequence_size] = dist.new_subgroups_by_enumeration(ranks)[0]
    return group


def initialize_sequence_parallel(sequence_parallel_size: int) -> None:
    """Make groups of consecutive ranks. All ranks call this."""
    check_divides("sequence_parallel_size", sequence_parallel_size, runtime.connect().size, "ranks")
    if get_sequence_parallel_world_size() != sequence_parallel_size or groups.of_script is None:
        groups.of_script, _ = dist.new_subgroups(sequence_parallel_size)
    data_parallel_group(sequence_parallel_size)


def get_sequence_parallel_group() -> Any:
    if groups.of_script is None:
        raise UsageError(
            "There is no sequence-parallel group yet. Call UlyssesSPAttentionHF.register_with_transformers, or pass "
            "mpu or mesh_param to initialize(). With truezero.sequence_parallel the script needs none."
        )
    return groups.of_script


def get_sequence_parallel_world_size() -> int:
    return 1 if groups.of_script is None else dist.get_world_size(groups.of_script)


def get_sequence_parallel_rank() -> int:
    return get_rank() % get_sequence_parallel_world_size()


get_model_parallel_group = get_sequence_parallel_group
get_model_parallel_rank = get_sequence_parallel_rank
get_model_parallel_world_size = get_sequence_parallel_world_size
get_sequence_data_parallel_group = get_world_group
get_sequence_data_parallel_rank = get_rank
get_sequence_data_parallel_world_size = get_world_size


def resolve_sequence_size(settings: Settings, ranks: int, mpu: Any, mesh_param: Any, *, trains: bool) -> None:
    """Write the size that `mpu` or `mesh_param` gives into `settings`, and correct accelerate's batch size."""
    sources = {"mpu": check_mpu(mpu, ranks), "mesh_param": check_mesh_param(mesh_param, ranks)}
    sources["sequence_parallel_size"] = settings.sequence_parallel_size
    sizes = {name: size for name, size in sources.items() if size > 1}
    if len(set(sizes.values())) > 1:
        given = " and ".join(f"{size} in {name}" for name, size in sizes.items())
        raise ConfigError(f"The sequence-parallel size is {given}. Make them equal, or give only one.")
    settings.sequence_parallel_size = max(sources.values())
    is_left_out = groups.ulysses_attention is not None and not sizes
    if is_left_out and trains and settings.truezero.sequence_parallel == 1:
        raise ConfigError(
            "UlyssesSPAttentionHF.register_with_transformers has been called, but initialize() got no mpu, so each "
            "slice would train as a sequence of its own. Pass what that call returned as mpu=."
        )
    # accelerate counts all ranks for our own key, and trl copies the total to a reference model that has no groups.
    if is_under_accelerate() and (settings.truezero.sequence_parallel > 1 or is_left_out):
        settings.train_batch_size = None if settings.train_micro_batch_size_per_gpu else settings.train_batch_size


def open_group(settings: Settings, mpu: Any) -> None:
    """Open a process group for the script's own collectives. All ranks call this."""
    data_parallel_group(settings.sequence_ranks)
    if settings.sequence_parallel_size > 1:
        if hasattr(mpu, "get_sequence_parallel_group"):
            groups.of_script = mpu.get_sequence_parallel_group()
        initialize_sequence_parallel(settings.sequence_parallel_size)
