"""Sends 16-bit gradients as they are, in place of fp32, where the link would hold the step up."""

import functools

import torch

from truezero import log
from truezero.distributed.reducers import ReduceScatter, choose_narrow_reducer
from truezero.execution.runtime import runtime
from truezero.params.flat_param import FlatParam
from truezero.sharding.model import ShardedModel
from truezero.tuning.meter import Moment, Speeds, capacity, measure_speeds

# Fewer elements than this cross any link in a few milliseconds.
_FEWEST_ELEMENTS = 1 << 26
# Halving the gradients' bytes must free the link for this share of a step.
_WORTHWHILE = 0.02
# NCCL takes about 3 GB for its first all-to-all on a node of eight, outside torch's allocator.
_ROOM_FOR_PAIRS = 8 << 30


class Wire:
    """Times the second step, since the first warms up, and decides once. All ranks call its methods in step."""

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._updates = model, 0
        self._second_step: Moment | None = None
        # The decision. A checkpoint keeps it, so that a resumed run sums in the order of the unbroken one.
        self.is_narrow: bool | None = None

    @functools.cached_property
    def speeds(self) -> Speeds:
        flat = max(self._model.flats, key=lambda flat: flat.layout.numel)
        return measure_speeds(flat.shard_group, self._model.world, flat.layout.numel * flat.dtype.itemsize)

    def after_update(self) -> None:
        self._updates += 1
        is_open = self.is_narrow is None and self._updates <= 2
        if not is_open or sum(flat.layout.numel for flat in self._candidates()) < _FEWEST_ELEMENTS:
            return
        begun, self._second_step = self._second_step, Moment(self._model.world.device)
        if begun:
            self._decide(self._second_step.seconds_since(begun))

    def resume(self, was_narrow: bool | None) -> None:
        if self.is_narrow is None and was_narrow is not None:
            self._settle(was_narrow)

    def _candidates(self) -> list[FlatParam]:
        if self._model.settings.communication_dtype:
            return []
        flats = [flat for flat in self._model.grads.flats if flat.placement.trainable and flat.dtype.itemsize == 2]
        flats = [flat for flat in flats if not flat.placement.is_spread]
        return [flat for flat in flats if isinstance(flat.grad.reduction.reducer, ReduceScatter)]

    def _decide(self, step_seconds: float) -> None:
        model, seconds = self._model, min(runtime.all_gather_object("timing a step", step_seconds))
        passes = model.accumulation.length if model.settings.zero.stage >= 2 else int(model.accumulation.length == 1)
        saved_bytes = 2 * passes * sum(flat.layout.numel for flat in self._candidates())
        self._settle(saved_bytes / self.speeds.link >= _WORTHWHILE * seconds)

    def _settle(self, is_worthwhile: bool) -> None:
        model, flats = self._model, self._candidates()
        # The switch changes the order of fp32 sums, and depends on a timing.
        may_switch = capacity(model.world).free >= _ROOM_FOR_PAIRS and not torch.are_deterministic_algorithms_enabled()
        if all(runtime.all_gather_object("choosing how gradients travel", is_worthwhile and may_switch)):
            for flat in flats:
                reduction = flat.grad.reduction
                reduction.reducer = choose_narrow_reducer(model.mesh, flat.placement.shard_axes) or reduction.reducer
        self.is_narrow = len(self._candidates()) < len(flats)
        if self.is_narrow:
            log.inform("From now on gradients travel in 16 bits. They are still summed in fp32.")
