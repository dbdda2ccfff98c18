"""Runs an engine's tuning after each update."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from truezero import launcher_protocol, log
from truezero.config.memory import parse_amount
from truezero.execution.extension import Extension
from truezero.execution.runtime import runtime
from truezero.optim.state import ShardedState
from truezero.plan.placement import ON_DEVICE
from truezero.plan.spending import decimal_size
from truezero.sharding.model import ShardedModel
from truezero.tuning import meter
from truezero.tuning.budget import MemoryBudget
from truezero.tuning.wire import Wire

# A run that leaves more than this share of the device idle is told about the budget.
_IDLE_SHARE = 0.35


class Tuner(Extension):
    def __init__(self, model: ShardedModel, state: ShardedState) -> None:
        self._model, self.wire, self._updates = model, Wire(model), 0
        self._budget: MemoryBudget | None = None
        amount = model.settings.truezero.memory_budget
        # An earlier engine may have been collected on some ranks only.
        if amount and any(runtime.all_gather_object("planning the memory budget", bool(runtime.budget()))):
            log.warn("An earlier engine spends this process's memory budget, so this one runs as its config says.")
        elif amount:
            self._budget = MemoryBudget(model, state, parse_amount(amount), self.wire)
            launcher_protocol.confirm("memory-budget")
            for other in ShardedModel.instances:
                self._budget.watch_other(other.module)

    def after_update(self) -> None:
        """All ranks call this."""
        self._updates += 1
        self.wire.after_update()
        if self._budget:
            self._budget.after_update()
        elif self._updates == 3 and self._model.world.device.type != "cpu" and not runtime.budget():
            self._suggest_budget()

    def before_other_work(self, work: str, elements: int) -> None:
        if self._budget:
            self._budget.before_other_work(work, elements)

    def release_memory(self) -> None:
        if self._budget:
            self._budget.before_making_room()

    def engine_started(self, module: nn.Module) -> None:
        if self._budget:
            self._budget.watch_other(module)

    def state_dict(self) -> dict[str, Any]:
        return {"narrow_wire": self.wire.is_narrow}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.wire.resume(state["narrow_wire"])

    def _suggest_budget(self) -> None:
        model = self._model
        room = meter.capacity(model.world)
        idle = room.free + room.reserved - torch.accelerator.max_memory_allocated(model.world.device)
        if idle > _IDLE_SHARE * room.total and _could_use_memory(model):
            log.inform(
                f"{decimal_size(idle)} of this device's memory lie idle. To spend them on speed, add "
                '"truezero": {"memory_budget": "90%"} to the config.'
            )


def _could_use_memory(model: ShardedModel) -> bool:
    stage, accumulates = model.settings.zero.stage, model.accumulation.length > 1
    repeats_traffic = model.world.size > 1 and (stage == 3 or (stage == 2 and accumulates))
    offloads = any(flat.placement.master_tier != ON_DEVICE for flat in model.flats)
    recomputes = any(vars(module).get("gradient_checkpointing") is True for module in model.module.modules())
    return repeats_traffic or offloads or recomputes
