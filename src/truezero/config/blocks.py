"""The small blocks of the config: precision, checkpoints, monitoring, and truezero's own."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from truezero.config.keys import (
    AS_NUMBER,
    LOWERCASE,
    Amount,
    Block,
    Count,
    PathText,
    Positive,
    no_effect,
    refused,
    switched_on,
    works,
)
from truezero.config.limits import NEVER_SECONDS
from truezero.config.memory import parse_amount
from truezero.errors import ConfigError

if TYPE_CHECKING:
    import torch

DEFAULT_TIMEOUT_SECONDS = 1800.0
# What torch calls the dtypes that a config can name.
TORCH_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_LONG_NAMES = {"float32": "fp32", "float": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


def short_dtype_name(dtype: Any) -> str:
    name = str(dtype).lower().removeprefix("torch.")
    return _LONG_NAMES.get(name, name)


def torch_dtype(name: str) -> "torch.dtype":
    import torch

    return getattr(torch, TORCH_NAMES[name])


DtypeName = Annotated[Literal["fp32", "fp16", "bf16"], BeforeValidator(short_dtype_name)]

_NARROW_MASTERS = (
    "Keep no fp32 copy of the weights. Each update is computed in fp32 and rounded, so small ones are lost."
)


class Fp16(Block):
    enabled: bool = works(False, "Compute in fp16, with fp32 master weights and loss scaling.")
    auto_cast: bool = works(False, "Cast floating-point inputs to fp16.")
    loss_scale: Amount = works(0.0, "A fixed loss scale; 0 makes it dynamic.")
    initial_scale_power: Annotated[int, Field(ge=0, le=127), AS_NUMBER] = works(
        16, "The dynamic scale starts at 2 to this power."
    )
    loss_scale_window: Positive = works(1000, "The scale doubles in the step after this many without overflow.")
    hysteresis: Count = works(2, "The scale starts to halve at this many overflows.")
    consecutive_hysteresis: bool = works(False, "A step without overflow resets that count.")
    min_loss_scale: Amount = works(1.0, "The lowest dynamic scale.")
    fp16_master_weights_and_grads: bool = works(False, _NARROW_MASTERS)


class Bf16(Block):
    enabled: bool = works(False, "Compute in bf16, with fp32 master weights.")
    bf16_master_weights_and_grads: bool = works(False, _NARROW_MASTERS)
    bf16_optimizer_states: bool = works(False, "Keep the optimizer's moments in bf16 too.")

    other_keys = (
        no_effect("immediate_grad_update", "Gradients are always added up as they arrive."),
        no_effect("check_grad_overflow check_overflow", "A step with non-finite gradients is always skipped."),
        no_effect(
            "auto_cast loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis "
            "min_loss_scale",
            "Belongs to fp16.",
        ),
    )


class TorchAutocast(Block):
    enabled: bool = works(False, "Run forward under `torch.autocast`.")
    dtype: Annotated[Literal["fp16", "bf16"], BeforeValidator(short_dtype_name)] | None = works(
        None, "`bf16` or `fp16`; without it, torch's default for the device."
    )

    other_keys = (no_effect("lower_precision_safe_modules", "Use `communication_data_type` for 16-bit traffic."),)


class DataTypes(Block):
    param_dtype: DtypeName | None = works(None, "Must be the dtype that the `fp16` and `bf16` blocks choose.")
    buffer_dtype: DtypeName | None = works(
        None, "Cast floating-point buffers to `fp32`, `bf16` or `fp16`. Running statistics of norms keep theirs."
    )

    other_keys = (
        no_effect("grad_accum_dtype", "Gradients accumulate in fp32."),
        refused("keep_in_fp32_modules", "Choosing fp32 weights by name is not supported. Use `torch_autocast`."),
    )


class ActivationCheckpointing(Block):
    cpu_checkpointing: bool = works(False, "Keep the inputs of checkpointed regions in host memory.")

    other_keys = (
        no_effect(
            "partition_activations contiguous_memory_optimization number_checkpoints",
            "Matters only with tensor parallelism.",
        ),
        no_effect("synchronize_checkpoint_boundary profile", "Use torch's profiler."),
    )


class Checkpoint(Block):
    use_node_local_storage: bool = works(False, "Saves only to a folder that all ranks see; refused otherwise.")
    tag_validation: Annotated[Literal["warn", "ignore", "fail"], LOWERCASE] = works(
        "warn", "`warn`, `ignore` or `fail` when ranks save under different tags."
    )
    async_save: bool = works(False, "Write in the background while training goes on. Not in DeepSpeed.")
    keep_last: Positive | None = works(None, "Keep only this many of the newest checkpoints. Not in DeepSpeed.")
    preemption_dir: PathText | None = works(
        None, "After SIGTERM or SIGUSR1, finish the step, save here and exit with status 75. Not in DeepSpeed."
    )

    other_keys = (
        no_effect("load_universal universal_skip_expert_fp32", "Checkpoints load on any number of ranks."),
        no_effect("parallel_write writer checkpoint_serialization", "There is one writer; see `async_save`."),
    )


class LogFolder(Block):
    enabled: bool = works(False, "Write each step's figures.")
    output_path: PathText = works("", "The folder for all runs.")
    job_name: PathText = works("DeepSpeedJobName", "This run's folder inside it.")


class Wandb(Block):
    enabled: bool = works(False, "Send each step's figures to Weights & Biases.")
    project: str = works("deepspeed", "The project. `WANDB_PROJECT` replaces the default.")
    group: str | None = works(None, "The group of runs.")
    team: str | None = works(None, "The entity.")


class FlopsProfiler(Block):
    enabled: bool = works(False, "Print the FLOPs of one step on rank 0, and its slowest operators.")
    profile_step: Count = works(1, "How many steps of this process go before it.")
    output_file: PathText | None = works(None, "Write that to this file instead.")

    other_keys = (
        no_effect("module_depth top_modules detailed", "The report lists operators, not modules."),
        no_effect("recompute_fwd_factor", "Recomputation is counted as it runs."),
    )


class CommsLogger(Block):
    enabled: bool = works(False, "Add what a rank sends to each step's figures. Prints every 10 steps by default.")
    verbose: bool = works(False, "Print every step.")

    other_keys = (no_effect("prof_all prof_ops debug", "All of truezero's collectives are counted, by their purpose."),)


class Audit(Block):
    enabled: bool = works(False, "Check that the run is right. The block itself, or `TRUEZERO_AUDIT=1`, sets it.")
    first_steps: Count = works(2, "How many steps to audit at the start. The step after a load or edit is too.")
    every: Positive | None = works(None, "Also audit every Nth step.")
    output: PathText | None = works(None, "Where to write the results as JSON, if not `truezero-audit.json`.")

    @field_validator("output")
    @classmethod
    def _names_a_file(cls, output: str | None) -> str | None:
        if output and not Path(output).name:
            raise ValueError("should name a file, not a folder")
        if output and os.path.expanduser(output).startswith("~"):
            raise ValueError("the path starts with the home folder of an unknown user")
        return output

    @model_validator(mode="after")
    def _obey_the_launcher(self) -> Self:
        self.enabled = self.enabled or switched_on(os.environ.get("TRUEZERO_AUDIT"))
        return self


def _at_most_never(seconds: float) -> float:
    return min(seconds, float(NEVER_SECONDS))


def _default_rank_timeout() -> float:
    text = os.environ.get("TRUEZERO_RANK_TIMEOUT") or str(DEFAULT_TIMEOUT_SECONDS)
    try:
        if float(text) > 0:
            return _at_most_never(float(text))
    except ValueError:
        pass
    raise ConfigError(f"TRUEZERO_RANK_TIMEOUT is {text!r}. Set it to a positive number of seconds.")


def _checked_text(parse: Callable[[Any], object], given: Any) -> str:
    parse(given)
    return str(given).strip()


def _from_launcher(variable: str, parse: Callable[[Any], object]) -> str | None:
    text = os.environ.get(variable)
    try:
        return _checked_text(parse, text) if text else None
    except ValueError as error:
        raise ConfigError(f"{variable} is {text!r}, but {error}.") from None


def parse_steps(given: Any) -> range:
    """From "7" or "5-7"."""
    found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", str(given).strip())
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise ValueError("should be a step or a range of them, counted from 1, such as 5-7")
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def _switch_or_size(given: Any) -> bool | int:
    text = str(given).strip().lower()
    if text in ("true", "false"):
        return text == "true"
    if not re.fullmatch(r"\d{1,15}(\.0*)?", text):
        raise ValueError("should be true, false or a number of tokens")
    return int(float(text)) or False


# True leaves the number of tokens to the engine.
SwitchOrSize = Annotated[bool | int, BeforeValidator(_switch_or_size)]

_FAST = {"remove_padding": True, "share_prefixes": True, "balance_tokens": True, "memory_budget": "90%"}


class OwnSettings(Block):
    fast: bool = works(False, "Sets the next three keys and a budget of 90%, unless given. `TRUEZERO_FAST=1` sets it.")
    remove_padding: bool = works(False, "Do not compute the positions that `attention_mask` leaves out.")
    share_prefixes: bool = works(False, "Compute once the tokens with which several rows begin.")
    balance_tokens: bool = works(False, "Let less busy ranks compute some of a rank's rows.")
    memory_budget: Annotated[str, BeforeValidator(lambda given: _checked_text(parse_amount, given))] | None = works(
        None, "Spend up to this much of each device on speed, such as `72GB` or `90%`. `TRUEZERO_MEMORY_BUDGET` wins."
    )
    rank_timeout_seconds: Annotated[float, Field(gt=0), AfterValidator(_at_most_never), AS_NUMBER] = works(
        _default_rank_timeout, "How long a rank waits for the others: `TRUEZERO_RANK_TIMEOUT`, or else 1800."
    )
    max_skipped_steps: Positive = works(20, "The run stops at this many non-finite steps among twice as many.")
    chunked_loss: SwitchOrSize | None = works(None, "Never hold all logits: `true`, or the tokens in a chunk.")
    tiled_mlp: SwitchOrSize | None = works(None, "Run MLPs and norms in tiles: `true`, or the tokens in a tile.")
    offload_activations: bool | None = works(None, "Keep the inputs of checkpoints in pinned host memory.")
    sequence_parallel: Positive = works(1, "This many ranks pass the same batch, and each computes a slice of it.")
    profile_steps: Annotated[str, BeforeValidator(lambda given: _checked_text(parse_steps, given))] | None = works(
        None, "Record these steps of this process, such as `5-6`, as one trace. `TRUEZERO_PROFILE_STEPS` wins."
    )

    _implied: frozenset[str] = PrivateAttr(frozenset())

    @model_validator(mode="after")
    def _obey_the_launcher_and_fast(self) -> Self:
        if budget := _from_launcher("TRUEZERO_MEMORY_BUDGET", parse_amount):
            self.memory_budget = budget
        if steps := _from_launcher("TRUEZERO_PROFILE_STEPS", parse_steps):
            self.profile_steps = steps
        if switched_on(os.environ.get("TRUEZERO_FAST")):
            self.fast = True
        if self.fast:
            for key in _FAST.keys() - self.model_fields_set:
                setattr(self, key, _FAST[key])
                self._implied |= {key}
        return self

    def is_implied(self, key: str) -> bool:
        """Whether only `fast` has set `key`. Such a key is left out where it cannot work, and never refused."""
        return key in self._implied
