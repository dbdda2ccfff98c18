"""`FlatParam`, the parameters that share one all-gather and one reduce-scatter, and `ParamInfo`, one of them."""

import dataclasses
import enum
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.all_gather import choose_all_gathers, pass_precision
from truezero.core.grad_shard import GradShard
from truezero.core.master import MasterShard
from truezero.core.observer import Observer
from truezero.core.sharded_parameter import ShardedParameter, bind, new_placeholder, unbind
from truezero.core.storage import Storage, fetch
from truezero.core.unsharded import Precision, UnshardedBuffer
from truezero.device_memory import new_buffer
from truezero.distributed.mesh import Mesh
from truezero.distributed.transfer import Transfer
from truezero.plan.shard_plan import FlatPlan


class FlatState(enum.Enum):
    """
    SHARDED --start_all_gather--> GATHERING --wait--> CACHED --unshard--> UNSHARDED
       ^                                               | ^                    |
       +------------------drop_buffer------------------+ +------reshard-------+
    """

    # Only the master shard exists.
    SHARDED = enum.auto()
    GATHERING = enum.auto()
    # The unsharded buffer is ready, but the parameters do not point at it.
    CACHED = enum.auto()
    # The parameters are ordinary ones, and view the buffer. A persistent flat never leaves this state.
    UNSHARDED = enum.auto()
    # Every parameter has been deleted, or has moved to another flat.
    FREED = enum.auto()


class Writes(Protocol):
    """All that the core knows of a script's writes to one flat. `WriteTracker` implements it."""

    def find(self) -> set[int]:
        """The indexes of the parameters that this rank has written to since the last commit."""

    def commit(self) -> None:
        """Carry every rank's writes into the masters, or undo them and raise. All ranks call this in step."""

    @property
    def needs_buffer(self) -> bool:
        """Whether the script has an alias of the buffer, or a commit is about to read it."""

    def watch(self) -> None:
        """The parameters have just been unsharded."""

    def undo_rebinding(self) -> None:
        """The parameters are about to be resharded, and must view the buffer."""

    def forget_buffer(self) -> None:
        """The buffer is dropped or replaced."""

    def note_pass(self) -> None:
        """A pass uses a persistent flat, whose writes are committed only at the step."""

    def after_rewrite(self, infos: Sequence["ParamInfo"]) -> None:
        """The masters of `infos` have changed, and the buffer, if one is left, equals them."""

    def accept_version(self, info: "ParamInfo") -> None:
        """The engine itself has raised the parameter's version."""


@dataclass(frozen=True)
class FlatContext:
    """What the flats of one engine share."""

    mesh: Mesh
    storage: Storage
    # Mixed into the class of a parameter while it is sharded.
    sharded_mixin: type[ShardedParameter]
    # The registry's table from the storage of a gathered weight to its parameter. Flats keep it current.
    bound_views: dict[int, "ParamInfo"]
    track_writes: Callable[["FlatParam"], Writes]


class FlatParam:
    """Owns the master shard of some parameters, and the unsharded buffer that is gathered from it.

    The `GatherScheduler` decides when to gather, unshard and reshard, and the `Executor` starts the all-gathers that
    the ranks have agreed on. Only the methods below write its fields.
    """

    def __init__(
        self, number: int, plan: FlatPlan, params: Sequence[nn.Parameter], values: Tensor, context: FlatContext
    ) -> None:
        """`values` has the master's dtype. It is this rank's shard or, for a persistent flat, all the weights."""
        # Names the flat alike on all ranks.
        self.number = number
        self.plan, self.context, self.mesh = plan, context, context.mesh
        self.name, self.placement, self.layout = plan.unit_name, plan.placement, plan.layout(self.mesh.shape)
        self.dtype, self.device = self.placement.dtype, context.storage.device
        self.shard_group = self.mesh.group(self.placement.shard_axes)
        self.replica_group = self.mesh.group(self.placement.replica_axes, "reduce")
        self.pass_precision = pass_precision(self.placement)
        self.infos = [ParamInfo(self, index, name, params[index]) for index, name in enumerate(plan.shapes)]
        self.observers: list[Observer[ParamInfo]] = []
        # Called whenever the parameters have been pointed at the buffer, or away from it.
        self.after_binding: list[Callable[[], None]] = []
        self.writes = context.track_writes(self)
        self.state = FlatState.SHARDED
        self.buffer: UnshardedBuffer | None = None
        # The all-gather that this rank has asked the others for.
        self.requested: Precision | None = None
        # Calls of `unshard` that no `reshard` has matched yet, and open `GatheredParameters` blocks.
        self.users = self.open_blocks = 0
        self._all_gathers = choose_all_gathers(self.placement, self.layout, self.mesh, context.storage)
        self._cache_droppers = [strategy.drop_cache for strategy in self._all_gathers.values()]
        self._grad: GradShard | None = None
        if self.placement.persistent:
            self.buffer = self._new_buffer(Precision.EXACT, values.to(self.dtype))
            values = values[self.layout.shard(self.shard_group.index)]
        self.master = MasterShard(values, self.placement, context.storage)
        if self.placement.persistent:
            self.state = FlatState.CACHED
            self.unshard()
        else:
            self._unbind()

    # What the flat has just now.

    @property
    def is_unsharded(self) -> bool:
        return self.state is FlatState.UNSHARDED

    @property
    def current_buffer(self) -> UnshardedBuffer | None:
        """The buffer, unless the master has been written since it was gathered."""
        return self.buffer if self.buffer and self.buffer.version == self.master.version else None

    @property
    def bound_buffer(self) -> UnshardedBuffer:
        self._expect(FlatState.UNSHARDED)
        assert self.buffer is not None
        return self.buffer

    def has(self, precision: Precision) -> bool:
        """Whether a current buffer of this precision exists or is in flight. An exact one in use counts too."""
        buffer = self.current_buffer
        return buffer is not None and (buffer.precision == precision or (buffer.precision > precision and self.in_use))

    @property
    def in_use(self) -> bool:
        """Whether anything outside the flat can still reach the buffer."""
        return self.buffer is not None and (self.users > 0 or self.writes.needs_buffer)

    def is_aliased(self, index: int) -> bool:
        """Whether a tensor other than the parameter itself views its part of the buffer."""
        assert self.buffer is not None
        return torch_private.other_users_of_storage(self.buffer.views[index]) > self.is_unsharded

    # Gathering. All ranks call `start_all_gather` and `refresh_buffer` together. The rest is each rank's own affair.

    def set_requested(self, precision: Precision | None) -> None:
        self.requested = precision
        if precision is not None and self.context.storage.disks:
            self.master.prefetch_for_all_gather()

    def start_all_gather(self, precision: Precision) -> Transfer | None:
        """Launch the all-gather. Returns None if this rank keeps the buffer, or else a transfer to finish."""
        buffer = self._new_buffer(precision)
        transfer = self._fill(buffer)
        is_wanted = self.requested == precision
        if is_wanted:
            self.requested = None
        if not is_wanted or self.has(precision):
            return transfer
        if self.is_unsharded:  # The script asks for exact weights while a pass computes with quantised ones.
            buffer.wait()
            self._forget_views()
            self.writes.forget_buffer()
            self.buffer = buffer
            self._bind()
        else:
            self.drop_buffer()
            self.buffer, self.state = buffer, FlatState.GATHERING
        return None

    def refresh_buffer(self, precision: Precision, *, in_place: bool) -> Transfer:
        """Gather a new version into the buffer that the script can see. Without `in_place`, only help the others."""
        buffer = self.buffer if in_place else self._new_buffer(precision)
        assert buffer is not None
        buffer.wait()
        return self._fill(buffer)

    def wait(self) -> None:
        if self.buffer:
            self.buffer.wait()
        if self.state is FlatState.GATHERING:
            self.state = FlatState.CACHED

    def unshard(self) -> None:
        self._expect(FlatState.CACHED, FlatState.UNSHARDED)
        self.users += 1
        if not self.is_unsharded:
            self.state = FlatState.UNSHARDED
            self._bind()

    def reshard(self) -> None:
        """Undo one `unshard`. After the last, the buffer stays until `drop_buffer`."""
        self._expect(FlatState.UNSHARDED)
        self.users -= 1
        if not self.users:
            for observer in self.observers:
                observer.weights_in_use(self.infos)
            self.writes.undo_rebinding()
            self._unbind()
            self._forget_views()
            self.state = FlatState.CACHED

    def drop_buffer(self) -> None:
        """The memory goes back to the allocator once no view of it is left."""
        self.wait()
        self._expect(FlatState.SHARDED, FlatState.CACHED)
        self.writes.forget_buffer()
        self.buffer, self.state = None, FlatState.SHARDED

    def drop_caches(self) -> None:
        """Free all that the next all-gather can make again. All ranks call this, once writes are committed."""
        self.master.drop_cache()
        for drop in self._cache_droppers:
            drop()

    def add_cache(self, drop: Callable[[], None]) -> None:
        self._cache_droppers.append(drop)

    def _new_buffer(self, precision: Precision, data: Tensor | None = None) -> UnshardedBuffer:
        data = new_buffer(self.layout.numel, self.dtype, self.device) if data is None else data
        return UnshardedBuffer(data, self.layout, list(self.plan.shapes.values()), precision)

    def _fill(self, buffer: UnshardedBuffer) -> Transfer:
        transfer = Transfer(self._all_gathers[buffer.precision].steps(self.master, buffer.data))
        buffer.transfer, buffer.version = transfer, self.master.version
        return transfer

    def _expect(self, *states: FlatState) -> None:
        if self.state not in states:
            raise AssertionError(f"The flat of {self.name} is {self.state.name}, not {[s.name for s in states]}.")

    # What the parameters point at.

    def _bind(self) -> None:
        assert self.current_buffer is not None, "parameters must never view a stale buffer"
        with torch_private.unprofiled():  # A placeholder raises when it is asked for its address.
            for info, view in zip(self.infos, self.current_buffer.make_views(), strict=True):
                if (param := info.param) is not None:
                    bind(param, view)
                    self.context.bound_views[torch_private.storage_id(view)] = info
        for callback in self.after_binding:
            callback()
        self.writes.watch()
        for observer in self.observers:
            observer.weights_in_use(self.infos)

    def _unbind(self) -> None:
        with torch_private.unprofiled():
            for info in self.infos:
                if (param := info.param) is not None:
                    unbind(param, info.placeholder, self.context.sharded_mixin)
        for callback in self.after_binding:
            callback()

    def _forget_views(self) -> None:
        for view in self.buffer.views if self.buffer else ():
            self.context.bound_views.pop(torch_private.storage_id(view), None)

    def restore_moved_views(self) -> None:
        """Bring back, with its values, each view whose storage has left the buffer.

        `share_memory_` moves a storage, and sending a tensor to another process calls it.
        """
        if (buffer := self.buffer) is None or not buffer.data.is_cpu:
            return
        start, bound_views = buffer.data.data_ptr(), self.context.bound_views
        for index, moved in enumerate(buffer.views):
            if moved.data_ptr() != start + self.layout.offsets[index] * self.dtype.itemsize and moved.numel():
                with torch_private.unobserved():
                    buffer.views[index] = buffer.new_view(index).copy_(moved)
                if bound_views.pop(torch_private.storage_id(moved), None):
                    bound_views[torch_private.storage_id(buffer.views[index])] = self.infos[index]

    # The gradient, which exists while an engine owns the flat.

    @property
    def takes_grads(self) -> bool:
        return self._grad is not None

    @property
    def grad(self) -> GradShard:
        assert self._grad is not None, f"no engine collects the gradients of {self.name}"
        return self._grad

    @property
    def is_in_first_step(self) -> bool:
        """Whether an engine trains it that has not updated yet."""
        return self._grad is not None and self._grad.step_state.is_first_step

    def set_grad(self, grad: GradShard | None) -> None:
        self._grad = grad

    # Rare changes.

    def count_open_block(self, change: int) -> None:
        self.open_blocks += change

    def widen_master(self) -> None:
        """Give an fp32 master to 16-bit weights that were frozen at the start."""
        if self.master.dtype.is_floating_point and self.master.dtype.itemsize < 4 and not self.placement.narrow_master:
            self.master.convert(torch.float32, self.context.storage.tiers[self.placement.optimizer_tier])

    def cast(self, dtype: torch.dtype) -> None:
        """Change the dtype of computation. The master keeps its bits, unless the weights are all frozen."""
        self._expect(FlatState.SHARDED)
        trainable = any(getattr(info.param, "requires_grad", False) for info in self.infos)
        master_dtype = torch.promote_types(self.master.dtype, dtype) if trainable else dtype
        if master_dtype != self.master.dtype:
            self.master.convert(master_dtype, self.master.tier)
        self.dtype, self.placement = dtype, dataclasses.replace(self.placement, dtype=dtype, master_dtype=master_dtype)
        self.plan = dataclasses.replace(self.plan, placement=self.placement)
        self.drop_caches()
        for info in self.infos:
            vars(info).pop("placeholder", None)
        self._unbind()

    def free(self) -> None:
        self._forget_views()
        self.master.free()
        self.drop_caches()
        self.buffer, self.state = None, FlatState.FREED
        self.writes.forget_buffer()


class TensorSpec(NamedTuple):
    """A tensor of optimizer state as one process would have it, and where it lies. All ranks know this."""

    shape: torch.Size
    dtype: torch.dtype
    # Cut like the weight. If not, it is whole at the index `owner` of the shard group.
    is_cut: bool
    owner: int
    # A step counter stays on the host.
    on_host: bool
    # Rises when the optimizer replaces the tensor, and not when it changes it in place.
    serial: int


@dataclass
class OptimizerState:
    """One parameter's optimizer state, as this rank keeps it."""

    # This rank's share. Tensors in it may be offloaded: `fetch` them.
    values: dict[str, Any] = field(default_factory=dict)
    specs: dict[str, TensorSpec] = field(default_factory=dict)


class ParamInfo:
    """One parameter's place in a flat. It lives as long as the parameter, with or without an engine."""

    def __init__(self, flat: FlatParam, index: int, name: str, param: nn.Parameter) -> None:
        self.flat, self.index, self.name, self.shape = flat, index, name, flat.plan.shapes[name]
        # Sorts parameters alike on all ranks.
        self.order = flat.number, index
        self.piece = flat.layout.piece(index, flat.shard_group.index)
        self.state = OptimizerState()
        # Whether an optimizer has ever changed it. If so it is saved, frozen or not.
        self.was_trained = False
        # Whether the script has moved its `ds_tensor` to the host.
        self.is_parked = False
        self._param: weakref.ref[nn.Parameter] | None = weakref.ref(param)

    @property
    def param(self) -> nn.Parameter | None:
        """None once the parameter has been deleted, or has left the flat."""
        return self._param() if self._param else None

    def forget_param(self) -> None:
        self._param = None

    @functools.cached_property
    def placeholder(self) -> Tensor:
        """The parameter's data while it is sharded."""
        return new_placeholder(self.name, self.shape, self.flat.dtype, self.flat.device)

    def master_piece(self) -> Tensor:
        """This rank's piece of the master, for reading only."""
        return fetch(self.flat.master.stored)[self.piece.in_shard]
