"""`DeepSpeedConfig` and the getters of settings that need no code of their own, as tables."""

import enum
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from truezero.compat.deepspeed.comm import get_world_size
from truezero.config import Batch, ConfigSource, Settings, load_settings, read_config
from truezero.config.zero import OffloadOptimizer, OffloadParam, Zero
from truezero.distributed.mpu import check_mpu
from truezero.errors import ConfigError

DeepSpeedConfigError = ConfigError
DeepSpeedZeroOffloadOptimizerConfig, DeepSpeedZeroOffloadParamConfig = OffloadOptimizer, OffloadParam


class ZeroStageEnum(enum.IntEnum):
    disabled = 0
    optimizer_states = 1
    gradients = 2
    weights = 3
    max_stage = 3


# Getters of settings that work, by name.
_FROM_SETTINGS: dict[str, Callable[[Settings], Any]] = {
    "checkpoint_tag_validation_enabled": lambda s: s.checkpoint.tag_validation != "ignore",
    "checkpoint_tag_validation_fail": lambda s: s.checkpoint.tag_validation == "fail",
    "use_node_local_storage": lambda s: s.checkpoint.use_node_local_storage,
    "dataloader_drop_last": lambda s: s.dataloader_drop_last,
    "managed_gradient_accumulation": lambda s: s.managed_gradient_accumulation,
    "flops_profiler_enabled": lambda s: s.flops_profiler.enabled,
    "flops_profiler_profile_step": lambda s: s.flops_profiler.profile_step,
    "flops_profiler_output_file": lambda s: s.flops_profiler.output_file,
    "optimizer_params": lambda s: s.optimizer and dict(s.optimizer.params),
    "scheduler_params": lambda s: s.scheduler and dict(s.scheduler.params),
    "fp16_auto_cast": lambda s: s.fp16.auto_cast,
    "fp16_master_weights_and_gradients": lambda s: s.fp16.fp16_master_weights_and_grads,
    "bf16_master_weights_and_gradients": lambda s: s.bf16.bf16_master_weights_and_grads,
    "bf16_optimizer_states": lambda s: s.bf16.bf16_optimizer_states,
    "initial_dynamic_scale": lambda s: 2**s.fp16.initial_scale_power,
    "dynamic_loss_scale_args": lambda s: {
        "init_scale": 2**s.fp16.initial_scale_power,
        "scale_window": s.fp16.loss_scale_window,
        "delayed_shift": s.fp16.hysteresis,
        "consecutive_hysteresis": s.fp16.consecutive_hysteresis,
        "min_scale": s.fp16.min_loss_scale,
    },
    "torch_autocast_enabled": lambda s: s.torch_autocast.enabled,
    "torch_autocast_dtype": lambda s: s.autocast_dtype,
    "is_first_weights_partition_group": lambda s: s.zero.stage == 3,
    "zero_use_cpu_optimizer": lambda s: s.zero.offload_optimizer.device != "none",
    "zero_cpu_offload": lambda s: s.zero.offload_optimizer.device == "cpu",
    "zero_nvme_offload_optimizer": lambda s: s.zero.offload_optimizer.device == "nvme",
    "zero_partial_offload": lambda s: s.zero.offload_optimizer.ratio,
    "zero_reduce_bucket_size": lambda s: s.zero.reduce_bucket_size,
    "zero_max_live_parameters": lambda s: s.zero.max_live_parameters,
    "zero_max_reuse_distance": lambda s: s.zero.max_reuse_distance,
    "zero_prefetch_bucket_size": lambda s: s.zero.prefetch_bucket_size,
    "zero_param_persistence_threshold": lambda s: s.zero.param_persistence_threshold,
    "zero_model_persistence_threshold": lambda s: s.zero.model_persistence_threshold,
    "zero_hpz_partition_size": lambda s: s.zero.hpz_partition_size,
    "zero_quantized_weights": lambda s: s.zero.quantized_weights,
    "zero_quantized_nontrainable_weights": lambda s: s.zero.quantized_nontrainable_weights,
    "zero_quantized_gradients": lambda s: s.zero.quantized_gradients,
}

# Getters of keys that have no effect. They give what the config says, or else DeepSpeed's default.
_ZERO = "zero_optimization."
_FROM_TEXT: dict[str, tuple[str, Any]] = {
    "checkpoint_serialization_enabled": ("checkpoint.checkpoint_serialization", True),
    "load_universal_checkpoint": ("checkpoint.load_universal", False),
    "memory_breakdown": ("memory_breakdown", False),
    "dump_state": ("dump_state", False),
    "log_level": ("log_level", None),
    "gradient_predivide_factor": ("gradient_predivide_factor", 1.0),
    "prescale_gradients": ("prescale_gradients", False),
    "zero_overlap_comm": (f"{_ZERO}overlap_comm", None),
    "optimizer_legacy_fusion": ("optimizer.legacy_fusion", False),
    "zero_allow_untested_optimizer": ("zero_allow_untested_optimizer", False),
    "zero_force_ds_cpu_optimizer": ("zero_force_ds_cpu_optimizer", True),
    "torch_autocast_lower_precision_safe_modules": ("torch_autocast.lower_precision_safe_modules", None),
    "super_offload": (f"{_ZERO}offload_optimizer.super_offload", False),
    "cpuadam_cores_perc": (f"{_ZERO}offload_optimizer.cpuadam_cores_perc", 0.9),
    "zero_multi_rank_bucket_allreduce": (f"{_ZERO}use_multi_rank_bucket_allreduce", True),
    "zero_module_granularity_threshold": (f"{_ZERO}stage3_module_granularity_threshold", 0),
    "zero_allgather_sequential": (f"{_ZERO}stage3_allgather_sequential", False),
    "is_sanity_checks_enabled": (f"{_ZERO}enable_sanity_checks", False),
    **{
        f"zero_{key}": (_ZERO + key, default)
        for key, default in {
            "reduce_scatter": True,
            "sub_group_size": 10**9,
            "allgather_bucket_size": 5 * 10**8,
            "allgather_partitions": True,
            "compute_grad_norm": True,
            "retain_gpu_grad_partition_until_step": False,
            "contiguous_gradients": True,
            "load_from_fp32_weights": True,
            "elastic_checkpoint": False,
            "legacy_stage1": False,
            "ignore_unused_parameters": True,
            "save_muon_momentum_buffer_in_memory": False,
            "round_robin_gradients": False,
            "parameter_alignment": False,
            "log_trace_cache_warnings": False,
        }.items()
    },
}

# Questions about features that never run here.
_CONSTANT: dict[str, Any] = {
    **dict.fromkeys(("data_efficiency_enabled", "data_sampling_enabled", "curriculum_learning_enabled"), False),
    **dict.fromkeys(("random_ltd_enabled", "autotuning_enabled"), False),
    **dict.fromkeys(("compile_zero_optimization_stage", "compile_autosp", "compile_autotp"), False),
    **dict.fromkeys(("uses_parallelization_pass_only", "is_deepcompile_enabled", "is_deepcompile_active"), False),
    "checkpoint_writer_enabled": False,
    "zenflow_config": None,
    "autotp_size": 0,
    "get_tensor_parallel_rank": 0,
    "get_model_parallel_rank": 0,
}

GETTERS = ("postscale_gradients", *_FROM_SETTINGS, *_FROM_TEXT, *_CONSTANT)


def answer(getter: str, settings: Settings, config: Mapping[str, Any]) -> Any:
    if getter == "postscale_gradients":
        return not answer("prescale_gradients", settings, config)
    if getter in _FROM_SETTINGS:
        return _FROM_SETTINGS[getter](settings)
    if getter in _CONSTANT:
        return _CONSTANT[getter]
    path, default = _FROM_TEXT[getter]
    default = settings.zero.stage == 3 if getter == "zero_overlap_comm" else default
    found: Any = config
    for key in path.split("."):
        found = found.get(key) if isinstance(found, Mapping) else None
    return default if found in (None, "auto") else found


def DeepSpeedZeroConfig(**block: Any) -> Zero:
    """A checked `zero_optimization` block."""
    return load_settings({"zero_optimization": block}).zero


class _ReadOnly(SimpleNamespace):
    def __setattr__(self, name: str, value: Any) -> None:
        raise ConfigError(
            f"Setting {name} on a DeepSpeedConfig would have no effect. Change the dict before initialize(), or call "
            "engine.set_train_batch_size()."
        )


class DeepSpeedConfig(_ReadOnly):
    """A checked config, for reading."""

    def __init__(self, config: ConfigSource, mpu: Any = None, mesh_device: Any = None) -> None:
        raw = read_config(config)
        settings, ranks = load_settings(raw), get_world_size()
        settings.sequence_parallel_size = max(settings.sequence_parallel_size, check_mpu(mpu, ranks))
        self._fill(raw, settings, settings.batch(ranks))

    @classmethod
    def of_engine(cls, raw: dict[str, Any], settings: Settings, batch: Batch) -> "DeepSpeedConfig":
        config = cls.__new__(cls)
        config._fill(raw, settings, batch)
        return config

    def _fill(self, raw: dict[str, Any], settings: Settings, batch: Batch) -> None:
        answers = {name: answer(name, settings, raw) for name in GETTERS}
        zero = {name.removeprefix("zero_"): value for name, value in answers.items() if name.startswith("zero_")}
        blocks = {name: getattr(settings.zero, name) for name in ("offload_optimizer", "offload_param")}
        offload = {name: None if block.device == "none" else block.model_copy() for name, block in blocks.items()}
        vars(self).update(
            answers,
            _param_dict=raw,
            world_size=batch.train_batch_size // batch.micro_batch_size // batch.accumulation,
            train_batch_size=batch.train_batch_size,
            train_micro_batch_size_per_gpu=batch.micro_batch_size,
            gradient_accumulation_steps=batch.accumulation,
            gradient_clipping=settings.gradient_clipping,
            steps_per_print=settings.steps_per_print,
            wall_clock_breakdown=settings.wall_clock_breakdown,
            communication_data_type=settings.communication_dtype,
            zero_config=_ReadOnly(**answers | zero | dict(settings.zero) | offload),
            zero_enabled=settings.zero.stage > 0,
            zero_optimization_stage=settings.zero.stage,
            float16_config=_ReadOnly(**dict(settings.fp16)),
            bfloat16_config=_ReadOnly(**dict(settings.bf16)),
            fp16_enabled=settings.fp16.enabled,
            bfloat16_enabled=settings.bf16.enabled,
            buffer_dtype=settings.buffer_dtype,
            activation_checkpointing_config=settings.activation_checkpointing,
            optimizer_name=settings.optimizer and settings.optimizer.type.lower(),
            scheduler_name=settings.scheduler and settings.scheduler.type,
        )

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"truezero's DeepSpeedConfig has no {name!r}. Read the config's own dict, _param_dict.")
