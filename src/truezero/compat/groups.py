"""`deepspeed.utils.groups`, for data and sequence parallelism."""

from truezero.compat import sequence_groups
from truezero.compat.comm import get_rank, get_world_group, get_world_size

_PARTS = ("group", "rank", "world_size")
__all__ = [f"{prefix}_parallel_{part}" for prefix in ("get_data", "_get_data") for part in _PARTS]
__all__ += [f"_get_{kind}_parallel_{part}" for kind in ("sequence", "sequence_data") for part in _PARTS]

# Gradients are reduced over all ranks, with sequence parallelism too.
get_data_parallel_group = _get_data_parallel_group = _get_sequence_data_parallel_group = get_world_group
get_data_parallel_rank = _get_data_parallel_rank = _get_sequence_data_parallel_rank = get_rank
get_data_parallel_world_size = _get_data_parallel_world_size = _get_sequence_data_parallel_world_size = get_world_size

_get_sequence_parallel_group = sequence_groups.get_sequence_parallel_group
_get_sequence_parallel_rank = sequence_groups.get_sequence_parallel_rank
_get_sequence_parallel_world_size = sequence_groups.get_sequence_parallel_world_size
