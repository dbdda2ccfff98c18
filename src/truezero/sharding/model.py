"""A model as one engine holds it: its units, its flats and their gradients."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.config import Batch, Settings
from truezero.distributed.mesh import Mesh, SequenceRanks
from truezero.errors import UsageError
from truezero.execution.build import open_context, reserve_disk
from truezero.execution.gather_scheduler import GatherLimits, GatherScheduler, Needs
from truezero.execution.grad_collector import GradCollector
from truezero.execution.runtime import info_of, runtime
from truezero.execution.unit_calls import Unit
from truezero.intercept.gather_on_use import GatherOnUse
from truezero.intercept.install import manage
from truezero.params.accumulation import GradAccumulation
from truezero.params.flat_param import FlatContext, FlatParam, ParamInfo
from truezero.params.sharded_parameter import raw_grad
from truezero.params.subclasses import inner_tensors
from truezero.params.undo import note_interim
from truezero.plan.footprint import memory_footprint
from truezero.plan.placement import mesh_shape
from truezero.plan.shard_plan import CAST_DTYPES, ShardPlan, make_plan
from truezero.sharding import hooks
from truezero.sharding.aliases import following
from truezero.sharding.buffers import BufferBackup
from truezero.sharding.checks import DOING, check_model


class ShardedModel:
    """Shards a module in place, and collects its gradients until it is closed. The engine is a thin layer over it."""

    def __init__(self, module: nn.Module, settings: Settings, *, trains: bool) -> None:
        """All ranks call this. 16-bit weights get fp32 masters only if the engine `trains`."""
        self.module, self.settings, self.world = module, settings, runtime.connect()
        hooks.collect_outliving()
        check_model(module, settings, self.world)
        sequence = SequenceRanks(settings.sequence_ranks, share_the_loss=settings.sequence_parallel_size > 1)
        self.mesh = runtime.new_mesh(mesh_shape(settings, self.world.size), sequence)
        self.batch = settings.batch(self.world.size)
        self.accumulation = GradAccumulation(self.batch.accumulation)
        # What the script has set since, in place of the config's values. Checkpoints keep it.
        self.overrides: dict[str, float] = {}
        # Whether any rank had clipped or rescaled a gradient by itself at the last `synchronize`.
        self.script_rescales_gradients = False
        self.is_stage3 = settings.zero.stage == 3
        borrowed = self._take_over()
        self.plan = make_plan(
            module, settings, self.world.size, trains=trains, leaves=runtime.leaf_modules, leave_out=borrowed
        )
        context = _open_tiers(self.plan, self.mesh, trains)
        self.storage = context.storage
        zero = settings.zero
        limits = GatherLimits(zero.max_live_parameters, zero.max_reuse_distance, zero.prefetch_bucket_size)
        self.scheduler = GatherScheduler(runtime.executor, limits if self.is_stage3 else GatherLimits())
        with following(dict(module.named_parameters())):
            self.flats = self._build_flats(context)
        self.infos = {info.name: info for flat in self.flats for info in flat.infos}
        modules = dict(module.named_modules(remove_duplicate=False))
        self.units = {modules[unit.path]: unit for unit in self.plan.units}
        self._known = {id(param): param for param in module.parameters()}
        runtime.all_gather_object(DOING)
        self._broadcast_buffers()
        self._broadcast_unmanaged()
        self.buffer_backup = BufferBackup(module if trains else nn.Module())
        self.grads = GradCollector(self.flats, settings, self.accumulation)
        for flat in self.flats:
            if flat.is_unsharded:
                flat.watch(everything=trains)
        self.accumulation.is_first_step = trains
        # Why the weights are in no defined state: an update has raised halfway.
        self.failure: str | None = None
        # Each gives further figures for the monitor. All ranks call them in step.
        self.reporters: list[Callable[[], dict[str, float]]] = []
        self._hook_units()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self.grads.close)
        self._close = weakref.finalize(self, self._cleanup.close)
        self._close.atexit = False
        runtime.models.add(self)

    @property
    def closed(self) -> bool:
        return not self._close.alive

    def set_batch(self, batch: Batch) -> None:
        self.batch, self.accumulation.length = batch, batch.accumulation
        sizes = {"train_batch_size": batch.train_batch_size, "micro_batch_size": batch.micro_batch_size}
        self.overrides |= {name: size for name, size in sizes.items() if name in self.overrides}

    def check_open(self) -> None:
        if self.closed:
            raise UsageError("This engine was destroyed, or its model was initialized again. Use the newer engine.")
        self.check_intact()

    def check_intact(self) -> None:
        if self.failure:
            raise UsageError(
                f"An update was left half done, because {self.failure}. The engine will not compute, step or save with "
                "these weights. Load a checkpoint, or start again."
            )

    def before_forward(self) -> None:
        self.check_intact()
        self.accumulation.forward_passes += 1
        self.buffer_backup.before_forward()
        for flat in self.flats:
            note_interim(flat)

    def on_close(self, action: Callable[[], object]) -> None:
        """`action` must not refer to this object, since it also runs when this object is deleted."""
        self._cleanup.callback(action)

    def close(self) -> None:
        """Stop taking gradients. Below stage 3 the weights become ordinary. At stage 3 they stay gathered on use."""
        self._close()
        for info in self.infos.values():
            if not info.flat.placement.is_stage3 and (param := info.param) is not None and info.flat.is_unsharded:
                runtime.registry.release(param, info.flat.bound_buffer.views[info.index])

    def synchronize(self, doing: str, value: Any = None, *, gradients: bool = False) -> list[Any]:
        """All-gather `value` and commit the script's writes. With `gradients`, also reduce all that are unreduced."""
        self.check_open()
        runtime.calls.reshard_saved_directly()
        runtime.calls.pinned.clear()
        if gradients:
            self.grads.adopt_provisional()
            self.grads.request_all()
        strays = [name for name, param in self.module.named_parameters() if id(param) not in self._known]
        rescales = any(runtime.grad_edits[flat].was_rescaled for flat in self.grads.flats)
        reports = runtime.executor.synchronize(self.flats, doing, (strays[:5], self._new_tie(), rescales, value))
        all_strays, ties, all_rescales, values = zip(*reports, strict=True)
        self.script_rescales_gradients = any(all_rescales)
        if tie := next(filter(None, ties), None):
            raise UsageError(
                f"{tie}, which would tie the two, but it only got a copy of the values. To tie them, use one "
                "nn.Parameter in both places before initialize(). To copy, use copy_()."
            )
        if strays := next(filter(None, all_strays), []):
            raise UsageError(
                f"{', '.join(strays)} joined the model after initialize(), and would drift apart between ranks. "
                "Add parameters first, or call initialize() again. load_state_dict(assign=True) also does this."
            )
        return list(values)

    def _new_tie(self) -> str | None:
        """Names a parameter that one process would have sharing memory with another, if either trains. Told once."""
        for info in runtime.registry:
            if info.writes.tied_to:
                (source, assignments), info.writes.tied_to = info.writes.tied_to, None
                trains = any(getattr(each.param, "requires_grad", False) for each in (info, source))
                if trains and source.param is not None and source.writes.assignments == assignments:
                    return f"The .data of {info.name} was set to that of {source.name}"
        return None

    def unmanaged_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Those in none of this engine's flats: quantised ones, and frozen ones shared with an earlier engine."""
        return ((name, param) for name, param in self.module.named_parameters() if name not in self.infos)

    def _take_over(self) -> set[str]:
        """Close earlier engines of this model. Returns the names of frozen weights that stay with another model's."""
        mine = {info: name for name, param in self.module.named_parameters() if (info := info_of(param))}
        runtime.executor.synchronize({info.flat for info in mine}, DOING)
        runtime.calls.reshard_saved_directly()
        borrowed: set[ParamInfo] = set()
        for earlier in [model for model in runtime.models if not model.closed]:
            theirs = {info for info in earlier.infos.values() if info.param is not None}
            if theirs and (theirs <= mine.keys() or earlier.module is self.module):
                earlier._close()
            else:
                borrowed |= theirs & mine.keys()
        for info, name in mine.items():
            if info in borrowed and getattr(info.param, "requires_grad", False):
                raise UsageError(
                    f"{name} is trainable and belongs to another engine too. Call destroy() on that engine, "
                    "or put both models in one module and initialize that."
                )
        return {mine[info] for info in borrowed}

    def _build_flats(self, context: FlatContext) -> list[FlatParam]:
        params, flats = dict(self.module.named_parameters()), []
        for plan in self.plan.flats:
            for name in plan.shapes:
                raw_grad.__set__(params[name], None)
            flats.append(manage(plan, [params[name] for name in plan.shapes], context, self.scheduler))
        return flats

    def _broadcast_buffers(self) -> None:
        moved: dict[Tensor, Tensor] = {}
        for module in self.module.modules():
            dtype = None if torch_private.keeps_running_statistics(module) else self.settings.buffer_dtype
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if buffer not in moved and not buffer.is_meta and buffer.layout == torch.strided:
                    with torch_private.unobserved():
                        moved[buffer] = buffer.to(self.world.device, dtype if buffer.dtype in CAST_DTYPES else None)
                    self._broadcast(moved[buffer])
                setattr(module, name, moved.get(buffer, buffer))

    def _broadcast_unmanaged(self) -> None:
        for _, param in self.unmanaged_parameters():
            if not info_of(param) and param.layout == torch.strided:
                self._broadcast(param)

    def _broadcast(self, tensor: Tensor) -> None:
        for inner in inner_tensors(tensor).values():
            with torch_private.unobserved():
                own = inner.to(self.world.device).contiguous().view(-1).view(torch.uint8)
                self.mesh.all_ranks.broadcast(first := own.clone(), 0)()
                if not torch.equal(first, own):
                    inner.copy_(first.view(inner.dtype).view(inner.shape))

    def _hook_units(self) -> None:
        """Only units that have something to gather are hooked. Without any, the model runs as it is."""
        for module in self.module.modules():
            hooks.detach(module)
        params = dict(self.module.named_parameters())
        everything = tuple(_needs(params.values()))
        for module, plan in self.units.items():
            needs, below = _needs(params[name] for name in plan.uses), everything if plan.parent is None else ()
            if needs or below:
                hooks.attach(module, Unit(plan.name, needs, below))
        if everything:
            hooks.scope_generation(self.module)
            hooks.outlive(self.module)


def _open_tiers(plan: ShardPlan, mesh: Mesh, trains: bool) -> FlatContext:
    """Disk room is claimed now, so that a lack of it shows before any weight has moved."""
    placements = [flat.placement for flat in plan.flats]
    specs = (spec for each in placements for spec in (each.master_tier, each.optimizer_tier, each.cache_tier))
    context = open_context(mesh, specs, GatherOnUse)
    wanted = (each for flat in plan.flats for each in memory_footprint(flat, plan.mesh_shape, trains=trains))
    reserve_disk(context.storage, ((context.storage.tiers.get(each.tier), each.nbytes) for each in wanted))
    return context


def _needs(params: Iterable[nn.Parameter]) -> Needs:
    flats = (info.flat for param in params if (info := info_of(param)))
    return {flat: flat.pass_precision for flat in flats if not flat.placement.persistent}
