"""Where one parameter lives and in which dtype. A ZeRO stage is only a way of filling these fields in."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import torch

from truezero.config import Settings
from truezero.config.settings import check_divides
from truezero.distributed.mesh import REPLICATE, SHARD, Axes, MeshShape

Medium = Literal["device", "cpu", "nvme"]


@dataclass(frozen=True)
class TierSpec:
    """Names a storage tier. `core.storage` opens it."""

    medium: Medium = "device"
    pinned: bool = False
    folder: str | None = None

    @classmethod
    def from_config(cls, offload: Any) -> "TierSpec":
        """From an `offload_param` or `offload_optimizer` block."""
        if offload.device == "nvme":
            return cls("nvme", folder=str(offload.nvme_path))
        return cls() if offload.device == "none" else cls("cpu", pinned=offload.pin_memory)


ON_DEVICE = TierSpec()


@dataclass(frozen=True)
class Placement:
    # Forward and backward compute in `dtype`. The optimizer updates a master shard in `master_dtype`.
    dtype: torch.dtype
    master_dtype: torch.dtype
    trainable: bool
    # Always unsharded on every rank. Only the master, the gradient and the optimizer's state are sharded.
    persistent: bool
    # Whether scripts are told that the parameter is partitioned. Small ones at stage 3 are, though they are persistent.
    is_stage3: bool
    # One copy of the master is cut along `shard_axes`. Ranks along `replica_axes` hold the same shard.
    shard_axes: Axes = (SHARD,)
    replica_axes: Axes = (REPLICATE,)
    # For experts: into how many parts the first dimension is cut. A rank computes with only one of them.
    expert_shards: int = 1
    master_tier: TierSpec = ON_DEVICE
    # For the gradient shard and the optimizer's state, and for the fp32 master that a frozen weight gets if it thaws.
    optimizer_tier: TierSpec = ON_DEVICE
    # For what all-gathers start from: an offloaded master rounded to `dtype`, and hpZ's secondary shard.
    cache_tier: TierSpec = ON_DEVICE
    # qwZ: forward and backward gather the weights as int8.
    quantized: bool = False
    # These are parts of quantised weights. Whatever their dtype, they are bits that nothing may round.
    packed: bool = False
    # hpZ: a secondary copy of the weights is cut over this many neighbouring ranks.
    hpz_size: int = 1
    # The config has asked for no fp32 copy of 16-bit weights, and for moments in their dtype.
    narrow_master: bool = False
    narrow_moments: bool = False
    # Under zero.Init, ranks may draw different initial values, and rank 0's count.
    in_zero_init: bool = False

    @property
    def is_expert_parallel(self) -> bool:
        """Whether these are experts under `expert_parallel`."""
        return self.expert_shards > 1

    @property
    def is_gathered_in_passes(self) -> bool:
        """Whether its unit unshards it for forward and for backward."""
        return not self.persistent and not self.is_expert_parallel

    @functools.cached_property
    def grad_dtype(self) -> torch.dtype:
        """The dtype in which gradients accumulate and updates are computed."""
        return torch.promote_types(self.dtype, torch.float32)

    @functools.cached_property
    def moment_dtype(self) -> torch.dtype:
        return self.dtype if self.narrow_moments else self.grad_dtype


def mesh_shape(settings: Settings, ranks: int) -> MeshShape:
    zero = settings.zero
    check_divides("autoep_size", settings.expert_ranks, ranks, "ranks")
    shards = settings.expert_ranks if zero.stage == 0 else ranks  # At stage 0, only experts use this axis.
    if zero.stage == 3 and zero.mics_shard_size:
        shards = zero.mics_shard_size
        check_divides("mics_shard_size", shards, ranks, "ranks")
        check_divides("autoep_size", settings.expert_ranks, shards, "ranks of mics_shard_size")
    return {REPLICATE: ranks // shards, SHARD: shards}
