"""The top level of the config, and what follows from it."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import field_validator, model_validator

from truezero.config import blocks
from truezero.config.experts import ExpertParallel
from truezero.config.keys import Amount, Block, Count, Positive, ignored, no_effect, refused, switched_on, works
from truezero.config.recipes import OptimizerRecipe, ScheduleRecipe
from truezero.config.zero import Zero
from truezero.errors import ConfigError

if TYPE_CHECKING:
    import torch


class Batch(NamedTuple):
    """`train_batch_size == micro_batch_size * accumulation * data-parallel size`."""

    train_batch_size: int
    micro_batch_size: int
    accumulation: int


def _above_one(size: Any) -> bool:
    return switched_on(size) and str(size) not in ("1", "1.0")


def _splits_tensors(block: Any) -> bool:
    if not isinstance(block, dict):
        return switched_on(block)
    return _above_one(block.get("autotp_size")) or _above_one(block.get("tp_size")) or _splits_tensors(block.get("tp"))


def _flattened(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in sorted(block.items(), key=lambda item: str(item[0])):
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


# Ranks may differ in these: each host has its own disks and memory, and only rank 0 writes logs and reports.
_MAY_DIFFER_BY_RANK = (
    *(".nvme_path", ".pin_memory"),
    *(".output_path", ".job_name", "wandb.project", "wandb.group", "wandb.team", "audit.output"),
    "flops_profiler.output_file",
    *(".cpu_offload", ".cpu_offload_param"),  # Old spellings, which are compared under their new ones.
)


class Settings(Block):
    train_batch_size: Positive | None = works(None, "Samples in one update, over all ranks.")
    train_micro_batch_size_per_gpu: Positive | None = works(None, "Samples in one forward on one rank.")
    gradient_accumulation_steps: Positive | None = works(None, "Micro-batches in one update.")
    managed_gradient_accumulation: bool = works(True, "If false, every `step` updates. Losses are still averaged.")
    gradient_clipping: Amount = works(
        1.0, "The largest gradient norm; 0 or `null` is off. The default yields to the script."
    )
    communication_data_type: blocks.DtypeName | None = works(
        None, "Gradients travel as `fp32`, `bf16` or `fp16`, and the sum over ranks may round to it."
    )
    dataloader_drop_last: bool = works(False, "The loader made from `training_data` drops a short last batch.")
    steps_per_print: Positive | None = works(None, "Print a line of progress every this many steps.")
    wall_clock_breakdown: bool = works(False, "Report the time of each phase of a step.")
    sequence_parallel_size: Positive = works(1, "The script gives this many ranks a slice each of one sequence.")
    data_parallel_size: Count | None = works(None, "With that key, it must be the number of such groups.")
    seq_parallel_communication_data_type: blocks.DtypeName | None = works(
        None, "Replaces `communication_data_type` when sequences are split."
    )

    zero: Zero = works(Zero, "", "zero_optimization")
    expert_parallel: ExpertParallel = works(ExpertParallel, "")
    fp16: blocks.Fp16 = works(blocks.Fp16, "")
    bf16: blocks.Bf16 = works(blocks.Bf16, "", "bf16", "bfloat16")
    torch_autocast: blocks.TorchAutocast = works(blocks.TorchAutocast, "")
    data_types: blocks.DataTypes = works(blocks.DataTypes, "")
    optimizer: OptimizerRecipe | None = works(None, "")
    scheduler: ScheduleRecipe | None = works(None, "")
    activation_checkpointing: blocks.ActivationCheckpointing = works(blocks.ActivationCheckpointing, "")
    checkpoint: blocks.Checkpoint = works(blocks.Checkpoint, "")
    tensorboard: blocks.LogFolder = works(blocks.LogFolder, "")
    csv_monitor: blocks.LogFolder = works(blocks.LogFolder, "")
    wandb: blocks.Wandb = works(blocks.Wandb, "")
    flops_profiler: blocks.FlopsProfiler = works(blocks.FlopsProfiler, "")
    comms_logger: blocks.CommsLogger = works(blocks.CommsLogger, "")
    audit: blocks.Audit = works(blocks.Audit, "")
    truezero: blocks.OwnSettings = works(blocks.OwnSettings, "")

    other_keys = (
        no_effect("zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", "Any optimizer works, offloaded too."),
        no_effect("prescale_gradients gradient_predivide_factor", "Gradients are scaled once, in the update."),
        no_effect("sparse_gradients", "Sparse gradients need no setting."),
        no_effect(
            "aio disable_allgather allgather_size disable_python_gc graph_harvesting timers vocabulary_size",
            "Tunes DeepSpeed's internals.",
        ),
        no_effect("dump_state memory_breakdown", "Use `truezero check` and `steps_per_print`."),
        no_effect("log_level", "Set `TRUEZERO_LOG_LEVEL`."),
        no_effect("pipeline", "Matters only with pipeline parallelism."),
        no_effect("use_data_before_expert_parallelism", "Experts are always spread over consecutive ranks."),
        no_effect(
            "zero_optimization.reduce_bucket_size zero_optimization.stage3_prefetch_bucket_size "
            "zero_optimization.stage3_param_persistence_threshold train_step_batch_size",
            "DeepSpeed ignores this top-level key too.",
        ),
        refused("tensor_parallel", "Tensor parallelism is not supported. Use stage 3.", when=_splits_tensors),
        refused("hybrid_engine", "The hybrid inference engine is not supported. `generate` works without it."),
        refused(
            "compile",
            "DeepCompile (`deepcompile`) is not supported. Call `engine.compile()`, which needs no settings.",
            when=lambda block: isinstance(block, dict) and switched_on(block.get("deepcompile")),
        ),
        refused(
            "gradient_allreduce_op",
            "Only `mean` is supported. For a sum, multiply the loss by the number of ranks.",
            when=lambda value: str(value).lower() != "mean",
        ),
        refused("deterministic_mode", "Not supported as a setting. Call `torch.use_deterministic_algorithms(True)`."),
        refused("amp", "Apex AMP is not supported. Use `bf16`, `fp16` or `torch_autocast`."),
        refused("quantization hifloat8 low_precision", "8-bit matrix products are not supported. Remove the block."),
        refused("sparse_attention", "Sparse attention kernels are not supported. Remove the block."),
        refused(
            "compression_training quantize_training eigenvalue weight_quantization",
            "Model compression is not supported. Remove the block.",
        ),
        refused(
            "data_efficiency curriculum_learning progressive_layer_drop",
            "Curricula, token dropping and layer dropping are not supported. Remove the block.",
        ),
        refused("autotuning", "Autotuning is not supported. `truezero plan` recommends a config."),
        refused("elasticity", "Elastic batch sizes are not supported. Set the batch sizes yourself."),
        ignored("nebula datastates_ckpt", "Checkpoints are saved as usual. `checkpoint.async_save` is faster."),
        ignored("comet", "Nothing is sent to Comet. Use `tensorboard`, `csv_monitor` or `wandb`."),
    )

    @field_validator("steps_per_print", mode="before")
    @classmethod
    def _never_print(cls, steps: Any) -> Any:
        return None if steps in (0, math.inf, "inf") else steps  # accelerate passes infinity.

    @field_validator("sequence_parallel_size", mode="before")
    @classmethod
    def _zero_is_off(cls, size: Any) -> Any:
        return size if switched_on(size) else 1

    @model_validator(mode="after")
    def _no_contradictions(self) -> Self:
        if self.fp16.enabled and self.bf16.enabled:
            raise ValueError("The fp16 and bf16 blocks are both enabled. Keep one")
        if self.bf16.enabled and self.bf16.bf16_optimizer_states and not self.bf16.bf16_master_weights_and_grads:
            raise ValueError("bf16_optimizer_states needs bf16_master_weights_and_grads too")
        total, micro = self.train_batch_size, self.train_micro_batch_size_per_gpu
        per_rank = (micro or 1) * (self.gradient_accumulation_steps or 1)
        if total and total % per_rank:
            raise ValueError(
                f"No number of ranks gives train_batch_size {total}: it is no multiple of "
                f"train_micro_batch_size_per_gpu {micro or 1} x "
                f"gradient_accumulation_steps {self.gradient_accumulation_steps or 1} = {per_rank}"
            )
        return self

    @property
    def dtype_name(self) -> str:
        return "bf16" if self.bf16.enabled else "fp16" if self.fp16.enabled else "fp32"

    @property
    def dtype(self) -> "torch.dtype":
        """The dtype of the weights that the model computes with."""
        return blocks.torch_dtype(self.dtype_name)

    @property
    def has_16_bit_masters(self) -> bool:
        in_fp16 = self.fp16.enabled and self.fp16.fp16_master_weights_and_grads
        return in_fp16 or (self.bf16.enabled and self.bf16.bf16_master_weights_and_grads)

    @property
    def has_16_bit_moments(self) -> bool:
        return self.bf16.enabled and self.bf16.bf16_optimizer_states

    @property
    def communication_dtype(self) -> "torch.dtype | None":
        name = (self.sequence_ranks > 1 and self.seq_parallel_communication_data_type) or self.communication_data_type
        return blocks.torch_dtype(name) if name else None

    @property
    def sequence_ranks(self) -> int:
        """How many consecutive ranks share each sequence, whether the script or the engine slices it."""
        return self.sequence_parallel_size * self.truezero.sequence_parallel

    @property
    def expert_ranks(self) -> int:
        """Over how many consecutive ranks each layer's experts are spread."""
        return self.expert_parallel.autoep_size if self.expert_parallel.enabled else 1

    @property
    def buffer_dtype(self) -> "torch.dtype | None":
        return blocks.torch_dtype(self.data_types.buffer_dtype) if self.data_types.buffer_dtype else None

    @property
    def scales_loss(self) -> bool:
        return self.fp16.enabled or self.autocast_dtype == blocks.torch_dtype("fp16")

    @property
    def autocast_dtype(self) -> "torch.dtype | None":
        if not self.torch_autocast.enabled:
            return None
        if self.torch_autocast.dtype:
            return blocks.torch_dtype(self.torch_autocast.dtype)
        import torch

        device = torch.accelerator.current_accelerator(check_available=True)
        return torch.get_autocast_dtype(device.type if device else "cpu")

    @property
    def rank_timeout_seconds(self) -> float:
        return self.truezero.rank_timeout_seconds

    @property
    def max_skipped_steps(self) -> int:
        return self.truezero.max_skipped_steps

    def batch(self, world_size: int) -> Batch:
        """Derive the batch sizes that the config leaves out. A size that cannot be derived defaults to 1."""
        total, micro = self.train_batch_size, self.train_micro_batch_size_per_gpu
        accumulation, groups = self.gradient_accumulation_steps, self._sequence_groups(world_size)
        product = (micro or 1) * (accumulation or 1) * groups
        if total is None:
            return Batch(product, micro or 1, accumulation or 1)
        missing_factor, remainder = divmod(total, product)
        if remainder or (micro and accumulation and total != product):
            given = {"train_micro_batch_size_per_gpu": micro, "gradient_accumulation_steps": accumulation}
            factors = "".join(f"{name} {value} x " for name, value in given.items() if value)
            relation = "equal" if micro and accumulation else "be a multiple of"
            who = "rank(s)" if groups == world_size else "sequence-parallel group(s)"
            raise ConfigError(
                f"train_batch_size is {total}, but must {relation} {factors}{groups} {who} = {product}. "
                "Change one of them, or leave train_batch_size out."
            )
        if micro is None:
            return Batch(total, missing_factor, accumulation or 1)
        return Batch(total, micro, accumulation or missing_factor)

    def shared_by_ranks(self, world_size: int) -> dict[str, Any]:
        """Every effective setting that all ranks must have alike, by its path."""
        total, micro, accumulation = self.batch(world_size)
        effective = self.model_dump() | {
            "train_batch_size": total,
            "train_micro_batch_size_per_gpu": micro,
            "gradient_accumulation_steps": accumulation,
        }
        effective["zero_optimization"] = effective.pop("zero")
        return {path: value for path, value in _flattened(effective) if not path.endswith(_MAY_DIFFER_BY_RANK)}

    def _sequence_groups(self, ranks: int) -> int:
        sliced, own = self.sequence_parallel_size, self.truezero.sequence_parallel
        if sliced > 1 and own > 1:
            raise ConfigError(
                f"truezero.sequence_parallel is {own}, but the script already slices its sequences over {sliced} ranks "
                "(through sp_size, mpu, mesh_param or sequence_parallel_size). Keep one of the two."
            )
        check_divides("sequence_parallel_size" if sliced > 1 else "sequence_parallel", sliced * own, ranks, "ranks")
        if sliced > 1 and self.data_parallel_size not in (None, 0, ranks // sliced):
            raise ConfigError(
                f"data_parallel_size is {self.data_parallel_size}, but {ranks} ranks make {ranks // sliced} groups of "
                f"sequence_parallel_size {sliced}. Correct it, or leave it out."
            )
        return ranks // (sliced * own)


def check_divides(key: str, size: int, total: int, what: str) -> None:
    if total % size:
        fitting = ", ".join(str(count) for count in range(1, total + 1) if total % count == 0)
        raise ConfigError(f"{key} is {size}, which does not divide the {total} {what}. Choose one of {fitting}.")
