"""The attributes that libraries read on DeepSpeed's parameters and optimizer, computed from truezero's own state."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from truezero import torch_private
from truezero.compat.adapter_saving import keeping_adapters_whole
from truezero.engine import DeepSpeedEngine
from truezero.optim.sharded import ShardedOptimizer
from truezero.sharding.registry import slot_of


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3  # never reported: a parameter whose gather is under way is not available yet


def is_zero_param(parameter: Any) -> bool:
    slot = slot_of(parameter) if isinstance(parameter, nn.Parameter) else None
    return slot is not None and slot.partitioned


_READERS: dict[str, Callable[[nn.Parameter, Any], Any]] = {
    "ds_id": lambda param, slot: slot.uid,
    "ds_numel": lambda param, slot: param.numel(),
    "ds_shape": lambda param, slot: param.shape,
    "ds_status": lambda param, slot: ZeroParamStatus.AVAILABLE if slot.gathered else ZeroParamStatus.NOT_AVAILABLE,
    "ds_tensor": lambda param, slot: slot.local_weight(),
    "ds_active_sub_modules": lambda param, slot: set(),
    "partition_numel": lambda param, slot: lambda: slot.shard_numel,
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
        return _READERS[self.name](param, slot_of(param))


class _SavedWeightStatus:
    """trl's fused losses ask the weight that they saved for its status. Backward gets it as a whole, plain tensor."""

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self
        if "ds_status" in vars(tensor):
            return vars(tensor)["ds_status"]
        if not torch_private.in_backward():
            raise AttributeError("ds_status exists only on parameters that ZeRO stage 3 has partitioned")
        return ZeroParamStatus.AVAILABLE

    # The compiler surveys every descriptor of `Tensor`, and fails on one that cannot be set.
    def __set__(self, tensor: Tensor, status: Any) -> None:
        vars(tensor)["ds_status"] = status

    def __delete__(self, tensor: Tensor) -> None:
        if "ds_status" not in vars(tensor):
            raise AttributeError("ds_status was never set on this tensor")
        del vars(tensor)["ds_status"]


class _ModuleWithoutHooks:
    def named_parameters(self, recurse: bool = True) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(())

    def ds_external_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(())


@dataclass
class _ParameterOffload:
    """What trl takes apart before it generates on gathered weights, and puts together afterwards.

    truezero's hooks leave alone what the user has gathered, so there is nothing to remove or restore.
    """

    module: _ModuleWithoutHooks = field(default_factory=_ModuleWithoutHooks)
    forward_hooks: list[Any] = field(default_factory=list)
    backward_hooks: list[Any] = field(default_factory=list)

    def _register_deepspeed_module(self, module: _ModuleWithoutHooks) -> None:
        pass


def add_attributes() -> None:
    if "ds_id" in vars(nn.Parameter):
        return
    for name in _READERS:
        setattr(nn.Parameter, name, _PartitionedAttribute(name))
    Tensor.ds_status = _SavedWeightStatus()  # type: ignore[attr-defined]
    ShardedOptimizer.parameter_offload = property(lambda self: _ParameterOffload())  # type: ignore[attr-defined]
    consolidate = keeping_adapters_whole(DeepSpeedEngine._zero3_consolidated_16bit_state_dict)
    DeepSpeedEngine._zero3_consolidated_16bit_state_dict = consolidate  # type: ignore[method-assign]
