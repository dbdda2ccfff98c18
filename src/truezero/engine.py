"""The engine: forward, backward and step."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.checkpoint.methods import CheckpointMethods
from truezero.core.backward import LossScaling
from truezero.core.extension import EngineCall, nested
from truezero.core.runtime import runtime
from truezero.data import DistributedLoader
from truezero.data.exchange import Exchange
from truezero.errors import UsageError
from truezero.optim.build import advance_schedule
from truezero.optim.other_optimizers import note_cleared
from truezero.optim.sharded import ENGINE_STEP, ShardedOptimizer
from truezero.sharding import hooks
from truezero.sharding.model import ShardedModel
from truezero.transforms.compile import Region, compile_regions


class Engine(CheckpointMethods, nn.Module):
    """Wraps a model for sharded training.

    Gathering and reducing happen in hooks on the model, so `forward` and `backward` here add little. `initialize`
    returns the subclass `compat.deepspeed.engine.DeepSpeedEngine`, which has the rest of DeepSpeed's methods.
    """

    def __init__(self, sharded: ShardedModel, optimizer: ShardedOptimizer, config: dict[str, Any]) -> None:
        super().__init__()
        self.module = sharded.module
        self.training = sharded.module.training
        self.config, self.settings = config, sharded.settings
        self.lr_scheduler: Any = None
        self.training_dataloader: DistributedLoader | None = None
        self.global_samples = 0
        world = sharded.world
        self.device, self.global_rank, self.world_size = world.device, world.rank, world.size
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self._sharded, self._optimizer, self._step_state = sharded, optimizer, sharded.step_state
        self._extensions = sharded.extensions
        self._regions: list[Region] = []
        self._collate_fn: Callable[..., Any] | None = None  # What the script gave to `initialize`.
        # Gives the `client_state` for a save after a notice of preemption.
        self.preemption_state: Callable[[], Mapping[str, Any]] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.settings.fp16.enabled and self.settings.fp16.auto_cast:
            args, kwargs = torch_private.map_instances(Tensor, _to_half, (args, kwargs))
        dtype = self.settings.autocast_dtype
        if torch.compiler.is_compiling():  # After a graph break, the compiler resumes only in so plain a `with`.
            if not dtype:
                return self.module(*args, **kwargs)
            with torch.autocast(self.device.type, dtype):
                return self.module(*args, **kwargs)
        autocast = torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()
        self._sharded.before_forward(args, kwargs)
        with self._around("forward"), autocast, hooks.unwinding(self.module):
            return self.module(*args, **kwargs)

    @torch_private.never_compiled
    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True, *, create_graph: bool = False
    ) -> Tensor:
        """Add the gradients of `loss`, divided by the accumulation count unless `scale_wrt_gas` is false."""
        self._sharded.check_open()
        share = 1 / self._step_state.length if scale_wrt_gas else 1.0
        scaling = LossScaling(by_backward=share * self._step_state.loss_scale, wants_average=scale_wrt_gas)
        for extension in self._extensions:
            extension.before_backward(loss, is_share=not scale_wrt_gas)
        with self._around("backward"), runtime.backward.run(scaling, self._sharded.grads.after_backward):
            scaled = loss if scaling.applied == 1 else _widened(loss) * scaling.applied
            scaled.backward(retain_graph=retain_graph or create_graph, create_graph=create_graph)
        return loss.detach() * share

    def scale(self, loss: Tensor) -> Tensor:
        """`loss` times fp16's loss scale, for a script that calls `backward()` on it by itself."""
        scale = self._step_state.loss_scale

        def note_scale(gradient: Tensor) -> None:
            runtime.backward.join()
            runtime.backward.scaling.by_scale = scale

        scaled = _widened(loss) * scale
        if scaled.requires_grad:
            scaled.register_hook(note_scale)
        return scaled

    @torch_private.never_compiled
    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """End a micro-batch. If it is the last of an update: clip, update, clear and advance the schedule."""
        self._step_state.begin_step()
        if isinstance(self.training_dataloader, DistributedLoader):
            self.training_dataloader.check_resumed()
        with runtime.transaction(ENGINE_STEP, is_step=True):
            self._step_state.apply_postponed_clears()
            is_managed, batch = self._step_state.is_managed, self._sharded.batch
            is_boundary = self._step_state.is_boundary or not is_managed
            learning_rate = float(next(iter(self.get_lr()), 0.0)) if is_boundary else 0.0
            if is_boundary:
                # Without managed accumulation, the script has chosen how many micro-batches the update has.
                micro_batches = (0 if is_managed else self._step_state.pending_passes) or batch.accumulation
                with self._around("step"):
                    self._optimizer.step()
                self.global_samples += batch.train_batch_size // batch.accumulation * micro_batches
            self._step_state.end_step(updated=is_boundary)
            if self.lr_scheduler is not None and self.was_step_applied():
                advance_schedule(self.lr_scheduler, lr_kwargs or {})
            for extension in self._extensions if is_boundary else ():
                extension.after_step(learning_rate, self.global_samples)
        for extension in self._extensions if is_boundary else ():
            extension.between_steps()

    def _around(self, call: EngineCall) -> contextlib.AbstractContextManager[None]:
        return nested(extension.around_call(call) for extension in self._extensions)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._optimizer.zero_grad(set_to_none)
        note_cleared(self.module)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """At stages 0 and 1, keep gradients on their rank inside. The result is the same at every stage."""
        return self._step_state.syncing(False)

    def compile(self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None, **options: Any) -> None:  # type: ignore[override]
        """Compile the model's blocks and its loss. The options are those of `torch.compile`."""
        if options.pop("schedule", None) or options.pop("compiled_autograd_enabled", False):
            raise UsageError("truezero has neither DeepCompile's schedules nor compiled autograd. Leave them out.")
        self._regions = compile_regions(self._sharded, {"backend": backend, **options, **(compile_kwargs or {})})

    def destroy(self) -> None:
        """Free the gradients and the optimizer's state. The model keeps its weights, and stays usable."""
        for extension in self._extensions:
            extension.before_destroy()
        if not self._sharded.closed:
            if self._optimizer.optimizer is not None:
                self._optimizer.updater.forget_state()
            self._sharded.close()

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[..., Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DistributedLoader:
        """A loader that gives each rank its share of `dataset`, shuffled if the `route` is "train"."""
        return DistributedLoader(
            dataset,
            batch_size=batch_size or self._sharded.batch.micro_batch_size,
            rank=self._sharded.mesh.data_parallel_rank,
            world_size=self._sharded.mesh.data_parallel_size,
            collate_fn=collate_fn or self._collate_fn,
            drop_last=self.settings.dataloader_drop_last,
            pin_memory=pin_memory and self.device.type != "cpu",
            num_workers=num_local_io_workers or 0,
            sampler=data_sampler if data_sampler is not None or route == "train" else range(len(dataset)),
            step_state=self._step_state,
            all_gather=Exchange(),
        )

    # Accumulation.

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._step_state.is_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Decide whether the next `step` updates. From now on the engine no longer counts micro-batches for this."""
        self._step_state.force_boundary(is_boundary)

    # Where the run stands.

    @property
    def optimizer(self) -> ShardedOptimizer | None:
        has_one = self._optimizer.optimizer is not None or self.settings.zero.stage == 3
        return self._optimizer if has_one else None

    @property
    def global_steps(self) -> int:
        return self._step_state.steps

    @global_steps.setter
    def global_steps(self, steps: int) -> None:
        self._step_state.set_steps(steps)

    @property
    def micro_steps(self) -> int:
        return self._step_state.micro_steps

    @micro_steps.setter
    def micro_steps(self, steps: int) -> None:
        self._step_state.set_micro_steps(steps)

    @property
    def skipped_steps(self) -> int:
        return self._optimizer.skipped_steps

    @property
    def is_compiled(self) -> bool:
        return bool(self._regions)

    def was_step_applied(self) -> bool:
        return self._step_state.last_step_updated and not self._optimizer.overflow

    def get_global_grad_norm(self) -> float | None:
        """The norm of the last step's gradients, before clipping."""
        return self._optimizer.grad_norm

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self._optimizer.param_groups if "lr" in group]

    def get_mom(self) -> list[Any]:
        return [group.get("betas", group.get("momentum", 0.0)) for group in self._optimizer.param_groups]

    def loss_scale(self) -> float:
        return self._step_state.loss_scale


def _widened(loss: Tensor) -> Tensor:
    return loss.to(torch.promote_types(loss.dtype, torch.float32))


def _to_half(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
