"""Tells a run that leaves much of its device idle about `truezero.memory_budget`."""

import weakref

from truezero import device_memory, log
from truezero.config.memory import decimal_size
from truezero.core.extension import Extension
from truezero.features.memory import meter
from truezero.features.memory.budget import is_any_spending
from truezero.plan.placement import ON_DEVICE
from truezero.sharding.model import ShardedModel

# A run that leaves more than this share of the device idle is told about the budget.
_IDLE_SHARE = 0.35


class BudgetHint(Extension):
    """For an engine with no budget: says once that a budget would help, if much of the device lies idle."""

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._updates = weakref.proxy(model), 0

    def after_update(self) -> None:
        self._updates += 1
        world = self._model.world
        if self._updates != 3 or world.device.type == "cpu" or is_any_spending():
            return
        room = meter.capacity(world)
        idle = room.free + room.reserved - device_memory.peak_memory(world.device)
        if idle > _IDLE_SHARE * room.total and _could_use_memory(self._model):
            log.inform(
                f"{decimal_size(idle)} of this device's memory lie idle. To spend them on speed, add "
                '"truezero": {"memory_budget": "90%"} to the config.'
            )


def _could_use_memory(model: ShardedModel) -> bool:
    stage, accumulates = model.settings.zero.stage, model.step_state.length > 1
    repeats_traffic = model.world.size > 1 and (stage == 3 or (stage == 2 and accumulates))
    offloads = any(flat.placement.master_tier != ON_DEVICE for flat in model.flats)
    return repeats_traffic or offloads or model.recomputes
