"""The attributes that libraries read on DeepSpeed's parameters and optimizer, computed from truezero's own state."""

import enum
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from truezero.compat.deepspeed.partition import PartitionSource, partition_numel
from truezero.core.runtime import info_of, runtime
from truezero.semantics.install import add_patches
from truezero.semantics.proxy import Proxy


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
