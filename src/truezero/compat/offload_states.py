"""Clears the device between phases of a job, such as training and generation, under DeepSpeed's names."""

import enum
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from truezero import log, torch_private
from truezero.errors import UsageError
from truezero.execution.runtime import runtime
from truezero.optim.sharded import ShardedOptimizer
from truezero.params.disk import DiskTier
from truezero.params.flat_param import FlatParam
from truezero.params.storage import MemoryTier, StorageTier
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


class StateOffloading:
    _sharded: ShardedModel
    _optimizer: ShardedOptimizer

    def offload_states(
        self,
        include: Iterable[OffloadStateTypeEnum | str] | None = None,
        device: OffloadDeviceEnum | str = OffloadDeviceEnum.cpu,
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Move the states in `include`, by default all, off the accelerator. All ranks call this.

        The engine stays usable, only slower. The copies are complete on return, whatever `non_blocking` says.
        """
        with runtime.transaction(doing := "offloading the engine's states"):
            self._offload(doing, include, device, pin_memory)

    def _offload(self, doing: str, include: Any, device: OffloadDeviceEnum | str, pin_memory: bool) -> None:
        model = self._sharded
        model.synchronize(doing, gradients=True)
        with runtime.failing_together(doing):
            named = OffloadStateTypeEnum if include is None else [include] if isinstance(include, str) else include
            kinds = {_choose(OffloadStateTypeEnum, kind, "include") for kind in named}
            tier = _destination(model, _choose(OffloadDeviceEnum, device, "device"), pin_memory)
        if tier is None:
            log.warn_once('offload_states(device="none") moves nothing.')
            return
        if OffloadStateTypeEnum.lp_params in kinds and not model.is_stage3:
            log.warn_once("offload_states leaves the model's own weights on the device. Only stage 3 can move them.")
        with runtime.failing_together(doing), torch_private.unobserved():
            for flat in model.flats:
                self._move_out(flat, kinds, tier)
                if isinstance(tier, DiskTier):
                    tier.check_room()
        if model.world.device.type != "cpu":
            torch.accelerator.empty_cache()

    def reload_states(self, non_blocking: bool = False) -> None:
        """Put everything back where the config wants it."""
        self._sharded.check_open()
        with torch_private.unobserved():
            for flat in self._sharded.flats:
                flat.master.move(flat.master.tier)
                if flat.takes_grads:
                    flat.grad.move(flat.grad.tier)
                    self._move_optimizer_state(flat, flat.grad.tier)

    def _move_out(self, flat: FlatParam, kinds: set[OffloadStateTypeEnum], tier: StorageTier) -> None:
        has_own_master = flat.placement.trainable and flat.master.dtype != flat.dtype
        master_kind = OffloadStateTypeEnum.hp_params if has_own_master else OffloadStateTypeEnum.lp_params
        if OffloadStateTypeEnum.lp_params in kinds:
            flat.drop_caches()
            if flat.buffer and not flat.in_use:
                flat.drop_buffer()
        if master_kind in kinds and flat.master.is_on_device:
            flat.master.move(tier)
        if not flat.takes_grads or flat.grad.tier != flat.context.storage.on_device:
            return
        if OffloadStateTypeEnum.lp_grads in kinds:
            flat.grad.move(tier)
        if OffloadStateTypeEnum.optim_states in kinds:
            self._move_optimizer_state(flat, tier)

    def _move_optimizer_state(self, flat: FlatParam, tier: StorageTier) -> None:
        if self._optimizer.optimizer is not None:
            updater = self._optimizer.updater
            for info in flat.infos:
                updater.state.store(info, info.state.values, tier)


def _choose(choices: type[Choice], given: object, argument: str) -> Choice:
    try:
        return choices(given)
    except ValueError:
        names = ", ".join(choice.name for choice in choices)
        raise UsageError(f"offload_states got {given!r} for {argument}. Choose from {names}.") from None


def _destination(model: ShardedModel, device: OffloadDeviceEnum, pinned: bool) -> StorageTier | None:
    if device is OffloadDeviceEnum.none:
        return None
    if device is OffloadDeviceEnum.cpu:
        return MemoryTier(torch.device("cpu"), pinned and model.world.device.type != "cpu")
    if folder := model.settings.zero.offload_optimizer.nvme_path:
        return DiskTier(folder)
    raise UsageError('offload_states(device="nvme") needs a folder. Set offload_optimizer.nvme_path in the config.')
