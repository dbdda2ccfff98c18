"""`deepspeed.utils.groups`, for plain data parallelism."""

from truezero.compat.comm import get_rank, get_world_group, get_world_size

__all__ = [
    *("get_data_parallel_group", "get_data_parallel_rank", "get_data_parallel_world_size"),
    *("_get_data_parallel_group", "_get_data_parallel_rank", "_get_data_parallel_world_size"),
]

get_data_parallel_group = _get_data_parallel_group = get_world_group
get_data_parallel_rank = _get_data_parallel_rank = get_rank
get_data_parallel_world_size = _get_data_parallel_world_size = get_world_size
