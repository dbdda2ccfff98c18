"""Spends the budget on weights while `generate` runs, where each token would otherwise gather the whole model."""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from truezero import torch_private
from truezero.core.flat_param import FlatParam
from truezero.core.runtime import runtime
from truezero.core.unsharded import Precision
from truezero.device_memory import memory_in_use, peak_memory
from truezero.features.memory import allocator, meter
from truezero.features.memory.baseline import Size
from truezero.features.memory.caches import drop_if_unused
from truezero.sharding import hooks
from truezero.sharding.model import ShardedModel

# This share of the budget lies between holding a flat and releasing one, so that the two do not alternate.
_MARGIN = 0.01


class Generation:
    """Holds as many flats unsharded as leave room for the next forward pass. Each rank decides for itself.

    A pass whose memory cannot be told from earlier ones is measured, with nothing spent. Before each later pass, flats
    are held or released to fit what is then in use. So they make way for a growing cache of keys and values.
    """

    def __init__(self, model: ShardedModel) -> None:
        self._device, self._scheduler = model.world.device, model.scheduler
        # A script that reads a weight between two tokens must not get qwZ's rounded values.
        exact = (flat for flat in model.flats if flat.pass_precision is Precision.EXACT)
        self._flats = [flat for flat in exact if flat.placement.is_gathered_in_passes]
        # The most that a measured pass has added to the memory in use, and each unit's largest input in such a pass.
        self._pass_bytes = 0
        self._measured: dict[str, Size] = {}
        # While a pass is measured: the memory in use before it.
        self._floor: int | None = None
        # For each unit that `generate` has called: the number of the last pass that did. A repeat begins the next pass.
        self._called: dict[str, int] = {}
        self._passes, self.is_running = 0, False
        # The units with no unit inside, by name, and for those whose hooks are lifted, what puts them back.
        self._blocks = WeakValueDictionary(
            {plan.name: each for each, plan in model.units.items() if not plan.has_children}
        )
        self._lifted: dict[str, Callable[[], None]] = {}

    def begin(self) -> None:
        self._called, self.is_running = {}, True
        meter.reset_peak(self._device)

    def end(self) -> None:
        """Finish measuring and put the hooks back. Leaving `generate` has already released the held flats."""
        self._finish_measuring()
        self._put_hooks_back()
        self.is_running = False
        meter.reset_peak(self._device)

    def before_unit(self, name: str, inputs: Any, limit: int, give_back: Callable[[], None]) -> None:
        """Hold or release flats when a pass begins. Later units return at once, since generation is CPU-bound."""
        is_new, begins_pass = name not in self._called, self._called.get(name) == self._passes
        if begins_pass:
            self._passes += 1
            self._finish_measuring()
        self._called[name] = self._passes
        if not (is_new or begins_pass):
            return
        size = Size.of(torch_private.instances_in(Tensor, inputs))
        if self._floor is None and not self._fit(name, size, limit, give_back):
            self._floor = memory_in_use(self._device)
            meter.reset_peak(self._device)
        if self._floor is not None:
            self._measured[name] = size.widened_by(self._measured.get(name, size))
        elif begins_pass:
            self._lift_hooks(self._called.keys() - self._lifted.keys() - {name})

    def _lift_hooks(self, names: set[str]) -> None:
        """Even hooks with nothing to do would take a tenth of a block's time on the host."""
        for name in names:
            block = self._blocks.get(name)
            if block is not None and (unit := hooks.unit_of(block)) and runtime.calls.has_nothing_to_do(unit):
                self._lifted[name] = hooks.lift(block)

    def _put_hooks_back(self) -> None:
        while self._lifted:
            self._lifted.popitem()[1]()

    def _fit(self, name: str, size: Size, limit: int, give_back: Callable[[], None]) -> bool:
        """Hold what fits beside the pass. False, with nothing spent, if the pass has to be measured."""
        is_known = name in self._measured and peak_memory(self._device) <= limit
        growth = size.growth_over(self._measured[name]) if is_known else math.inf

        def room() -> float:
            now = allocator.usage(self._device)
            return limit - now.in_use - now.unusable - growth * max(self._pass_bytes, 1)

        if (left := room()) < 0:
            give_back()
            return self.release(-room())
        for flat in self._flats:
            if flat not in self._scheduler.held:
                cost = 0 if flat.is_unsharded or self._scheduler.keeps(flat) else _bytes_of(flat)
                if not cost or cost + _MARGIN * limit <= left:
                    runtime.calls.hold(flat)  # One at a time, so that other ranks need room for only one.
                    left -= cost
        return True

    def release(self, nbytes: float = math.inf) -> bool:
        """Free held flats, with no help from other ranks. Returns whether they came to `nbytes`."""
        self._put_hooks_back()
        while nbytes > 0 and self._scheduler.held:
            self._scheduler.release(flat := next(reversed(self._scheduler.held)))
            drop_if_unused(flat, self._scheduler)
            nbytes -= 0 if flat.buffer else _bytes_of(flat)
        return nbytes <= 0

    def _finish_measuring(self) -> None:
        if self._floor is not None:
            self._pass_bytes = max(self._pass_bytes, peak_memory(self._device) - self._floor)
            self._floor = None


def _bytes_of(flat: FlatParam) -> int:
    return flat.layout.numel * flat.dtype.itemsize
