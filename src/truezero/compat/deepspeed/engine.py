"""The engine as DeepSpeed's users know it."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import IterableDataset

from truezero.compat.deepspeed import config, offload_states, sequence_groups
from truezero.compat.deepspeed.lacking import OF_ENGINE, missing_attribute
from truezero.compat.deepspeed.sharded_optimizer import agree_on
from truezero.config import Batch
from truezero.core.runtime import runtime
from truezero.data import DistributedLoader
from truezero.engine import Engine
from truezero.errors import ArgumentError, UsageError
from truezero.features.monitor import Monitor
from truezero.transforms.sequence.groups import groups

# Looked up last, so that a script can assign these and a model's own attributes of these names stay visible.
_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "mpu": lambda engine: engine._mpu,
    "dp_world_size": lambda engine: engine._sharded.mesh.data_parallel_size,
    "seq_dp_world_size": lambda engine: engine.world_size,
    "mp_world_size": lambda engine: 1,
    "data_parallel_group": lambda engine: sequence_groups.data_parallel_group(engine._sharded.mesh.sequence.size),
    "seq_data_parallel_group": lambda engine: dist.group.WORLD,
    "sequence_parallel_size": lambda engine: engine.settings.sequence_parallel_size,
    "seq_parallel_group": lambda engine: groups.of_script,
    "get_sequence_parallel_group": lambda engine: lambda: groups.of_script,
    "pipeline_parallelism": lambda engine: False,
    "enable_backward_allreduce": lambda engine: True,
    "communication_data_type": lambda engine: engine.settings.communication_dtype or engine.settings.dtype,
    "basic_optimizer": lambda engine: engine._optimizer.optimizer,
    "param_names": lambda engine: {param: name for name, param in engine.module.named_parameters()},
    "_config": lambda engine: config.DeepSpeedConfig.of_engine(engine.config, engine.settings, engine._sharded.batch),
    "get_type": lambda engine: lambda: [group.get("type", 0.0) for group in engine._optimizer.param_groups],
    "is_map_style_dataset": lambda engine: lambda data: hasattr(data, "__getitem__") and hasattr(data, "__len__"),
    "is_iterable_style_dataset": lambda engine: lambda data: isinstance(data, IterableDataset),
}


class DeepSpeedEngine(Engine):
    """What `initialize` returns. Unknown attributes are those of the model."""

    monitor: Monitor
    # What the script gave to `initialize`.
    _mpu: Any = None
    # Under accelerate: `global_steps` when an update became due, and its norm before the script's clipping.
    _early_norm: tuple[int, Tensor] | None = None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            model = vars(self).get("_modules", {}).get("module")
        try:
            if model is not None:
                return getattr(model, name)
        except AttributeError:
            pass
        if name in _ATTRIBUTES:
            return _ATTRIBUTES[name](self)
        if name in config.GETTERS:
            return functools.partial(config.answer, name, self.settings, self.config)
        raise missing_attribute("engine", model, name, OF_ENGINE)

    def get_global_grad_norm(self) -> float | None:
        if self._early_norm and self.global_steps - self._early_norm[0] in (0, 1):
            return float(self._early_norm[1])
        return super().get_global_grad_norm()

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        if not self.settings.managed_gradient_accumulation:
            raise UsageError(
                "With managed_gradient_accumulation off, every step() updates, so there is no boundary to set. "
                "Remove that key, as under Trainer or accelerate, or remove this call."
            )
        super().set_gradient_accumulation_boundary(is_boundary)

    @contextlib.contextmanager
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """Keep whole gradients on their rank inside, at every stage, and reduce them once at the end."""
        with self._step_state.syncing(False, coalesce=True):
            yield
        if not self._step_state.is_coalescing:
            self.allreduce_gradients()

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        """Reduce the gradients so far, which `step` would do anyway. All ranks call this."""
        with runtime.transaction(activity := "reducing the gradients"):
            self._sharded.synchronize(activity, gradients=True)

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of micro-batches in an update. All ranks call this, directly after an update."""
        batch = self._sharded.batch
        per_micro_step = batch.train_batch_size // batch.accumulation
        length, rest = divmod(_positive(train_batch_size, "train_batch_size"), per_micro_step)
        if rest:
            raise ArgumentError(
                f"train_batch_size is {train_batch_size}, but must be a multiple of the {per_micro_step} samples that "
                "all ranks have in one micro-batch."
            )
        has_grads = agree_on(length, "setting the number of micro-batches", self._sharded)
        if length != batch.accumulation:
            if has_grads:
                raise UsageError("The gradients so far are averaged for the old batch. Set it right after an update.")
            self._sharded.set_batch(Batch(length * per_micro_step, batch.micro_batch_size, length))
        self._sharded.overrides["train_batch_size"] = length * per_micro_step

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Micro-batches have this size from now on, also those of `training_dataloader`."""
        size, length = _positive(micro_batch_size, "micro_batch_size"), self._sharded.batch.accumulation
        if isinstance(self.training_dataloader, DistributedLoader):
            self.training_dataloader.set_batch_size(size)
        self._sharded.set_batch(Batch(size * length * self._sharded.mesh.data_parallel_size, size, length))
        self._sharded.overrides["micro_batch_size"] = size

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        """See `compat.deepspeed.offload_states.offload_states`."""
        offload_states.offload_states(self._optimizer, *args, **kwargs)

    def reload_states(self, non_blocking: bool = False) -> None:
        offload_states.reload_states(self._optimizer)

    def empty_partition_cache(self) -> None:
        offload_states.empty_partition_cache(self._optimizer)

    # Getters of settings. `config.py` has those that need no code, as tables.

    def train_batch_size(self) -> int:
        return self._sharded.batch.train_batch_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._sharded.batch.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self._sharded.batch.accumulation

    def get_batch_info(self) -> tuple[int, int, int]:
        return self.train_batch_size(), self.train_micro_batch_size_per_gpu(), self.gradient_accumulation_steps()

    def get_data_parallel_rank(self) -> int:
        return self._sharded.mesh.data_parallel_rank

    def gradient_clipping(self) -> float:
        return self.settings.gradient_clipping

    def steps_per_print(self) -> int | None:
        return self.settings.steps_per_print

    def wall_clock_breakdown(self) -> bool:
        return self.settings.wall_clock_breakdown

    def fp16_enabled(self) -> bool:
        return self.settings.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self.settings.bf16.enabled

    def dynamic_loss_scale(self) -> bool:
        return self.settings.scales_loss and not self.settings.fp16.loss_scale

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """The dtypes of the weights and of summed gradients."""
        return self.settings.dtype, torch.float32

    def optimizer_name(self) -> str | None:
        return self.settings.optimizer.type.lower() if self.settings.optimizer else None

    def scheduler_name(self) -> str | None:
        return self.settings.scheduler.type if self.settings.scheduler else None

    def zero_optimization(self) -> bool:
        return self.settings.zero.stage > 0

    def zero_optimization_stage(self) -> int:
        return self.settings.zero.stage

    def zero_optimization_partition_gradients(self) -> bool:
        return self.settings.zero.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.settings.zero.stage == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self.settings.zero.gather_16bit_weights_on_model_save

    def zero_offload_optimizer(self) -> Any:
        offload = self.settings.zero.offload_optimizer
        return None if offload.device == "none" else offload

    def zero_offload_param(self) -> Any:
        offload = self.settings.zero.offload_param
        return None if offload.device == "none" else offload


def _positive(size: Any, name: str) -> int:
    with contextlib.suppress(TypeError):
        if (whole := operator.index(int(size) if isinstance(size, float) and size.is_integer() else size)) > 0:
            return whole
    raise ArgumentError(f"{name} is {size!r}. Give a positive whole number.")
