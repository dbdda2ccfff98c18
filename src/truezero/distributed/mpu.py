"""Checks the layout of ranks that a script passes as `mpu` or `mesh_param`: data and sequence parallelism only."""

import weakref
from typing import Any

import torch.distributed as dist

from truezero.errors import ConfigError

# What Megatron-style objects call the sizes of their other axes.
_OTHER_AXES = {
    "get_model_parallel_world_size": "model",
    "get_tensor_model_parallel_world_size": "tensor",
    "get_slice_parallel_world_size": "tensor",
    "get_pipeline_model_parallel_world_size": "pipeline",
    "get_pipe_parallel_world_size": "pipeline",
    "get_context_parallel_world_size": "context",
    "get_expert_model_parallel_world_size": "expert",
}

# What the script has been given as its data-parallel group, by the size of the sequence groups. torch keeps each until
# the default group is destroyed. Weights are sharded over all ranks, also if the script passes one of these back.
data_parallel_groups: weakref.WeakValueDictionary[int, dist.ProcessGroup] = weakref.WeakValueDictionary()


def check_mpu(mpu: Any, ranks: int) -> int:
    """Returns the sequence-parallel size."""
    if mpu is None:
        return 1
    sequence = mpu.get_sequence_parallel_world_size() if hasattr(mpu, "get_sequence_parallel_world_size") else 1
    for getter, kind in _OTHER_AXES.items():
        # Ulysses reports its groups as model-parallel too, though it splits no weight.
        if hasattr(mpu, getter) and (size := getattr(mpu, getter)()) not in (1, sequence if kind == "model" else 1):
            raise ConfigError(
                f"mpu.{getter}() is {size}, but truezero has no {kind} parallelism through mpu. Set that size to 1, "
                + ("and use the config's expert_parallel block." if kind == "expert" else "and use ZeRO stage 3.")
            )
    if sequence > 1:
        _check_consecutive(mpu, sequence)
        return sequence
    if hasattr(mpu, "get_data_parallel_group"):
        check_data_parallel_group(mpu.get_data_parallel_group(), ranks, "mpu.get_data_parallel_group()")
    if hasattr(mpu, "get_data_parallel_world_size"):
        _check_size(mpu.get_data_parallel_world_size(), ranks, "mpu.get_data_parallel_world_size()")
    elif not hasattr(mpu, "get_data_parallel_group") and not hasattr(mpu, "get_sequence_parallel_world_size"):
        raise ConfigError(
            f"mpu is a {type(mpu).__name__}, which has no get_data_parallel_group(). Pass a Megatron-style object, "
            "or leave mpu out."
        )
    return 1


def _check_consecutive(mpu: Any, size: int) -> None:
    first = dist.get_rank() // size * size
    group = mpu.get_sequence_parallel_group() if hasattr(mpu, "get_sequence_parallel_group") else None
    if group is not None and (members := dist.get_process_group_ranks(group)) != list(range(first, first + size)):
        raise ConfigError(f"mpu's sequence-parallel group has the ranks {members}. Give each group consecutive ranks.")


def check_data_parallel_group(group: Any, ranks: int, name: str) -> None:
    if group is not None and group not in data_parallel_groups.values():
        _check_size(max(dist.get_world_size(group), 0), ranks, name)


def check_mesh_param(mesh_param: Any, ranks: int) -> int:
    """Returns the sequence-parallel size."""
    if mesh_param is None:
        return 1
    is_pair = isinstance(mesh_param, tuple | list) and len(mesh_param) == 2
    if not is_pair or not all(isinstance(size, int) and size > 0 for size in mesh_param):
        raise ConfigError(f"mesh_param is {mesh_param!r}. Pass (data-parallel size, sequence-parallel size).")
    if mesh_param[1] == 1:
        _check_size(mesh_param[0], ranks, "mesh_param")
    elif mesh_param[0] * mesh_param[1] != ranks:
        raise ConfigError(f"mesh_param is {mesh_param!r}, but the job has {ranks} ranks. Make that their product.")
    return mesh_param[1]


def _check_size(size: Any, ranks: int, name: str) -> None:
    if size != ranks:
        raise ConfigError(
            f"{name} gives a data-parallel size of {size!r}, but the job has {ranks} ranks and truezero trains on all "
            "of them. Give it all ranks. To shard over fewer, set zero_optimization.mics_shard_size."
        )
