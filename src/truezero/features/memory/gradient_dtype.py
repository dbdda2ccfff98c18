"""Sends 16-bit gradients as they are, in place of fp32, where the link would hold the step up."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from truezero import log
from truezero.config.memory import decimal_size
from truezero.core.extension import Extension
from truezero.core.flat_param import FlatParam
from truezero.core.runtime import runtime
from truezero.distributed.mesh import size_along
from truezero.distributed.reducers import ReduceScatter, choose_narrow_reducer
from truezero.distributed.timing import Timestamp
from truezero.features.memory.meter import SpeedProbe, capacity
from truezero.sharding.model import ShardedModel

# Fewer elements than this cross any link in a few milliseconds.
_FEWEST_ELEMENTS = 1 << 26
# Halving the gradients' bytes must free the link for this share of a step.
_WORTHWHILE = 0.02
# The most that NCCL takes from the driver. Its first all-to-all opens up to 32 channels of 14 MB to each peer.
_PEER_BYTES, _COMMUNICATOR_BYTES = 1 << 29, 1 << 30
# The switch leaves this share of the device free, for a longer batch.
_LEFT_FREE = 0.05


class GradientDtype(Extension):
    """Times the second step, since the first warms up, and decides once in which dtype gradients travel."""

    def __init__(self, model: ShardedModel, probe: SpeedProbe) -> None:
        self._model, self._probe, self._updates = weakref.proxy(model), probe, 0
        self._second_step: Timestamp | None = None
        # The decision. A checkpoint keeps it, so that a resumed run sums in the order of the unbroken one.
        self.is_narrow: bool | None = None

    def after_update(self) -> None:
        self._updates += 1
        is_open = self.is_narrow is None and self._updates <= 2
        if not is_open or sum(flat.layout.numel for flat in self._candidates()) < _FEWEST_ELEMENTS:
            return
        if self._updates == 1:  # The second step takes back what it needs, so what is free after it can be spared.
            self._free_cache_if_short()
        begun, self._second_step = self._second_step, Timestamp(self._model.world.device)
        if begun:
            self._decide(self._second_step.seconds_since(begun))

    def state_dict(self) -> dict[str, Any]:
        return {"narrow_wire": self.is_narrow}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.is_narrow is None and state["narrow_wire"] is not None:
            if state["narrow_wire"]:
                self._free_cache_if_short()
            self._switch_if(state["narrow_wire"])

    def _candidates(self) -> list[FlatParam]:
        if self._model.settings.communication_dtype:
            return []
        flats = [flat for flat in self._model.grads.flats if flat.placement.trainable and flat.dtype.itemsize == 2]
        flats = [flat for flat in flats if not flat.placement.is_expert_parallel]
        return [flat for flat in flats if isinstance(flat.grad.reduction.reducer, ReduceScatter)]

    def _decide(self, step_seconds: float) -> None:
        model, seconds = self._model, min(runtime.all_gather_object("timing a step", step_seconds))
        passes = model.step_state.length if model.settings.zero.stage >= 2 else int(model.step_state.length == 1)
        saved_bytes = 2 * passes * sum(flat.layout.numel for flat in self._candidates())
        self._switch_if(saved_bytes / self._probe.speeds.link >= _WORTHWHILE * seconds)

    def _switch_if(self, is_worthwhile: bool) -> None:
        model, flats = self._model, self._candidates()
        # The switch changes the order of fp32 sums, and depends on a timing.
        is_wanted = is_worthwhile and bool(flats) and not torch.are_deterministic_algorithms_enabled()
        mine = is_wanted, self._shortfall()
        wishes, shortfalls = zip(*runtime.all_gather_object("choosing how gradients travel", mine), strict=True)
        for flat in flats if all(wishes) and not any(shortfalls) else ():
            reduction = flat.grad.reduction
            reduction.reducer = choose_narrow_reducer(model.mesh, flat.placement.shard_axes) or reduction.reducer
        self.is_narrow = len(self._candidates()) < len(flats)
        if self.is_narrow:
            log.inform("From now on gradients travel in 16 bits. They are still summed in fp32.")
        elif all(wishes) and model.world.size > 1:
            need = (
                f"{decimal_size(max(shortfalls))} more free memory" if any(shortfalls) else "2 to 16 shards on a node"
            )
            name = "bf16" if flats[0].dtype == torch.bfloat16 else "fp16"
            log.inform(
                f"Gradients travel in fp32, which slows the step. Sending 16 bits and summing in fp32 needs {need}. "
                f'To sum in 16 bits too, as DeepSpeed does, set "communication_data_type": "{name}".'
            )

    def _free_cache_if_short(self) -> None:
        """Building and loading a model leave much in the allocator's cache that no step uses."""
        if self._model.world.device.type != "cpu" and self._shortfall():
            torch.accelerator.empty_cache()

    def _shortfall(self) -> int:
        """The bytes that this rank's driver lacks for the switch. NCCL cannot use what torch's allocator has cached."""
        mesh, room = self._model.mesh, capacity(self._model.world)
        needed = int(_LEFT_FREE * room.total)
        for axes in {flat.placement.shard_axes for flat in self._candidates()}:
            on_node = mesh.ranks_per_node(axes)
            new_communicators = 2 if on_node < size_along(mesh.shape, axes) else 0
            needed += (on_node - 1) * _PEER_BYTES + new_communicators * _COMMUNICATOR_BYTES
        return max(needed - room.free, 0)
