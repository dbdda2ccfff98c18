"""Clears the device between phases of a job, such as training and generation, under DeepSpeed's names."""

import enum
from collections.abc import Iterable
from typing import TypeVar

import torch

from truezero import log, torch_private
from truezero.errors import UsageError
from truezero.optim.sharded import ShardedOptimizer
from truezero.sharding.flat import Flat
from truezero.sharding.model import ShardedModel
from truezero.sharding.places import Disk, Memory, Place, move_to
from truezero.sharding.store import is_visible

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
        model, doing = self._sharded, "offloading the engine's states"
        model.synchronize(doing, gradients=True)
        with model.world.failing_together(doing):
            named = OffloadStateTypeEnum if include is None else [include] if isinstance(include, str) else include
            kinds = {_choose(OffloadStateTypeEnum, kind, "include") for kind in named}
            place = _destination(model, _choose(OffloadDeviceEnum, device, "device"), pin_memory)
        if place is None:
            log.warn_once('offload_states(device="none") moves nothing.')
            return
        if OffloadStateTypeEnum.lp_params in kinds and not model.placement.partitioned:
            log.warn_once("offload_states leaves the model's own weights on the device. Only stage 3 can move them.")
        with model.world.failing_together(doing), torch_private.unobserved():
            for flat in model.flats:
                self._move_out(flat, kinds, place)
                if isinstance(place, Disk):
                    place.check_room()
        if model.world.device.type != "cpu":
            torch.accelerator.empty_cache()

    def reload_states(self, non_blocking: bool = False) -> None:
        """Put everything back where the config wants it."""
        self._sharded.check_open()
        with torch_private.unobserved():
            for flat in self._sharded.flats:
                flat.move_master(flat.master_place)
                if gradient := flat.gradient:
                    if gradient.total is not None:
                        gradient.total = move_to(gradient.place, gradient.total)
                    self._move_optimizer_state(flat, gradient.place)

    def _move_out(self, flat: Flat, kinds: set[OffloadStateTypeEnum], place: Place) -> None:
        on_device, gradient = flat.placement.on_device, flat.gradient
        has_own_master = flat.trainable and flat.master.dtype != flat.dtype
        master_kind = OffloadStateTypeEnum.hp_params if has_own_master else OffloadStateTypeEnum.lp_params
        if OffloadStateTypeEnum.lp_params in kinds:
            flat.drop_caches()
            if flat.gatherer and not is_visible(flat):
                flat.gatherer.drop(flat)
        if master_kind in kinds and on_device.holds(flat.master):
            flat.move_master(place)
        if gradient is None or gradient.place != on_device:
            return
        if OffloadStateTypeEnum.lp_grads in kinds and gradient.total is not None:
            gradient.total = move_to(place, gradient.total)
        if OffloadStateTypeEnum.optim_states in kinds:
            self._move_optimizer_state(flat, place)

    def _move_optimizer_state(self, flat: Flat, place: Place) -> None:
        if self._optimizer.optimizer is not None:
            updater = self._optimizer.updater
            for slot in flat.slots:
                if state := updater.state_of(slot):
                    updater.set_state(slot, state, place)


def _choose(choices: type[Choice], given: object, argument: str) -> Choice:
    try:
        return choices(given)
    except ValueError:
        names = ", ".join(choice.name for choice in choices)
        raise UsageError(f"offload_states got {given!r} for {argument}. Choose from {names}.") from None


def _destination(model: ShardedModel, device: OffloadDeviceEnum, pinned: bool) -> Place | None:
    if device is OffloadDeviceEnum.none:
        return None
    if device is OffloadDeviceEnum.cpu:
        return Memory(torch.device("cpu"), pinned and model.world.device.type != "cpu")
    if folder := model.settings.zero.offload_optimizer.nvme_path:
        return Disk(folder)
    raise UsageError('offload_states(device="nvme") needs a folder. Set offload_optimizer.nvme_path in the config.')
