"""`deepspeed.utils.groups`, for data and sequence parallelism."""

from typing import Any

from truezero.compat.deepspeed import sequence_groups
from truezero.compat.deepspeed.comm import get_rank, get_world_group, get_world_size
from truezero.sharding.model import ShardedModel

_PARTS = ("group", "rank", "world_size")
__all__ = [f"{prefix}_parallel_{part}" for prefix in ("get_data", "_get_data") for part in _PARTS]
__all__ += [f"_get_{kind}_parallel_{part}" for kind in ("sequence", "sequence_data") for part in _PARTS]


def _ranks_per_batch() -> int:
    """The size of the open engines' sequence groups, or of those that the script has made before its engine."""
    sizes = [model.mesh.sequence.size for model in ShardedModel.instances if not model.closed]
    return max([sequence_groups.get_sequence_parallel_world_size(), *sizes])


def get_data_parallel_group() -> Any:
    return sequence_groups.data_parallel_group(_ranks_per_batch())


def get_data_parallel_rank() -> int:
    return get_rank() // _ranks_per_batch()


def get_data_parallel_world_size() -> int:
    return get_world_size() // _ranks_per_batch()


_get_data_parallel_group = get_data_parallel_group
_get_data_parallel_rank = get_data_parallel_rank
_get_data_parallel_world_size = get_data_parallel_world_size

# Gradients are reduced over all ranks, with sequence parallelism too.
_get_sequence_data_parallel_group = get_world_group
_get_sequence_data_parallel_rank = get_rank
_get_sequence_data_parallel_world_size = get_world_size

_get_sequence_parallel_group = sequence_groups.get_sequence_parallel_group
_get_sequence_parallel_rank = sequence_groups.get_sequence_parallel_rank
_get_sequence_parallel_world_size = sequence_groups.get_sequence_parallel_world_size
