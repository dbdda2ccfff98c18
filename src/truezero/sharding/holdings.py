"""What a rank keeps of each flat from step to step, and where. Pure arithmetic, for the engine and the planner."""

import enum
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from truezero.config import Settings
from truezero.sharding.layout import Layout
from truezero.sharding.units import FlatPlan

Medium = Literal["device", "cpu", "nvme"]


class Home(enum.Enum):
    """Which setting decides where something is kept."""

    DEVICE = enum.auto()
    OFFLOAD_PARAM = enum.auto()
    OFFLOAD_OPTIMIZER = enum.auto()

    def medium(self, settings: Settings) -> Medium:
        zero = settings.zero
        if self is Home.DEVICE or (self is Home.OFFLOAD_PARAM and zero.stage < 3):
            return "device"
        offload = zero.offload_param if self is Home.OFFLOAD_PARAM else zero.offload_optimizer
        return "device" if offload.device == "none" else offload.device


class Holding(NamedTuple):
    kind: Literal["weights", "gradients"]
    home: Home
    nbytes: int


def master_dtype(plan: FlatPlan, trains: bool) -> torch.dtype:
    return torch.promote_types(plan.dtype, torch.float32) if plan.trainable and trains else plan.dtype


def master_homes(plans: Sequence[FlatPlan], settings: Settings, trains: bool) -> list[Home]:
    """A flat's gradient and optimizer state live with its master. `ratio` takes whole flats, from the first on."""
    to_offload = settings.zero.offload_optimizer.ratio * sum(plan.numel for plan in plans if plan.trainable)
    homes = []
    for plan in plans:
        if plan.trainable and trains:
            homes.append(Home.OFFLOAD_OPTIMIZER if to_offload > 0 else Home.DEVICE)
            to_offload -= plan.numel
        else:
            homes.append(Home.DEVICE if plan.resident else Home.OFFLOAD_PARAM)
    return homes


def holdings(plan: FlatPlan, home: Home, settings: Settings, shards: int, trains: bool) -> Iterator[Holding]:
    """The buffers of a flat whose master is at `home`, on an accelerator. The optimizer's state comes on top."""
    layout = Layout([param.numel() for _, param in plan.params], shards)
    dtype = master_dtype(plan, trains)
    medium, is_wider = home.medium(settings), dtype != plan.dtype
    if plan.resident:
        yield Holding("weights", Home.DEVICE, layout.numel * plan.dtype.itemsize)
    if not plan.resident or is_wider or medium != "device":
        yield Holding("weights", home, layout.shard_numel * dtype.itemsize)
    if plan.trainable and trains:
        yield Holding("gradients", home, layout.shard_numel * dtype.itemsize)
    if plan.resident:
        return
    if medium != "device" and (is_wider or medium != Home.OFFLOAD_PARAM.medium(settings)):
        yield Holding("weights", Home.OFFLOAD_PARAM, layout.shard_numel * plan.dtype.itemsize)
    if (per_node := settings.zero.hpz_partition_size) > 1:
        yield Holding("weights", Home.OFFLOAD_PARAM, layout.numel // per_node * plan.dtype.itemsize)
