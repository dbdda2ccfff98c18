"""Clears the device between phases of a job, such as training and generation, under DeepSpeed's names."""

import enum
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from truezero import log, torch_private
from truezero.core.disk import DiskTier
from truezero.core.flat_param import FlatParam
from truezero.core.runtime import runtime
from truezero.core.storage import MemoryTier, StorageTier, is_bulky
from truezero.errors import ArgumentError, UsageError
from truezero.optim.sharded import ShardedOptimizer
from truezero.sharding.model import ShardedModel

__all__ = ["OffloadDeviceEnum", "OffloadStateTypeEnum"]

Choice = TypeVar("Choice", bound=enum.Enum)


class OffloadDeviceEnum(enum.StrEnum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(enum.StrEnum):
    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    # Gradient buffers live only during backward, so there is nothing to move.
    contiguous_grad_buffer = "contiguous_grad_buffer"


def offload_states(
    optimizer: ShardedOptimizer,
    include: Iterable[OffloadStateTypeEnum | str] | None = None,
    device: OffloadDeviceEnum | str = OffloadDeviceEnum.cpu,
    pin_memory: bool = True,
    non_blocking: bool = False,
) -> None:
    """Move the states in `include`, by default all, off the accelerator. All ranks call this.

    The engine stays usable, only slower. The copies are complete on return, whatever `non_blocking` says.
    """
    model = optimizer.model
    with runtime.transaction(activity := "offloading the engine's states"):
        _release_caches()
        model.synchronize(activity, gradients=True)
        with runtime.failing_together(activity):
            named = OffloadStateTypeEnum if include is None else [include] if isinstance(include, str) else include
            kinds = {_choose(OffloadStateTypeEnum, kind, "include") for kind in named}
            tier = _destination(model, _choose(OffloadDeviceEnum, device, "device"), pin_memory)
        if tier is None:
            log.warn_once('offload_states(device="none") moves nothing.')
            return
        if OffloadStateTypeEnum.lp_params in kinds and not model.is_stage3:
            log.warn_once("offload_states leaves the model's own weights on the device. Only stage 3 can move them.")
        with runtime.failing_together(activity), torch_private.unobserved():
            for flat in model.flats:
                _move_out(optimizer, flat, kinds, tier)
                if isinstance(tier, DiskTier):
                    tier.check_room()
        _empty_cache(model)


def reload_states(optimizer: ShardedOptimizer, non_blocking: bool = False) -> None:
    """Put everything back where the config wants it."""
    optimizer.model.check_open()
    with torch_private.unobserved():
        for flat in optimizer.model.flats:
            flat.master.move(flat.master.tier)
            for info in flat.infos:
                info.is_parked = False
            if flat.takes_grads:
                flat.grad.move(flat.grad.tier)
                _move_optimizer_state(optimizer, flat, flat.grad.tier)


def empty_partition_cache(optimizer: ShardedOptimizer) -> None:
    """Free the gathered weights that stage 3 keeps for reuse, and hpZ's copies. All ranks call this."""
    model = optimizer.model
    _release_caches()
    if model.is_stage3:
        with runtime.transaction(activity := "emptying the partition cache"):
            model.synchronize(activity)
            for flat in model.flats:
                drop_gathered(flat)
    _empty_cache(model)


def drop_gathered(flat: FlatParam) -> None:
    """Free the gathered weights that are kept for reuse. All ranks call this, once writes are committed."""
    flat.drop_caches()
    if flat.buffer and not flat.in_use:
        flat.drop_buffer()


def get_state_devices(model: Any, state: OffloadStateTypeEnum) -> set[torch.device]:
    """Where an engine's states of one kind are now. The disk counts as the CPU."""
    flats, kind = model._sharded.flats, _choose(OffloadStateTypeEnum, state, "state")
    stored = {
        OffloadStateTypeEnum.hp_params: [flat.master.stored for flat in flats if flat.placement.trainable],
        OffloadStateTypeEnum.lp_params: [flat.buffer.data if flat.buffer else flat.master.stored for flat in flats],
        OffloadStateTypeEnum.lp_grads: [flat.grad.sharded_grad for flat in flats if flat.takes_grads],
        OffloadStateTypeEnum.optim_states: [v for flat in flats for i in flat.infos for v in i.state.values.values()],
    }.get(kind, [])
    return {getattr(each, "device", torch.device("cpu")) for each in stored if is_bulky(each)}


def _release_caches() -> None:
    for extension in runtime.each_extension():
        extension.release_memory()


def _empty_cache(model: ShardedModel) -> None:
    if model.world.device.type != "cpu":
        torch.accelerator.empty_cache()


def _move_out(
    optimizer: ShardedOptimizer, flat: FlatParam, kinds: set[OffloadStateTypeEnum], tier: StorageTier
) -> None:
    has_own_master = flat.placement.trainable and flat.master.dtype != flat.dtype
    master_kind = OffloadStateTypeEnum.hp_params if has_own_master else OffloadStateTypeEnum.lp_params
    if OffloadStateTypeEnum.lp_params in kinds:
        drop_gathered(flat)
    if master_kind in kinds and flat.master.is_on_device:
        flat.master.move(tier)
    if not flat.takes_grads or flat.grad.tier != flat.context.storage.on_device:
        return
    if OffloadStateTypeEnum.lp_grads in kinds:
        flat.grad.move(tier)
    if OffloadStateTypeEnum.optim_states in kinds:
        _move_optimizer_state(optimizer, flat, tier)


def _move_optimizer_state(optimizer: ShardedOptimizer, flat: FlatParam, tier: StorageTier) -> None:
    for info in flat.infos if optimizer.optimizer is not None else ():
        optimizer.updater.state.store(info, info.state.values, tier)


def _choose(choices: type[Choice], given: object, argument: str) -> Choice:
    try:
        return choices(given)
    except ValueError:
        names = ", ".join(choice.name for choice in choices)
        raise ArgumentError(f"offload_states got {given!r} for {argument}. Choose from {names}.") from None


def _destination(model: ShardedModel, device: OffloadDeviceEnum, pinned: bool) -> StorageTier | None:
    if device is OffloadDeviceEnum.none:
        return None
    if device is OffloadDeviceEnum.cpu:
        return MemoryTier(torch.device("cpu"), pinned and model.world.device.type != "cpu")
    if folder := model.settings.zero.offload_optimizer.nvme_path:
        return DiskTier(folder)
    raise UsageError('offload_states(device="nvme") needs a folder. Set offload_optimizer.nvme_path in the config.')
