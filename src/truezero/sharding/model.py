"""A model as one engine holds it: its units, its flats and their gradients."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.config import Batch, Settings
from truezero.core.extension import Extension
from truezero.core.flat_param import FlatContext, FlatParam, ParamInfo
from truezero.core.gather_scheduler import GatherLimits, GatherScheduler, Needs
from truezero.core.grad_collector import GradCollector
from truezero.core.runtime import info_of, runtime
from truezero.core.sharded_parameter import raw_grad
from truezero.core.step_state import StepState
from truezero.core.subclasses import inner_tensors
from truezero.core.unit_calls import Unit
from truezero.distributed.mesh import Mesh, SequenceRanks
from truezero.errors import UsageError
from truezero.plan.footprint import memory_footprint
from truezero.plan.placement import mesh_shape
from truezero.plan.shard_plan import CAST_DTYPES, Parts, ShardPlan, is_quantized, make_plan
from truezero.semantics.build import open_context, reserve_disk
from truezero.semantics.gather_on_use import GatherOnUse
from truezero.semantics.install import manage
from truezero.semantics.parts import named_weights, parts_of
from truezero.semantics.quantized import follow_parts, split_all
from truezero.semantics.writes import WriteTracker, writes_of
from truezero.sharding import hooks
from truezero.sharding.aliases import keeping_aliases
from truezero.sharding.buffers import BufferBackup
from truezero.sharding.checks import ACTIVITY, check_model


class ShardedModel:
    """Shards a module in place, and collects its gradients until it is closed. The engine is a thin layer over it."""

    # All that are alive, closed ones too.
    instances: ClassVar[weakref.WeakSet["ShardedModel"]] = weakref.WeakSet()
    # Modules that are evaluated first and trained later. Their evaluating engine must not round the weights for good.
    to_be_trained: ClassVar[weakref.WeakSet[nn.Module]] = weakref.WeakSet()

    def __init__(self, module: nn.Module, settings: Settings, *, trains: bool) -> None:
        """All ranks call this. 16-bit weights get fp32 masters only if the engine `trains`."""
        self.module, self.settings, self.world = module, settings, runtime.connect()
        hooks.collect_outliving()
        check_model(module, settings, self.world)
        sequence = SequenceRanks(settings.sequence_ranks, share_the_loss=settings.sequence_parallel_size > 1)
        self.mesh = runtime.new_mesh(mesh_shape(settings, self.world.size), sequence)
        self.batch = settings.batch(self.world.size)
        self.step_state = StepState(
            self.batch.accumulation, is_managed=settings.managed_gradient_accumulation, trains=trains
        )
        # What the script has set since, in place of the config's values. Checkpoints keep it.
        self.overrides: dict[str, float] = {}
        # Whether any rank had clipped or rescaled a gradient by itself at the last `synchronize`.
        self.script_rescales_gradients = False
        # Whether any rank's extensions had news as the latest update began.
        self.has_news = False
        # While an optimizer steps on gradients that the default limit has clipped: what they were divided by.
        self.default_clip_divisor: float | None = None
        self.is_stage3 = settings.zero.stage == 3
        borrowed = self._take_over()
        parts, leaves = split_all(module, only_managed=not self.is_stage3), runtime.leaf_modules
        has_masters = trains or module in self.to_be_trained
        self.plan = make_plan(
            module, settings, self.world.size, trains=has_masters, leaves=leaves, leave_out=borrowed, parts=parts
        )
        context = _open_tiers(self.plan, self.mesh, trains)
        self.storage = context.storage
        zero = settings.zero
        limits = GatherLimits(zero.max_live_parameters, zero.max_reuse_distance, zero.prefetch_bucket_size)
        self.scheduler = GatherScheduler(runtime.executor, limits if self.is_stage3 else GatherLimits())
        with keeping_aliases(dict(module.named_parameters())):
            self.flats = self._build_flats(context, parts)
        self.infos = {info.name: info for flat in self.flats for info in flat.infos}
        modules = dict(module.named_modules(remove_duplicate=False))
        self.units = {modules[unit.path]: unit for unit in self.plan.units}
        self._known = {id(param): param for param in module.parameters()}
        runtime.all_gather_object(ACTIVITY)
        self._broadcast_buffers()
        self._broadcast_unmanaged()
        self.buffer_backup = BufferBackup(module if trains else nn.Module())
        self.grads = GradCollector(
            self.flats, settings, self.step_state, runtime.executor, runtime.backward, runtime.grad_edits
        )
        for flat in self.flats:
            if flat.is_unsharded:
                writes_of(flat).watch(everything=trains)
        # The engine's features, in the order in which their hooks run.
        self.extensions: list[Extension] = []
        self._hook_units()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self.grads.close)
        self._close = weakref.finalize(self, self._cleanup.close)
        self._close.atexit = False
        ShardedModel.instances.add(self)

    @property
    def closed(self) -> bool:
        return not self._close.alive

    @property
    def recomputes(self) -> bool:
        """Whether transformers' gradient checkpointing is on anywhere in the model."""
        return any(vars(module).get("gradient_checkpointing") is True for module in self.module.modules())

    def set_batch(self, batch: Batch) -> None:
        self.batch = batch
        self.step_state.set_length(batch.accumulation)
        sizes = {"train_batch_size": batch.train_batch_size, "micro_batch_size": batch.micro_batch_size}
        self.overrides |= {name: size for name, size in sizes.items() if name in self.overrides}

    def check_open(self) -> None:
        if self.closed:
            raise UsageError("This engine was destroyed, or its model was initialized again. Use the newer engine.")
        self.step_state.check_intact()

    def before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.step_state.begin_forward()
        self.buffer_backup.before_forward()
        for flat in self.flats:
            if flat.placement.persistent:
                flat.writes.note_pass()
        for extension in self.extensions:
            extension.before_forward(args, kwargs)

    def extend(self, extension: Extension) -> None:
        """Run the hooks of `extension`, after those of the earlier ones, until this model closes."""
        self.on_close(extension.close)
        self.on_close(functools.partial(hooks.unfollow, extension))
        runtime.extensions[extension] = weakref.ref(self)
        self.on_close(functools.partial(runtime.extensions.pop, extension))
        lists: list[list[Any]] = [self.extensions]
        if extension.observes_parameters:
            lists += [self.grads.observers, *(flat.observers for flat in self.flats)]
        for each in lists:
            each.append(extension)
            self.on_close(functools.partial(each.remove, extension))

    def on_close(self, action: Callable[[], object]) -> None:
        """`action` must not refer to this object, since it also runs when this object is deleted."""
        self._cleanup.callback(action)

    def close(self) -> None:
        """Stop taking gradients. Below stage 3 the weights become ordinary. At stage 3 they stay gathered on use."""
        self._close()
        for info in self.infos.values():
            if not info.flat.placement.is_stage3 and (param := info.param) is not None and info.flat.is_unsharded:
                runtime.registry.release(param, info.flat.bound_buffer.views[info.index])

    def synchronize(self, activity: str, value: Any = None, *, gradients: bool = False) -> list[Any]:
        """All-gather `value` and commit the script's writes. With `gradients`, also reduce all that are unreduced."""
        self.check_open()
        runtime.calls.reshard_saved_directly()
        runtime.calls.pinned.clear()
        if gradients:
            self.grads.adopt_provisional()
            self.grads.request_rest(self.grads.flats)
        strays = [name for name, param in self.module.named_parameters() if id(param) not in self._known]
        rescales = any(runtime.grad_edits[flat].was_rescaled for flat in self.grads.flats)
        news = [extension.has_news() for extension in self.extensions if gradients]  # Each may look for its own.
        reports = runtime.executor.synchronize(
            self.flats, activity, (strays[:5], WriteTracker.take_tie(), rescales, any(news), value)
        )
        all_strays, ties, all_rescales, all_news, values = zip(*reports, strict=True)
        self.script_rescales_gradients = any(all_rescales)
        if gradients:
            self.has_news = any(all_news)
        if tie := next(filter(None, ties), None):
            raise UsageError(
                f"{tie}, which would tie the two, but it only got a copy of the values. To tie them, use one "
                "nn.Parameter in both places before initialize(). To copy, use copy_()."
            )
        if strays := next(filter(None, all_strays), []):
            raise UsageError(
                f"{', '.join(strays)} joined the model after initialize(), and would drift apart between ranks. "
                "Add parameters first, or call initialize() again. load_state_dict(assign=True) also does this, and so "
                "does peft when it merges into a quantised base: merge with `truezero export --merge` instead."
            )
        return list(values)

    def unmanaged_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Weights in none of this engine's flats: whole quantised ones, and frozen ones of an earlier engine."""
        others = ((name, param) for name, param in named_weights(self.module) if name not in self.infos)
        return ((name, param) for name, param in others if info_of(param) or not parts_of(param))

    def _take_over(self) -> set[str]:
        """Close earlier engines of this model. Returns the names of frozen weights that stay with another model's."""
        mine = {info: name for name, param in named_weights(self.module) if (info := info_of(param))}
        runtime.executor.synchronize({info.flat for info in mine}, ACTIVITY)
        runtime.calls.reshard_saved_directly()
        borrowed: set[ParamInfo] = set()
        for earlier in [model for model in ShardedModel.instances if not model.closed]:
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

    def _build_flats(self, context: FlatContext, parts: Parts) -> list[FlatParam]:
        params, flats = dict(self.module.named_parameters()), []
        params |= {name: part for of_weight in parts.values() for name, part in of_weight.items()}
        for plan in self.plan.flats:
            for name in plan.shapes:
                raw_grad.__set__(params[name], None)
            flats.append(manage(plan, [params[name] for name in plan.shapes], context, self.scheduler))
        for name in parts:
            follow_parts(params[name])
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
        for param in filter(is_quantized, self.module.parameters()):
            if param.layout == torch.strided:
                self._broadcast(param)

    def _broadcast(self, tensor: Tensor) -> None:
        for inner in (each.data for each in inner_tensors(tensor).values() if not info_of(each)):
            with torch_private.unobserved():
                own = inner.to(self.world.device).contiguous().view(-1).view(torch.uint8)
                self.mesh.all_ranks.broadcast(first := own.clone(), 0)()
                if not torch.equal(first, own):
                    inner.copy_(first.view(inner.dtype).view(inner.shape))

    def _hook_units(self) -> None:
        """Only units that have something to gather are hooked. Without any, the model runs as it is."""
        for module in self.module.modules():
            hooks.detach(module)
        params = dict(named_weights(self.module))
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
