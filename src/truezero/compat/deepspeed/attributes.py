"""The attributes that libraries read on DeepSpeed's parameters and optimizer, computed from truezero's own state."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truezero.compat.deepspeed.offload_states import drop_gathered
from truezero.core.flat_param import ParamInfo
from truezero.core.reads import Read
from truezero.core.runtime import info_of, runtime
from truezero.distributed.coordinator import Phase, RequestKind
from truezero.semantics.install import add_patches
from truezero.semantics.proxy import Proxy, Source, fetch_whole
from truezero.semantics.writes import writes_of
from truezero.torch_private import unobserved


def partition_numel(info: ParamInfo) -> int:
    return -(-info.shape.numel() // info.flat.shard_group.size)


@dataclass(frozen=True)
class PartitionSource(Source):
    """`ds_tensor`: a parameter cut as DeepSpeed cuts it, into equal partitions with padding at the end.

    Scripts compute offsets from that cut, which is not that of a flat. So reads and writes communicate.
    """

    info: ParamInfo
    is_written_together = True

    @property
    def name(self) -> str:
        return f"the ds_tensor of {self.info.name}"

    def metadata(self) -> tuple[torch.Size, torch.dtype, torch.device]:
        device = torch.device("cpu") if self.info.is_parked else self.info.flat.device
        return torch.Size([partition_numel(self.info)]), self.info.flat.dtype, device

    def move(self, device: torch.device) -> None:
        """Move the flat's master to the host once all its parameters are parked, and back when any one returns."""
        flat = self.info.flat
        self.info.is_parked = device.type != flat.device.type
        with unobserved():
            if not self.info.is_parked:
                flat.master.move(flat.master.tier)
            elif all(info.is_parked or info.param is None for info in flat.infos):
                drop_gathered(flat)
                if flat.master.is_on_device:
                    flat.master.move(flat.context.storage.staging)

    def read(self) -> Tensor:
        flat, size = self.info.flat, partition_numel(self.info)
        with runtime.executor.guard.held(f"reading {self.name}"):
            if flat.writes.find():
                with runtime.calls.scope(Phase.AFTER_USE, f"reading {self.name}"):
                    runtime.executor.request(RequestKind.COMMIT_WRITES, flat)
            whole = fetch_whole(self.info, Read(self.info.index, "master"), self.name).view(-1)
        own = whole[flat.shard_group.index * size :][:size]
        return torch.cat([own, own.new_zeros(size - len(own))])

    def write(self, values: Tensor) -> None:
        """Write each rank's partition into the weight. All ranks call this."""
        info, group, replicas = self.info, self.info.flat.shard_group, self.info.flat.replica_group
        with runtime.executor.guard.held(f"writing to {self.name}"), unobserved():
            runtime.executor.synchronize([info.flat], f"writing to {self.name}")
            whole = values.to(info.flat.device).repeat(group.size)
            group.all_gather(whole)()
            replicas.broadcast(whole, replicas.ranks[0])()
            writes_of(info.flat).write_master(info, whole[info.piece.in_tensor])


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3  # never reported: a parameter whose gather is under way is not available yet


class ZeroParamType(enum.Enum):
    NORMAL = 1
    PARTITIONED = 2
    REMOTE = 3


def is_zero_param(parameter: Any) -> bool:
    info = info_of(parameter) if isinstance(parameter, nn.Parameter) else None
    return info is not None and info.flat.placement.is_stage3


_READERS: dict[str, Callable[[nn.Parameter, Any], Any]] = {
    "ds_id": lambda param, info: info.flat.number << 20 | info.index,
    "ds_numel": lambda param, info: param.numel(),
    "ds_shape": lambda param, info: param.shape,
    "ds_status": lambda param, info: (
        ZeroParamStatus.AVAILABLE if info.flat.is_unsharded else ZeroParamStatus.NOT_AVAILABLE
    ),
    "ds_tensor": lambda param, info: Proxy(PartitionSource(info)),
    "ds_persist": lambda param, info: info.flat.placement.persistent,
    "ds_param_type": lambda param, info: ZeroParamType.PARTITIONED,
    "ds_process_group": lambda param, info: dist.group.WORLD,
    "ds_active_sub_modules": lambda param, info: set(),
    "partition_numel": lambda param, info: lambda: partition_numel(info),
}


class _PartitionedAttribute:
    """Exists on partitioned parameters only, since `hasattr(p, "ds_id")` is how code recognises them.

    It has no `__set__`, so a value that someone assigns wins, as on any object.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, param: nn.Parameter | None, owner: type | None = None) -> Any:
        if param is None:
            return self
        if not is_zero_param(param):
            raise AttributeError(f"{self.name} exists only on parameters that ZeRO stage 3 has partitioned")
        return _READERS[self.name](param, info_of(param))


class _Partition(_PartitionedAttribute):
    """`ds_tensor`. Assigning to it writes the weight."""

    def __get__(self, param: nn.Parameter | None, owner: type | None = None) -> Any:
        return vars(param)[self.name] if param is not None and self.name in vars(param) else super().__get__(param)

    def __set__(self, param: nn.Parameter, values: Tensor) -> None:
        if is_zero_param(param):
            super().__get__(param).data = values
        else:
            vars(param)[self.name] = values


class _SavedWeightStatus:
    """trl's fused losses ask the weight that they saved for its status. Backward gets it as a whole, plain tensor."""

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self
        if "ds_status" in vars(tensor):
            return vars(tensor)["ds_status"]
        if not runtime.backward.is_running:
            raise AttributeError("ds_status exists only on parameters that ZeRO stage 3 has partitioned")
        return ZeroParamStatus.AVAILABLE

    # The compiler surveys every descriptor of `Tensor`, and fails on one that cannot be set.
    def __set__(self, tensor: Tensor, status: Any) -> None:
        vars(tensor)["ds_status"] = status

    def __delete__(self, tensor: Tensor) -> None:
        if "ds_status" not in vars(tensor):
            raise AttributeError("ds_status was never set on this tensor")
        del vars(tensor)["ds_status"]


def add_attributes() -> None:
    if (Tensor, "ds_status") in runtime.extra_patches:
        return
    on_parameters = {(nn.Parameter, name): _PartitionedAttribute(name) for name in _READERS}
    on_parameters[nn.Parameter, "ds_tensor"] = _Partition("ds_tensor")
    add_patches({**on_parameters, (Tensor, "ds_status"): _SavedWeightStatus()})
