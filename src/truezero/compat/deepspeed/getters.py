"""The questions that scripts ask an engine about its settings, under DeepSpeed's names."""

from typing import Any

import torch

from truezero.config import Settings
from truezero.sharding.model import ShardedModel


class SettingsGetters:
    """The getters that have some logic. `compat.deepspeed.config` has the rest as tables."""

    settings: Settings
    _sharded: ShardedModel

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
