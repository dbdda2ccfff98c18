"""Loads a checkpoint into an engine: match it to the model, verify every byte that is needed, and only then write."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truezero import generators, torch_private
from truezero.checkpoint import folder, live, resume, writer
from truezero.checkpoint.contents import GRADIENT, INNER, WEIGHT, Checkpoint, TensorInfo, rank_key
from truezero.checkpoint.export import ModelView
from truezero.checkpoint.formats import open_tag
from truezero.checkpoint.load_optimizer import OptimizerLoad
from truezero.checkpoint.together import gathered, on_first_rank, together
from truezero.core.flat_param import ParamInfo
from truezero.core.rewrite import rewrite
from truezero.core.runtime import info_of, runtime
from truezero.core.step_state import SavedStep, StepStatus
from truezero.core.subclasses import inner_tensors, is_wrapper
from truezero.data import DistributedLoader
from truezero.errors import CheckpointError
from truezero.log import warn
from truezero.semantics.writes import writes_of

ACTIVITY = "loading a checkpoint"


CustomLoad = Callable[..., object]


@dataclass(frozen=True)
class Options:
    strict: bool
    optimizer: bool
    scheduler: bool
    module_only: bool


def load(
    engine: live.Engine, root: Any, tag: Any, options: Options, custom: CustomLoad | None = None
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    prepare(engine, options)
    path = _find(root, tag)
    if path is None:
        warn(f"Nothing was loaded, because {root} holds no checkpoint.")
        return None, None
    return str(path), load_from(engine, lambda: open_tag(path), options, custom)


def prepare(engine: live.Engine, options: Options) -> None:
    """All ranks call this inside a transaction, before they look for a checkpoint."""
    with engine._sharded.step_state.despite_failure():
        everyone = live.synchronize(engine._sharded, ACTIVITY, options)
    if any(other != options for other in everyone):
        raise CheckpointError("The ranks passed different options to load_checkpoint. Pass the same on all.")
    writer.finish_background_save()


def load_from(
    engine: live.Engine, open_checkpoint: Callable[[], Checkpoint], options: Options, custom: CustomLoad | None = None
) -> dict[str, Any]:
    """Returns the client state."""
    inventory = live.Inventory(engine._sharded)
    with together(ACTIVITY, open_checkpoint) as checkpoint, torch_private.unobserved():
        if len(set(gathered(ACTIVITY, lambda: checkpoint.identity))) > 1:
            place = checkpoint.folder
            raise CheckpointError(f"The ranks see different checkpoints at {place}. Copy the same one to every node.")
        plan = together(ACTIVITY, lambda: _Load(engine, inventory, checkpoint, options, is_custom=bool(custom)))
        together(ACTIVITY, plan.verify)
        plan.apply(custom)
    return plan.client_state


def _find(root: Any, tag: Any) -> Path | None:
    """The folder to load. Only rank 0 reads `latest`, so another job's save cannot send ranks to different tags."""
    own = together(ACTIVITY, lambda: folder.checked_root(root))
    if len(set(gathered(ACTIVITY, lambda: None if tag is None else str(tag)))) > 1:
        raise CheckpointError("The ranks passed different tags to load_checkpoint. Pass the same on all.")

    def look() -> Path | None:
        folder.refuse_unexpanded(own)
        path = folder.find(own, tag)
        return None if path is None else path.relative_to(own)

    relative = on_first_rank(ACTIVITY, look)
    return None if relative is None else own / relative


class _Load:
    def __init__(
        self,
        engine: live.Engine,
        inventory: live.Inventory,
        checkpoint: Checkpoint,
        options: Options,
        *,
        is_custom: bool,
    ):
        """Decides what goes where, and refuses a checkpoint that does not fit. Changes nothing.

        With `is_custom` the script's own function loads the model, so what does not fit is left to it.
        """
        self.is_custom = is_custom
        self._untouched: set[ParamInfo] = set()
        self.engine, self.inventory, self.checkpoint, self.options = engine, inventory, checkpoint, options
        self.world, self.run = engine._sharded.world, checkpoint.run
        self.same_ranks = checkpoint.ranks == self.world.size
        self._keys = checkpoint.model_keys()
        if not is_custom:
            self._check_names()
        matched = [(entry, key) for entry in inventory.weights + inventory.buffers if (key := self._key_of(entry))]
        matched.sort(key=lambda pair: live.order_of(pair[0].tensor))
        self.sharded = {entry.info: key for entry, key in matched if entry.info}
        unmanaged = [(entry, key) for entry, key in matched if not entry.info and not is_custom]
        targets = [pair for entry, key in unmanaged for pair in self._targets(entry, key)]
        self.whole = [(tensor, key) for tensor, key in targets if not info_of(tensor)]
        names = {info: key.removeprefix(WEIGHT) for info, key in self.sharded.items()}
        self.sharded |= {info: key for tensor, key in targets if (info := info_of(tensor))}
        self.optimizer: OptimizerLoad | None = None
        self.gradients: dict[ParamInfo, str] = {}
        self.is_resume = options.optimizer and not options.module_only
        self.overrides = self.run.overrides if self.is_resume and engine._optimizer.optimizer is not None else {}
        batch = resume.resumed_batch(engine._sharded, self.overrides)
        self.keeps_accumulation = self.run.accumulation == batch.accumulation
        if self.is_resume and engine._optimizer.optimizer is not None:
            self.optimizer = OptimizerLoad(engine._optimizer, checkpoint, names)
        self._match_gradients(names)
        self.loads_schedule = options.scheduler and not options.module_only and self._schedule_fits()
        self.client_state = checkpoint.client_state(self.world.rank if self.same_ranks else 0)
        # Ranks that pass the same batch stand for one process, also if they did not when they saved.
        rank, group = self.world.rank, engine._sharded.mesh.sequence
        drawing = rank if group.share_the_loss else rank - rank % group.size
        self.random_state = checkpoint.random_state(drawing) if self.same_ranks else None

    def _check_names(self) -> None:
        inventory, excluded = self.inventory, set(self.run.excluded)
        saved = self._keys.keys() | self.run.extra_state.keys()
        entries = inventory.weights + inventory.buffers
        absent = [entry for entry in entries if saved.isdisjoint(entry.names) and excluded.isdisjoint(entry.names)]
        missing = [entry.name for entry in absent] + [name for name in inventory.with_extra_state if name not in saved]
        present = {name for entry in entries + inventory.scales for name in entry.names} | inventory.extra_state.keys()
        unexpected = sorted(saved - present)
        nothing_fits = bool(inventory.weights) and all(saved.isdisjoint(entry.names) for entry in inventory.weights)
        if (missing or unexpected) and (self.options.strict or nothing_fits):
            raise CheckpointError(
                f"{self.checkpoint.folder} does not match the model."
                + (f" It lacks {_some(missing)}." if missing else "")
                + (f" The model has no {_some(unexpected)}." if unexpected else "")
                + " Build the model as it was saved"
                + ("." if nothing_fits else ", or pass load_module_strict=False to load what does match.")
            )
        if untrained := [entry.name for entry in absent if entry.tensor.requires_grad]:
            warn(f"{self.checkpoint.folder} lacks {_some(untrained)}, which keep their present values.")

    def _key_of(self, entry: live.Entry) -> str | None:
        keys = list(dict.fromkeys(self._keys[name] for name in entry.names if name in self._keys))
        if not keys:
            return None
        if self.is_custom:
            return keys[0] if self.checkpoint.tensors[keys[0]].shape == tuple(entry.tensor.shape) else None
        if len(keys) > 1 and not all(self._equal(keys[0], other) for other in keys[1:]):
            raise CheckpointError(
                f"The model ties {_some(entry.names)}, but they differ in {self.checkpoint.folder}. Untie them."
            )
        own = rank_key(self.world.rank, keys[0])
        key = own if self.same_ranks and own in self.checkpoint.tensors else keys[0]
        tensor_info, tensor = self.checkpoint.tensors[key], entry.tensor
        if tensor_info.shape != tuple(tensor.shape):
            raise CheckpointError(
                f"{entry.name} has the shape {list(tensor_info.shape)} in {self.checkpoint.folder}, but "
                f"{list(tensor.shape)} in the model. Build the model as it was saved."
            )
        if tensor_info.dtype != tensor.dtype and not (
            tensor_info.dtype.is_floating_point and tensor.is_floating_point()
        ):
            raise CheckpointError(
                f"{entry.name} is {tensor_info.dtype} in {self.checkpoint.folder}, but {tensor.dtype} in the model. "
                "Build the model as it was saved."
            )
        return key

    def _targets(self, entry: live.Entry, key: str) -> Iterator[tuple[Tensor, str]]:
        """The plain tensors to fill for an unmanaged one, each with its key."""
        if not is_wrapper(entry.tensor):
            yield entry.tensor, key
            return
        name = key.split("/", 2 if key.startswith("rank") else 1)[-1]
        for path, inner in inner_tensors(entry.tensor).items():
            shared, tensors = f"{INNER}{name}/{path}", self.checkpoint.tensors
            own = rank_key(self.world.rank, shared)
            if tensors.get(shared) != TensorInfo(tuple(inner.shape), inner.dtype):
                raise CheckpointError(
                    f"{entry.name} is a {type(entry.tensor).__name__} in the model, but not such a one in "
                    f"{self.checkpoint.folder}. Load the checkpoint first, and quantise the model afterwards."
                )
            yield inner, own if self.same_ranks and own in tensors else shared

    def _equal(self, key: str, other: str) -> bool:
        tensor_info, read = self.checkpoint.tensors[key], self.checkpoint.read
        spans = ((start, min(start + (1 << 22), tensor_info.numel)) for start in range(0, tensor_info.numel, 1 << 22))
        same_kind = tensor_info == self.checkpoint.tensors[other]
        return same_kind and all(torch.equal(read(key, *span), read(other, *span)) for span in spans)

    def _match_gradients(self, names: dict[ParamInfo, str]) -> None:
        """A save in mid-accumulation holds the gradients so far."""
        saved = {info: GRADIENT + name for info, name in names.items() if GRADIENT + name in self.checkpoint.tensors}
        if saved and self.optimizer and self.keeps_accumulation:
            self.gradients = {info: key for info, key in saved.items() if info.flat.takes_grads}
        elif saved and self.optimizer:
            raise CheckpointError(
                f"{self.checkpoint.folder} was saved part-way through {self.run.accumulation} accumulation steps. The "
                "engine has another count, so the batches of that unfinished update would be lost. Load it with the "
                "saved count and call set_train_batch_size after the next update, or pass load_optimizer_states=False."
            )
        elif saved:
            self.keeps_accumulation = False

    def _schedule_fits(self) -> bool:
        scheduler, saved = self.engine.lr_scheduler, self.run.scheduler
        if scheduler is None:
            return False
        if saved is None:
            warn(f"{self.checkpoint.folder} holds no learning rate schedule, so the engine's stays where it is.")
            return False
        kind, own = self.run.scheduler_kind, scheduler.state_dict()
        unrelated = isinstance(own, dict) and isinstance(saved, dict) and own and own.keys().isdisjoint(saved)
        if unrelated or kind not in (None, type(scheduler).__name__):
            raise CheckpointError(
                f"{self.checkpoint.folder} holds the state of {kind or 'another schedule'}, but the engine has "
                f"{type(scheduler).__name__}. Pass load_lr_scheduler_states=False to start it afresh. Under Trainer, "
                "add or remove the config's scheduler block, to have the saved run's schedule."
            )
        return True

    def _ranges(self) -> Iterator[tuple[str, int, int]]:
        for info, key in (*self.sharded.items(), *self.gradients.items()):
            yield key, info.piece.in_tensor.start, info.piece.in_tensor.stop
        for tensor, key in self.whole:
            yield key, 0, tensor.numel()
        yield from self.optimizer.ranges() if self.optimizer else ()

    def verify(self) -> None:
        self.checkpoint.check_files(self.world.rank, self.world.size)
        self.checkpoint.verify(list(self._ranges()))
        for entry in self.inventory.scales:
            key = self._keys.get(entry.name)
            if key and not self._has_values_of(entry, key):
                raise CheckpointError(
                    f"{entry.name} differs from that in {self.checkpoint.folder}, and cannot be written. "
                    "Quantise the same base model as when it was saved."
                )

    def _has_values_of(self, entry: live.Entry, key: str) -> bool:
        if (info := entry.info) is None:
            return torch.equal(self.checkpoint.read_whole(key), entry.tensor.cpu())
        span, is_alike = info.piece.in_tensor, self.checkpoint.tensors[key].shape == tuple(info.shape)
        return is_alike and torch.equal(self.checkpoint.read(key, span.start, span.stop), info.master_piece().cpu())

    def apply(self, custom: CustomLoad | None) -> None:
        self._apply_what_may_refuse()
        if custom:
            self._run_custom(custom)
        try:
            self._apply_weights()
            together(ACTIVITY, self._apply_rest)
            for extension in self.engine._sharded.extensions if self.optimizer and self.same_ranks else ():
                extension.load_state_dict(vars(self.run))
            if self.optimizer:
                self.engine._optimizer.after_load()
            loader = self.engine.training_dataloader
            if isinstance(loader, DistributedLoader) and self.run.loader is not None and not self.options.module_only:
                if "micro_batch_size" in self.overrides:
                    loader.set_batch_size(self.engine._sharded.batch.micro_batch_size)
                loader.resume(self.run.loader, self.engine._sharded.step_state.length)  # It communicates.
            self._mend()
        except CheckpointError as error:
            self.engine._sharded.step_state.fail("a load failed halfway")
            raise CheckpointError(
                f"{error} This happened after the files had been verified, so the engine is partly loaded. "
                "Load a checkpoint again before you train."
            ) from error

    def _run_custom(self, custom: CustomLoad) -> None:
        model, problem = self.engine._sharded, None
        state = together(ACTIVITY, ModelView(self.checkpoint).state_dict) | self.run.extra_state
        before = {info: writes_of(info.flat).activity(info) for info in self.sharded}
        try:
            with torch_private.as_in_a_script():
                custom(src=state, dst=model.module)
        except Exception as error:
            problem = error
        self._untouched = {info for info in self.sharded if writes_of(info.flat).activity(info) == before[info]}
        if reports := [report for report in gathered(ACTIVITY, lambda: problem and repr(problem)) if report]:
            model.step_state.fail("custom_load_fn raised halfway")
            raise CheckpointError(
                f"custom_load_fn raised {reports[0]}, so the engine is partly loaded. Load a checkpoint again."
            ) from problem
        with model.step_state.despite_failure():
            live.synchronize(model, ACTIVITY)

    def _mend(self) -> None:
        """Clear the failure of a half-done update, if this load has replaced all that the update touched."""
        model, optimizer = self.engine._sharded, self.engine._optimizer
        has_failed = model.step_state.status is StepStatus.FAILED
        if has_failed and all(info in self.sharded for info in model.infos.values() if info.was_trained):
            model.step_state.recover()
            if self.optimizer is None and optimizer.optimizer is not None:
                model.grads.clear()
                optimizer.updater.state.forget()

    def _apply_what_may_refuse(self) -> None:
        """The schedule and the modules run the script's own code on their state. If that raises, it is undone."""
        scheduler, modules = self.engine.lr_scheduler, self.inventory.with_extra_state
        extra = {name: state for name, state in self.run.extra_state.items() if name in modules and not self.is_custom}
        groups = [(group, dict(group)) for group in self.engine._optimizer.param_groups]
        old_schedule = copy.deepcopy(live.without_functions(scheduler.state_dict())) if self.loads_schedule else None
        old_extra = copy.deepcopy({name: self.inventory.extra_state.get(name) for name in extra})

        def put(schedule: Any, states: dict[str, Any]) -> None:
            if self.loads_schedule:
                scheduler.load_state_dict(schedule)
            for name, state in states.items():
                modules[name].set_extra_state(state)

        try:
            together(ACTIVITY, lambda: put(self.run.scheduler, extra))
        except CheckpointError as error:
            put(old_schedule, old_extra)
            for group, settings in groups:
                group.update(settings)
            raise CheckpointError(
                f"The schedule or a module refused its state from {self.checkpoint.folder}. {error}"
            ) from error

    def _apply_weights(self) -> None:
        for info in self.optimizer.states if self.optimizer else ():
            info.flat.widen_master()  # it was frozen when this engine started, and thawed before the save
        failure: CheckpointError | None = None
        for infos, master in rewrite(self.sharded):
            for info in infos:
                try:
                    self._fill(info, master[info.piece.in_shard])
                except CheckpointError as error:  # the other ranks need this one until the loop ends
                    failure = failure or error
        with runtime.failing_together(ACTIVITY):
            if failure:
                raise failure

    def _fill(self, info: ParamInfo, piece: Tensor) -> None:
        if info in self._untouched:
            return
        saved = torch.empty_like(piece) if self.is_custom else piece
        self.checkpoint.fill(self.sharded[info], info.piece.in_tensor.start, saved)
        if self.is_custom and piece.dtype != info.flat.dtype:  # What it took over in 16 bits gets its fp32 bits too.
            piece.copy_(torch.where(saved.to(info.flat.dtype) == piece.to(info.flat.dtype), saved, piece))

    def _apply_rest(self) -> None:
        for tensor, key in self.whole:
            _overwrite(tensor, self.checkpoint, key)
        if self.options.module_only:
            return
        engine, run, step_state = self.engine, self.run, self.engine._sharded.step_state
        if self.optimizer:
            self.optimizer.apply()
        if self.is_resume:
            resume.restore_overrides(engine, self.overrides)
            engine._save_history.note_resume([*run.earlier_saves, self.checkpoint.identity])
        engine.global_samples = run.global_samples
        engine._optimizer.skipped_steps, engine._optimizer.overflow = run.skipped_steps, False
        engine._sharded.grads.clear()
        saved = SavedStep(*(getattr(run, name) for name in SavedStep._fields))
        saved = saved if self.optimizer else saved._replace(owed_step=None)
        step_state.resume(saved, keeps_window=self.keeps_accumulation, has_gradients=bool(self.gradients))
        if self.gradients and not step_state.is_managed:
            warn(
                f"{self.checkpoint.folder} holds the gradients of {run.pending_passes} backward pass(es). Further "
                "passes add to them. If an update was next, call engine.step() first."
            )
        if step_state.owed_step is not None:
            resume.step_before_forward(engine)
        frozen = set(run.frozen)
        for info, key in self.sharded.items():
            info.was_trained |= run.global_steps > 0 and key.startswith(WEIGHT) and key[len(WEIGHT) :] not in frozen
        for info, key in self.gradients.items():
            summed = self.checkpoint.read(key, info.piece.in_tensor.start, info.piece.in_tensor.stop)
            summed *= info.flat.grad.divisor / run.gradient_divisor
            runtime.grad_edits[info.flat].load_piece(info, summed)
        loader: Any = engine.training_dataloader
        if run.loader is not None and hasattr(loader, "load_state_dict") and not isinstance(loader, DistributedLoader):
            loader.load_state_dict(run.loader)  # type: ignore[attr-defined]
        if self.random_state is not None:
            generators.restore(self.random_state, self.world.device)


def _overwrite(tensor: Tensor, checkpoint: Checkpoint, key: str) -> None:
    if tensor.layout != torch.strided:
        tensor.copy_(checkpoint.read_whole(key).to_sparse(layout=tensor.layout))
        return
    target = tensor.data
    for dimension in range(target.ndim):
        if target.stride(dimension) == 0 and target.size(dimension) > 1:  # an expanded buffer cannot be copied into
            tensor.data = target = target.contiguous()
    with torch.inference_mode(target.is_inference()):
        target.copy_(checkpoint.read_whole(key))
    torch.autograd.graph.increment_version(tensor)


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
