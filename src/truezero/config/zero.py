"""The `zero_optimization` block."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from truezero.config.keys import (
    AS_NUMBER,
    LOWERCASE,
    Block,
    Count,
    Fraction,
    Key,
    PathText,
    Positive,
    Verdict,
    Whole,
    no_effect,
    refused,
    works,
)


class _Offload(Block):
    device: Annotated[Literal["none", "cpu", "nvme"], LOWERCASE] = works("none", "`none`, `cpu` or `nvme`.")
    nvme_path: PathText | None = works(None, "The folder for `nvme`.")
    pin_memory: bool = works(True, "Page-lock host memory, for faster copies to and from a GPU.")

    @model_validator(mode="after")
    def _nvme_needs_a_folder(self) -> Self:
        if self.device == "nvme" and not self.nvme_path:
            raise ValueError('device "nvme" needs nvme_path, a folder on a fast local disk')
        return self


class OffloadParam(_Offload):
    other_keys = (no_effect("buffer_count buffer_size max_in_cpu", "Staging buffers are sized from the model."),)


class OffloadOptimizer(_Offload):
    ratio: Fraction = works(1.0, "The share of the optimizer's state that is offloaded.")

    other_keys = (
        no_effect(
            "buffer_count pipeline_read pipeline_write fast_init super_offload cpuadam_cores_perc",
            "Tunes DeepSpeed's offload engine.",
        ),
    )


_Names = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]


class LeafModule(Block):
    """Modules that are gathered as one unit."""

    classes: _Names = works(list, "A class, or a list of classes, whose modules are gathered as one unit.")
    names: _Names = works(list, "The same, by the module's full name.")
    name_suffixes: _Names = works(list, "The same, by the end of its name.")


def _stage3(name: str) -> tuple[str, str]:
    return f"stage3_{name}", name


_STAGE_3_ONLY = (
    "offload_param",
    "cpu_offload_param",
    "hpz_partition_size",
    "mics_shard_size",
    "quantized_weights",
    "quantized_nontrainable_weights",
)


def _is_stage_3(stage: Any) -> bool:
    try:
        return float(stage) == 3
    except (TypeError, ValueError, OverflowError):
        return False


class Zero(Block):
    stage: Annotated[int, Field(ge=0, le=3), AS_NUMBER] = works(
        0, "Shards nothing (0), optimizer state (1), gradients too (2), or weights too (3)."
    )
    reduce_bucket_size: Positive = works(500_000_000, "The most gradient elements that travel in one merged message.")
    prefetch_bucket_size: Count = works(
        50_000_000, "How many weight elements are gathered ahead of their use.", *_stage3("prefetch_bucket_size")
    )
    param_persistence_threshold: Count = works(
        100_000, "Weights of up to this many elements stay gathered.", *_stage3("param_persistence_threshold")
    )
    model_persistence_threshold: Count = works(
        sys.maxsize, "The most elements that stay gathered that way.", *_stage3("model_persistence_threshold")
    )
    max_live_parameters: Count = works(
        1_000_000_000, "The most weight elements kept gathered for reuse.", *_stage3("max_live_parameters")
    )
    max_reuse_distance: Count = works(
        1_000_000_000, "Weights needed again within this many elements are kept.", *_stage3("max_reuse_distance")
    )
    gather_16bit_weights_on_model_save: bool = works(
        True,
        "Lets Trainer and accelerate save whole weights at stage 3. DeepSpeed's default is `false`.",
        *_stage3("gather_16bit_weights_on_model_save"),
        "stage3_gather_fp16_weights_on_model_save",
    )
    hpz_partition_size: Count = works(
        1, "hpZ: weights are gathered within groups of this many ranks; 1 is off.", "zero_hpz_partition_size"
    )
    quantized_weights: bool = works(False, "qwZ: weights travel quantised.", "zero_quantized_weights")
    quantized_nontrainable_weights: bool = works(
        False, "Frozen weights travel quantised.", "zero_quantized_nontrainable_weights"
    )
    quantized_gradients: bool = works(False, "qgZ: gradients travel quantised.", "zero_quantized_gradients")
    mics_shard_size: Whole | None = works(None, "MiCS: shard within groups of this many ranks, replicate across them.")
    leaf_module: LeafModule = works(LeafModule, "")
    offload_optimizer: OffloadOptimizer = works(OffloadOptimizer, "")
    offload_param: OffloadParam = works(OffloadParam, "")
    cpu_offload: bool = works(False, "The old way to set `offload_optimizer.device` to `cpu`.")
    cpu_offload_param: bool = works(
        False, "The old way to set `offload_param.device` to `cpu`.", "cpu_offload_param", "cpu_offload_params"
    )

    other_keys = (
        no_effect("overlap_comm", "Communication always overlaps computation."),
        no_effect(
            "contiguous_gradients reduce_scatter allgather_partitions allgather_bucket_size round_robin_gradients "
            "use_multi_rank_bucket_allreduce parameter_alignment sub_group_size",
            "Each unit has flat buffers, and travels whole.",
        ),
        no_effect(
            "stage3_use_all_reduce_for_fetch_params use_all_reduce_for_fetch_params stage3_allgather_sequential "
            "allgather_sequential mics_hierarchical_params_gather",
            "The transport chooses the collective.",
        ),
        no_effect(
            "stage3_module_granularity_threshold module_granularity_threshold",
            "Units are the model's repeated blocks; `leaf_module` overrides that.",
        ),
        no_effect("ignore_unused_parameters", "Unused parameters are always allowed, and are left as they are."),
        no_effect("compute_grad_norm", "The gradient norm is always computed."),
        no_effect(
            "elastic_checkpoint load_from_fp32_weights pipeline_loading_checkpoint",
            "Checkpoints hold fp32 weights and load on any number of ranks.",
        ),
        no_effect("cpu_offload_use_pin_memory", "Use `pin_memory` in the offload blocks."),
        no_effect(
            "legacy_stage1 memory_efficient_linear override_module_apply log_trace_cache_warnings reflow "
            "retain_gpu_grad_partition_until_step save_muon_momentum_buffer_in_memory",
            "Tunes DeepSpeed's internals.",
        ),
        no_effect("enable_sanity_checks", "Ranks always check that they agree; the `audit` block checks more."),
        refused("zenflow", "ZenFlow's delayed updates are not supported. Remove the block.", when=lambda _: True),
        refused("zeropp_loco_param", "LoCo error feedback is not supported. Remove the block to use plain qgZ."),
    )

    @classmethod
    def declared_keys(cls, given: Mapping[str, Any]) -> list[Key]:
        keys = super().declared_keys(given)
        if not given or _is_stage_3(given.get("stage")):
            return keys
        note = "Applies to stage 3 only."
        return [Key(key.names, Verdict.NO_EFFECT, note) if key.field in _STAGE_3_ONLY else key for key in keys]

    @model_validator(mode="after")
    def _resolve_old_spellings(self) -> Self:
        for asked, offload in (
            (self.cpu_offload, self.offload_optimizer),
            (self.cpu_offload_param, self.offload_param),
        ):
            if asked and offload.device == "none":
                offload.device = "cpu"
        self.hpz_partition_size = max(self.hpz_partition_size, 1)
        if self.mics_shard_size is not None and self.mics_shard_size <= 0:
            self.mics_shard_size = None
        return self
