"""Checks the layout of ranks that a script passes as `mpu` or `mesh_param`. Plain data parallelism is accepted."""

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
    "get_sequence_parallel_world_size": "sequence",
    "get_context_parallel_world_size": "context",
    "get_expert_model_parallel_world_size": "expert",
}


def check_mpu(mpu: Any, ranks: int) -> None:
    if mpu is None:
        return
    for getter, kind in _OTHER_AXES.items():
        if hasattr(mpu, getter) and (size := getattr(mpu, getter)()) != 1:
            raise ConfigError(
                f"mpu.{getter}() is {size}, but truezero has no {kind} parallelism. Set that size to 1, and split the "
                "model with ZeRO stage 3."
            )
    if hasattr(mpu, "get_data_parallel_group"):
        check_data_parallel_group(mpu.get_data_parallel_group(), ranks, "mpu.get_data_parallel_group()")
    if hasattr(mpu, "get_data_parallel_world_size"):
        _check_size(mpu.get_data_parallel_world_size(), ranks, "mpu.get_data_parallel_world_size()")
    elif not hasattr(mpu, "get_data_parallel_group"):
        raise ConfigError(
            f"mpu is a {type(mpu).__name__}, which has no get_data_parallel_group(). Pass a Megatron-style object, "
            "or leave mpu out."
        )


def check_data_parallel_group(group: Any, ranks: int, name: str) -> None:
    if group is not None:
        _check_size(max(dist.get_world_size(group), 0), ranks, name)


def check_mesh_param(mesh_param: Any, ranks: int) -> None:
    if mesh_param is None:
        return
    if not isinstance(mesh_param, tuple | list) or len(mesh_param) != 2:
        raise ConfigError(f"mesh_param is {mesh_param!r}. Pass (data-parallel size, sequence-parallel size).")
    if mesh_param[1] != 1:
        raise ConfigError(f"mesh_param is {mesh_param!r}, but truezero has no sequence parallelism. Pass ({ranks}, 1).")
    _check_size(mesh_param[0], ranks, "mesh_param")


def _check_size(size: Any, ranks: int, name: str) -> None:
    if size != ranks:
        raise ConfigError(
            f"{name} gives a data-parallel size of {size!r}, but the job has {ranks} ranks and truezero trains on all "
            "of them. Give it all ranks. To shard over fewer, set zero_optimization.mics_shard_size."
        )
