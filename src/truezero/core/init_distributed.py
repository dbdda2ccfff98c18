"""`init_distributed`, with DeepSpeed's signature."""

from datetime import timedelta
from numbers import Real
from typing import Any

import torch.distributed as dist

from truezero.config.limits import NEVER_SECONDS
from truezero.core.runtime import runtime
from truezero.distributed.startup import start_default_group
from truezero.errors import ConfigError


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | float | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Start torch's default process group, unless it runs already. With no launcher, this process is the only rank."""
    timeout = None if timeout is None else _checked_timeout(timeout)
    runtime.requested_timeout = timeout or runtime.requested_timeout
    if not dist.is_initialized():
        start_default_group(dist_backend, distributed_port, timeout, init_method, rank, world_size, auto_mpi_discovery)


def _checked_timeout(timeout: object) -> timedelta:
    seconds: Any = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(timeout, bool) or not isinstance(timeout, timedelta | Real) or not seconds > 0:
        raise ConfigError(f"The timeout of init_distributed is {timeout!r:.100}. Give a positive timedelta.")
    return timedelta(seconds=float(min(seconds, NEVER_SECONDS)))
