"""The names that `deepspeed.comm` adds to torch.distributed, or spells differently."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, ReduceOp

from truezero import log
from truezero.compat.accelerate_ranks import supply_backend
from truezero.core.init_distributed import init_distributed
from truezero.core.runtime import runtime
from truezero.distributed.group import all_gather_single, reduce_scatter_single

__all__ = [
    *("all_gather_into_tensor", "allgather_fn", "configure", "get_all_ranks_from_group"),
    *("get_global_rank", "get_local_rank", "get_rank", "get_world_group", "get_world_size"),
    *("has_all_gather_into_tensor", "has_reduce_scatter_tensor", "is_initialized"),
    "init_distributed",
    *("log_summary", "reduce_scatter_fn", "reduce_scatter_tensor"),
]


def is_initialized() -> bool:
    supply_backend()
    return dist.is_initialized()


def get_rank(group: ProcessGroup | None = None) -> int:
    return dist.get_rank(group) if dist.is_initialized() else int(os.environ.get("RANK", 0))


def get_world_size(group: ProcessGroup | None = None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> Any:
    return dist.group.WORLD


def get_global_rank(group: ProcessGroup | None = None, group_rank: int = 0) -> int:
    return dist.get_global_rank(group or get_world_group(), group_rank)


def get_all_ranks_from_group(group: ProcessGroup | None = None) -> list[int]:
    return dist.get_process_group_ranks(group or get_world_group())


def all_gather_into_tensor(
    output_tensor: torch.Tensor, tensor: torch.Tensor, group: ProcessGroup | None = None, async_op: bool = False
) -> Any:
    return all_gather_single(output_tensor, tensor, group=group, async_op=async_op)


def reduce_scatter_tensor(
    output_tensor: torch.Tensor,
    tensor: torch.Tensor,
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    return reduce_scatter_single(output_tensor, tensor, op=op, group=group, async_op=async_op)


allgather_fn, reduce_scatter_fn = all_gather_into_tensor, reduce_scatter_tensor


def has_all_gather_into_tensor() -> bool:
    return True


has_reduce_scatter_tensor = has_all_gather_into_tensor


def configure(deepspeed_config: Any = None, enabled: bool | None = None, **options: Any) -> None:
    if enabled:
        log.warn_once("truezero does not log single collectives. comm.log_summary() gives their totals.")


def log_summary(show_straggler: bool = False, return_dict: bool = False) -> dict[str, float] | None:
    """Print what the engines of this process have sent for each purpose, and how long they have waited."""
    watchdog = runtime.connect().watchdog
    rows = (
        f"\n  {name}: {watchdog.collectives[name]:,} calls, {sent:,} bytes" for name, sent in watchdog.traffic.items()
    )
    log.inform(
        f"Rank 0 has sent {watchdog.sent_bytes:,} bytes, and waited {watchdog.waited_seconds:.2f} s for the others."
        + "".join(rows)
    )
    return {"sent_bytes": watchdog.sent_bytes, "waited_seconds": watchdog.waited_seconds} if return_dict else None
