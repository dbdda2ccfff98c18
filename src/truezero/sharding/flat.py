"""A flat buffer of parameters: its master shard, which is the weight, and the caches that are made from it.

Every cache records the version of the master that it came from, and is checked when read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.sharding.fingerprint import Fingerprint
from truezero.sharding.halves import Halves
from truezero.sharding.hidden import hide, point_at
from truezero.sharding.layout import Layout
from truezero.sharding.observer import Observer
from truezero.sharding.placement import Placement
from truezero.sharding.places import Kept, Place, beside_compute, copy_to, fetch, move_to
from truezero.sharding.registry import Slot
from truezero.transport import quantize
from truezero.transport.group import Transfer
from truezero.transport.shared import Region

if TYPE_CHECKING:
    from truezero.sharding.gatherer import Gatherer
    from truezero.sharding.totals import FlatGradient

# The slots of partitioned flats that are whole just now, by the storage of their values.
shown_slots: dict[int, Slot] = {}


def traced(action: str, flats: Iterable[Flat]) -> contextlib.AbstractContextManager[object]:
    """Names a span of a profiler trace after the units that it is for."""
    if not torch_private.profiling():
        return contextlib.nullcontext()
    return torch.profiler.record_function(f"truezero {action}: {', '.join(dict.fromkeys(f.name for f in flats))}")


@dataclass(eq=False)
class Copy:
    """All of a flat's weights, in the dtype of computation."""

    buffer: Tensor
    version: int
    # False if the values have been through quantisation.
    exact: bool
    transfer: Transfer | None = None
    views: list[Tensor] = field(default_factory=list)
    # Slots of which the script has had an alias, with their contents at that time.
    lent: dict[int, Fingerprint] = field(default_factory=dict)

    def wait(self) -> None:
        if self.transfer:
            self.transfer.finish()
            self.transfer = None


@dataclass(eq=False)
class Cached:
    values: Kept
    version: int
    transfer: Transfer | None = None


class Flat:
    """With a `gatherer`, the whole weights exist only while in use. Without one, the flat is resident."""

    def __init__(
        self,
        name: str,
        params: Sequence[tuple[str, nn.Parameter]],
        values: Tensor,
        dtype: torch.dtype,
        placement: Placement,
        master_place: Place,
        gatherer: Gatherer | None,
        region: Region | None = None,
    ) -> None:
        """`values` is in the master's dtype: this rank's shard, or if resident the whole, which `region` may hold."""
        self.name = name
        self.dtype, self.placement, self.group = dtype, placement, placement.shards
        self.device = placement.world.device
        self.gatherer, self.region, self.master_place = gatherer, region, master_place
        self.layout = Layout([param.numel() for _, param in params], self.group.size)
        self.number = placement.world.agreement.enroll(self)
        self.trainable = any(param.requires_grad for _, param in params)
        lossy = placement.quantized_trainable if self.trainable else placement.quantized_frozen
        self.quantized = bool(lossy and gatherer and dtype.is_floating_point and dtype.itemsize > 1)
        self.version = 0
        self.copy: Copy | None = None
        # The copy that the parameters point at. While there is none they are hidden.
        self.shown: Copy | None = None
        self.holds = 0
        # Holds by the script, through GatheredParameters.
        self.pins = 0
        self.gradient: FlatGradient | None = None
        self.observer: Observer | None = None
        # An offloaded master's shard in the dtype of computation, and hpZ's share of the node's copy.
        self.rounded: Cached | None = None
        self.secondary: Cached | None = None
        self.slots = [Slot(param, key, self, index) for index, (key, param) in enumerate(params)]
        self._own = self.layout.shard(self.group.index)
        self._move_in(values)

    def _move_in(self, values: Tensor) -> None:
        self.master_is_in_copy = not self.gatherer and values.dtype == self.dtype and self.master_place.holds(values)
        if not self.gatherer:
            self.copy = Copy(self.region.private if self.region else values.to(self.dtype), self.version, exact=True)
            if self.region:
                self.region.shared[self._own].copy_(values[self._own])
        self.master = self._keep_master(values if self.gatherer else values[self._own])
        if self.gatherer:
            self.hide()
        else:
            self.show()

    def _keep_master(self, shard: Tensor) -> Kept:
        if self.master_is_in_copy:
            return self._own_part()
        # Shared weights are safe from a script's writes. Stage 3 asks for the least memory, so it pays the passes.
        in_halves = self.region and self.placement.partitioned and self.master_place.holds(shard)
        if in_halves and (self.dtype, shard.dtype) == (torch.bfloat16, torch.float32):
            return Halves(self._own_part(), shard)
        return copy_to(self.master_place, shard)

    def _own_part(self) -> Tensor:
        assert self.copy is not None
        return (self.region.shared if self.region else self.copy.buffer)[self._own]

    def widen_master(self) -> None:
        """Give an fp32 master to 16-bit weights that were frozen at the start."""
        if self.master.dtype.is_floating_point and self.master.dtype.itemsize < 4:
            self.master_place = self.placement.optimizer_place
            self.master = copy_to(self.master_place, fetch(self.master), torch.float32)
            self.master_is_in_copy = False

    def compute_in(self, dtype: torch.dtype) -> None:
        """Change the dtype of hidden weights. The master keeps its bits, unless the weights are all frozen."""
        trainable = any(getattr(slot.param, "requires_grad", False) for slot in self.slots)
        master_dtype = torch.promote_types(self.master.dtype, dtype) if trainable else dtype
        if master_dtype != self.master.dtype:
            self.master = copy_to(self.master_place, fetch(self.master), master_dtype)
        self.dtype, self.rounded = dtype, None
        self.hide()

    def move_master(self, place: Place) -> None:
        """`master_place` stays its home."""
        if not (self.master_is_in_copy or self.region or place.holds(self.master)):
            self.master, self.rounded = move_to(place, self.master), None

    def drop_caches(self) -> None:
        """Free all that the next gather can make again. All ranks do this together, once edits are settled."""
        self.rounded = self.secondary = None

    def free_if_vacant(self) -> None:
        if hasattr(self, "master") and all(slot.param is None for slot in self.slots):
            self.hide()
            self.master = torch.empty(0, dtype=self.master.dtype)
            self.copy = self.rounded = self.secondary = self.region = None

    # What the parameters point at.

    def current_copy(self) -> Copy | None:
        return self.copy if self.copy and self.copy.version == self.version else None

    def show(self) -> None:
        copy = self.current_copy()
        assert copy is not None, "a stale copy must never be shown"
        if self.shown is copy:
            return
        self._forget_shown()
        for slot, view in zip(self.slots, self.views_of(copy), strict=True):
            if (param := slot.param) is not None:
                point_at(param, view, slot.plain_class)
                if self.gatherer:
                    shown_slots[torch_private.storage_id(view)] = slot
        self.shown = copy
        if self.observer:
            self.observer.weights_in_use(self.slots)

    def hide(self) -> None:
        if self.observer:
            self.observer.weights_in_use(self.slots)
        for slot in self.slots:
            if (param := slot.param) is not None:
                if self.shown:
                    self.undo_rebinding(slot)
                hide(param, slot.placeholder, slot.plain_class)
        self._forget_shown()

    def undo_rebinding(self, slot: Slot) -> None:
        """After widening, or `set_`, which cuDNN uses on recurrent layers, bring the parameter and its values back."""
        param = slot.param
        if self.shown and param is not None and param.data_ptr() != (view := self.shown.views[slot.index]).data_ptr():
            self._carry_over(param, view)
            point_at(param, view, slot.plain_class)

    def undo_moves(self) -> None:
        """`share_memory_`, which sending a tensor to another process calls, moves a view's storage out of the flat."""
        copy = self.copy
        if copy is None or not copy.buffer.is_cpu:
            return
        start = copy.buffer.data_ptr()
        for slot, view, offset in zip(self.slots, copy.views, self.layout.offsets, strict=False):
            if view.data_ptr() != start + offset * self.dtype.itemsize and view.numel():
                with torch_private.unobserved():
                    anew = copy.views[slot.index] = self._view_of(copy, slot)
                self._carry_over(view, anew)
                if shown_slots.pop(torch_private.storage_id(view), None):
                    shown_slots[torch_private.storage_id(anew)] = slot

    def _carry_over(self, values: Tensor, view: Tensor) -> None:
        with torch_private.unobserved():
            if not (self.region and torch.equal(view, values)):  # There any write counts as an edit.
                view.copy_(values)

    def _forget_shown(self) -> None:
        for view in self.shown.views if self.shown else ():
            shown_slots.pop(torch_private.storage_id(view), None)
        self.shown = None

    def views_of(self, copy: Copy) -> list[Tensor]:
        copy.wait()
        if not copy.views:
            with torch_private.unobserved():
                copy.views = [self._view_of(copy, slot) for slot in self.slots]
        return copy.views

    def _view_of(self, copy: Copy, slot: Slot) -> Tensor:
        """It has a storage object of its own, so that saving or copying a parameter does not take the flat along."""
        span, size = self.layout.span(slot.index), self.dtype.itemsize
        own_storage = copy.buffer.untyped_storage()[span.start * size : span.stop * size]
        return copy.buffer.new_empty(0).set_(own_storage, 0, slot.shape)  # type: ignore[call-overload]

    def as_quantized(self, index: int) -> Tensor:
        """What a quantised gather gives for a slot, worked out from the exact copy that is shown."""
        assert self.shown is not None
        span = self.layout.span(index)
        blocks = self.shown.buffer[span.start : span.stop + -span.stop % quantize.BLOCK]
        values = quantize.from_int8(quantize.to_int8(blocks)).to(self.dtype)
        return values[: span.stop - span.start].view(self.slots[index].shape)

    # Making copies. All ranks do this together.

    def gather(self, exact: bool, into: Copy | None = None) -> Copy:
        copy = into or Copy(torch.empty(self.layout.numel, dtype=self.dtype, device=self.device), self.version, exact)
        copy.wait()
        copy.version = self.version
        if not self.placement.node or exact == self.quantized:
            phases = self._from_masters(copy.buffer) if exact else self._from_quantized_masters(copy.buffer)
            copy.transfer = Transfer(phases)
        elif self.secondary and self.secondary.version == self.version:
            copy.transfer = Transfer(self._from_node(copy.buffer, self.secondary))
        else:
            share = self.placement.weights_place.empty((self.layout.numel // self.placement.node.size,), self.dtype)
            copy.transfer = Transfer(self._filling_secondary(copy.buffer, exact, share))
            self.secondary = Cached(share, self.version, copy.transfer)
        return copy

    def refresh_resident_copy(self, master: Tensor) -> None:
        assert self.copy is not None
        self.copy.version = self.version
        if not self.region:
            self.copy.transfer = Transfer(self._from_masters(self.copy.buffer))
        elif isinstance(self.master, Halves):
            self.master.write(master)
        elif not self.master_is_in_copy:
            self._own_part().copy_(master)

    def weights_shard(self) -> Kept:
        """What a gather starts from. A master on the device is cast on the way, so that no 16-bit shard is held."""
        place = self.placement.weights_place
        near = self.placement.on_device.holds(self.master)
        if near or not self.gatherer or (place.holds(self.master) and self.master.dtype == self.dtype):
            return self.master
        if self.rounded is None:
            self.rounded = Cached(place.empty(self.master.shape, self.dtype), version=-1)
        if self.rounded.version != self.version:
            fetch(self.rounded.values).copy_(fetch(self.master), non_blocking=True)
            self.rounded.version = self.version
        return self.rounded.values

    def upload_ahead(self) -> None:
        """After an update on the host: the new weights travel while the host updates the next flat."""
        if self.rounded and self.placement.weights_place.device != self.master_place.device:
            self.weights_shard()

    def _from_masters(self, buffer: Tensor) -> Iterator[None]:
        shard = fetch(self.weights_shard())
        with beside_compute(self.device, "upload", enabled=shard.device != self.device) as upload:
            if not self.master_is_in_copy:
                buffer[self._own].copy_(shard, non_blocking=True)
            wait = self.group.all_gather(buffer)
        del shard
        yield
        upload.wait_on_device()
        wait()

    def _from_quantized_masters(self, buffer: Tensor) -> Iterator[None]:
        payloads = buffer.new_empty(
            (self.group.size, quantize.payload_bytes(self.layout.shard_numel, 8)), dtype=torch.uint8
        )
        payloads[self.group.index] = quantize.to_int8(fetch(self.weights_shard()).to(self.device, self.dtype))
        wait = self.group.all_gather(payloads)
        yield
        wait()
        # This rank's own shard too, so that all ranks compute with the same values.
        quantize.from_int8_into(buffer, payloads)

    def _filling_secondary(self, buffer: Tensor, exact: bool, share: Kept) -> Iterator[None]:
        node = self.placement.node
        assert node is not None
        yield from self._from_masters(buffer) if exact else self._from_quantized_masters(buffer)
        fetch(share).copy_(buffer.view(node.size, -1)[node.index], non_blocking=True)

    def _from_node(self, buffer: Tensor, secondary: Cached) -> Iterator[None]:
        node = self.placement.node
        assert node is not None
        if secondary.transfer:
            secondary.transfer.finish()
        buffer.view(node.size, -1)[node.index].copy_(fetch(secondary.values), non_blocking=True)
        wait = node.all_gather(buffer)
        yield
        wait()
