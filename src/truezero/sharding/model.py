"""A model as one engine holds it: its units, its flats and their gradients."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.config import Settings
from truezero.errors import UsageError
from truezero.sharding import accessors, calls, edits, hooks
from truezero.sharding.build import build_flat
from truezero.sharding.flat import Flat
from truezero.sharding.gatherer import Gatherer, Limits
from truezero.sharding.gradients import Gradients
from truezero.sharding.hidden import point_at, raw_grad
from truezero.sharding.holdings import Home, holdings, master_dtype, master_homes
from truezero.sharding.inspection import check_model
from truezero.sharding.layout import Layout
from truezero.sharding.placement import place
from truezero.sharding.places import Disk, Place
from truezero.sharding.registry import Slot, slot_of
from truezero.sharding.totals import Reduction
from truezero.sharding.units import FlatPlan, plan_flats, plan_units
from truezero.sharding.window import Window
from truezero.transport import reduce, shared
from truezero.transport.world import World

# A larger bucket would only start the reduction later.
LARGEST_BUCKET = 1 << 21
_living: "weakref.WeakSet[ShardedModel]" = weakref.WeakSet()


class ShardedModel:
    def __init__(self, module: nn.Module, settings: Settings, world: World, *, trains: bool) -> None:
        """All ranks call this. Only if it `trains` do 16-bit weights get fp32 masters."""
        check_model(module, settings, world)
        accessors.install()
        self.module, self.settings, self.world = module, settings, world
        self.window = Window(settings.batch(world.size).accumulation)
        self.placement = place(settings, world)
        self.units = plan_units(module, settings)
        plans = self._take_over(plan_flats(module, self.units, settings))
        master_places = self._claim_places(plans, trains)
        segment, largest_shard = self._open_shared_memory(plans)
        self.shares_memory = segment is not None
        zero = settings.zero
        limits = Limits(zero.max_live_parameters, zero.max_reuse_distance, zero.prefetch_bucket_size)
        gatherer = Gatherer(world.agreement, limits)
        self.flats = [
            build_flat(
                plan.name,
                plan.params,
                plan.dtype,
                master_dtype(plan, trains),
                self.placement,
                None if plan.resident or segment else gatherer,
                master_place,
                segment,
            )
            for plan, master_place in zip(plans, master_places, strict=True)
        ]
        self.slots = {slot.name: slot for flat in self.flats for slot in flat.slots}
        self._known = {id(param): param for param in module.parameters()}
        self._share_buffers()  # Also the fence after which every rank's part of shared memory is filled.
        self.gradients = Gradients(self.flats, self._reduction(segment, largest_shard))
        self._attach_units()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self.gradients.close)
        self._close = weakref.finalize(self, self._cleanup.close)
        self._close.atexit = False
        _living.add(self)

    @property
    def closed(self) -> bool:
        return not self._close.alive

    def check_open(self) -> None:
        if self.closed:
            raise UsageError("This engine was destroyed, or its model was initialized again. Use the newer engine.")

    def on_close(self, action: Callable[[], object]) -> None:
        """`action` must not refer to this object, since it also runs when this object is deleted."""
        self._cleanup.callback(action)

    def close(self) -> None:
        """Stop taking gradients. Weights that are whole anyway become ordinary; others go on being gathered on use."""
        self._close()
        if not self.placement.partitioned:
            for slot in self.slots.values():
                if (param := slot.param) is not None and slot.flat.shown:
                    values = slot.flat.shown.views[slot.index]
                    slot.vacate()
                    point_at(param, values, slot.plain_class)

    def synchronize(self, doing: str, value: Any = None, *, gradients: bool = False) -> list[Any]:
        """Meet the other ranks with `value`. Afterwards the masters hold every edit, and with `gradients`, the totals
        hold every gradient."""
        self.check_open()
        calls.release_stranded()
        if gradients:
            self.gradients.ask_for_all()
        strays = [name for name, param in self.module.named_parameters() if id(param) not in self._known]
        reports = edits.synchronize(self.flats, doing, (strays[:5], value))
        if strays := next((names for names, _ in reports if names), []):
            raise UsageError(
                f"{', '.join(strays)} joined the model after initialize(), and would drift apart between ranks. "
                "Add parameters first, or call initialize() again. load_state_dict(assign=True) also does this."
            )
        return [value for _, value in reports]

    def unsharded_state(self) -> Iterator[tuple[str, Tensor]]:
        """Parameters that this engine leaves whole: quantised ones, and frozen ones shared with an earlier engine."""
        return ((name, param) for name, param in self.module.named_parameters() if name not in self.slots)

    def _take_over(self, plans: list[FlatPlan]) -> list[FlatPlan]:
        """Retire earlier engines of this model. Frozen weights shared with another model's engine stay with that."""
        mine = {slot for plan in plans for _, param in plan.params if (slot := slot_of(param))}
        edits.synchronize({slot.flat for slot in mine}, "initializing an engine")
        calls.release_stranded()
        borrowed: set[Slot] = set()
        for earlier in [model for model in _living if not model.closed]:
            theirs = {slot for slot in earlier.slots.values() if slot.param is not None}
            if theirs and (theirs <= mine or earlier.module is self.module):
                earlier._close()
            else:
                borrowed |= theirs & mine
        for plan in plans:
            if plan.trainable and (names := [name for name, param in plan.params if slot_of(param) in borrowed]):
                raise UsageError(
                    f"{names[0]} is trainable and belongs to another engine too. Call destroy() on that engine, "
                    "or put both models in one module and initialize that."
                )
            plan.params = [(name, param) for name, param in plan.params if slot_of(param) not in borrowed]
            for _, param in plan.params:
                raw_grad.__set__(param, None)
        return [plan for plan in plans if plan.params]

    def _open_shared_memory(self, plans: list[FlatPlan]) -> tuple[shared.Segment | None, int]:
        """Shared weights need no gathering. Settings that choose how weights travel or where they rest rule it out."""
        world, placement = self.world, self.placement
        travels = placement.node or placement.quantized_frozen or self.settings.zero.quantized_gradients
        suits = placement.shards.size == world.size and not travels and not isinstance(placement.weights_place, Disk)
        with world.failing_together("choosing the transport"):
            suits = shared.can_share(world) and suits and bool(plans)
        if not all(world.exchange("choosing the transport", suits)):
            return None, 0
        layouts = [Layout([param.numel() for _, param in plan.params], world.size) for plan in plans]
        largest_shard = max(layout.shard_numel for layout in layouts)
        weights = (layout.numel * plan.dtype.itemsize for layout, plan in zip(layouts, plans, strict=True))
        nbytes = sum(map(shared.whole_pages, weights)) + reduce.ThroughSharedMemory.bytes_needed(
            world.size, largest_shard
        )
        return shared.open_segment(world, nbytes), largest_shard

    def _claim_places(self, plans: list[FlatPlan], trains: bool) -> list[Place]:
        """Where each master goes. Disk room is claimed now, so that a lack of it shows before any weight has moved."""
        placement, homes = self.placement, master_homes(plans, self.settings, trains)
        places = {
            Home.DEVICE: placement.on_device,
            Home.OFFLOAD_PARAM: placement.weights_place,
            Home.OFFLOAD_OPTIMIZER: placement.optimizer_place,
        }
        placement.reserve(
            (places[holding.home], holding.nbytes)
            for plan, home in zip(plans, homes, strict=True)
            for holding in holdings(plan, home, self.settings, placement.shards.size, trains)
        )
        return [places[home] for home in homes]

    def _share_buffers(self) -> None:
        moved: dict[Tensor, Tensor] = {}
        for module in self.module.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if buffer not in moved and not buffer.is_meta and buffer.layout == torch.strided:
                    with torch_private.unobserved():
                        moved[buffer] = buffer.to(self.world.device)
                        values = moved[buffer].clone(memory_format=torch.contiguous_format)
                        self.world.group("gather").broadcast(values, 0)()
                        if not torch.equal(values, moved[buffer]):
                            moved[buffer].copy_(values)
                setattr(module, name, moved.get(buffer, buffer))
        self.world.exchange("initializing an engine")

    def _reduction(self, segment: shared.Segment | None, largest_shard: int) -> Reduction:
        world, settings, shards = self.world, self.settings, self.placement.shards.size
        group = world.group("reduce", shards)
        reducer: reduce.Reducer
        if segment:
            reducer = reduce.ThroughSharedMemory(group, world.agreement, segment, largest_shard)
        elif settings.zero.quantized_gradients and shards > 1:
            reducer = self._in_two_hops(shards)
        else:
            reducer = (
                reduce.AllToAll(group) if group.is_gloo else reduce.ReduceScatter(group, settings.communication_dtype)
            )
        replicas = self.placement.replicas
        replica_sum: reduce.ReplicaSum = reduce.AllReduce(replicas)
        if settings.zero.quantized_gradients:
            replica_sum = reduce.QuantizedAllReduce(replicas, self._in_two_hops(replicas.size, stride=shards))
        return Reduction(
            reducer,
            replicas,
            replica_sum,
            self.window,
            bucket=min(settings.zero.reduce_bucket_size, LARGEST_BUCKET),
            once_per_step=settings.zero.stage < 2,
            needs_scaled_loss=settings.fp16.enabled,
            wire_dtype=settings.communication_dtype,
            rides_with_gathers=any(flat.gatherer for flat in self.flats),
        )

    def _in_two_hops(self, size: int, stride: int = 1) -> reduce.Quantized:
        """qgZ over `size` ranks that lie `stride` apart."""
        world, on_node = self.world, max(self.world.node_size // stride, 1)
        near = size if size % on_node else on_node
        return reduce.Quantized(world.group("reduce", near, stride), world.group("reduce", size // near, near * stride))

    def _attach_units(self) -> None:
        """Only units that have something to gather are hooked. Without any, the model runs as it is."""
        for module in self.module.modules():
            hooks.detach(module)
        everything = tuple(_gathered_flats(self._known.values()))
        for plan in self.units:
            needs = {flat: not flat.quantized for flat in _gathered_flats(plan.params)}
            below = everything if plan.parent is None else ()
            if needs or below:
                hooks.attach(plan.module, calls.Unit(plan.name, needs, below))
        if everything:
            hooks.scope_generation(self.module)
            accessors.allow_transforms_in_units()


def _gathered_flats(params: Any) -> dict[Flat, None]:
    return {slot.flat: None for param in params if (slot := slot_of(param)) and slot.flat.gatherer}
