"""The `optimizer` and `scheduler` blocks, whose `type` decides which `params` there are.

Only the params that the config gives are passed on. Their defaults belong to the classes in `truezero.optim`.
"""

import contextlib
import difflib
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from truezero.config.keys import (
    AS_NUMBER,
    LOWERCASE,
    Amount,
    Block,
    Count,
    Key,
    Positive,
    Whole,
    no_effect,
    refused,
    switched_on,
    works,
)

_Beta = Annotated[float, Field(ge=0, lt=1), AS_NUMBER]
_PerGroup = Amount | list[Amount]


class _OptimizerParams(Block):
    lr: Amount | None = None
    weight_decay: Amount | None = None

    other_keys: ClassVar[tuple[Key, ...]] = (
        no_effect("foreach fused set_grad_none fp32_optimizer_states", "The engine chooses how the update runs."),
        refused("max_grad_norm", "Clipping is not the optimizer's job. Set `gradient_clipping` instead."),
    )


class _AdamParams(_OptimizerParams):
    betas: tuple[_Beta, _Beta] | None = None
    eps: Amount | None = None
    amsgrad: bool | None = None
    adam_w_mode: bool | None = None
    torch_adam: bool | None = None

    other_keys = (
        *_OptimizerParams.other_keys,
        refused(
            "bias_correction",
            "Adam without bias correction is not supported. Remove the key, or pass your own optimizer.",
            when=lambda value: not switched_on(value),
        ),
    )


class _SGDParams(_OptimizerParams):
    momentum: Amount | None = None
    dampening: Amount | None = None
    nesterov: bool | None = None


class _AdagradParams(_OptimizerParams):
    eps: Amount | None = None
    lr_decay: Amount | None = None
    initial_accumulator_value: Amount | None = None


class _LionParams(_OptimizerParams):
    betas: tuple[_Beta, _Beta] | None = None


class _LambParams(_OptimizerParams):
    betas: tuple[_Beta, _Beta] | None = None
    eps: Amount | None = None
    eps_inside_sqrt: bool | None = None
    bias_correction: bool | None = None
    max_coeff: Amount | None = None
    min_coeff: Amount | None = None

    other_keys = (*_OptimizerParams.other_keys, refused("amsgrad", "Lamb has no AMSGrad variant. Remove the key."))


class _MuonParams(_OptimizerParams):
    muon_lr: Amount | None = None
    adam_lr: Amount | None = None
    momentum: _Beta | None = None
    betas: tuple[_Beta, _Beta] | None = None
    eps: Amount | None = None
    adam_w_mode: bool | None = None

    other_keys = (
        *_OptimizerParams.other_keys,
        no_effect("ns_method torch_adam", "Muon and its Adam are always torch's."),
        refused("per_head_muon", "Orthogonalising each attention head apart is not supported. Remove the key."),
    )


class _ScheduleParams(Block):
    last_batch_iteration: Whole | None = None


class _WarmupParams(_ScheduleParams):
    warmup_num_steps: Count | None = None
    warmup_type: Annotated[Literal["log", "linear"], LOWERCASE] | None = None


class _WarmupLRParams(_WarmupParams):
    warmup_min_lr: _PerGroup | None = None
    warmup_max_lr: _PerGroup | None = None


class _WarmupDecayLRParams(_WarmupLRParams):
    # Trainer fills in 0 when it only evaluates, so 0 is refused only when the schedule is built.
    total_num_steps: Count | None = None

    needed_keys = ("total_num_steps",)


class _WarmupCosineLRParams(_WarmupParams):
    total_num_steps: Count | None = None
    warmup_min_ratio: Amount | None = None
    cos_min_ratio: Amount | None = None

    needed_keys = ("total_num_steps",)


class _LRRangeTestParams(_ScheduleParams):
    lr_range_test_min_lr: _PerGroup | None = None
    lr_range_test_step_size: Positive | None = None
    lr_range_test_step_rate: Amount | None = None
    lr_range_test_staircase: bool | None = None


class _OneCycleParams(_ScheduleParams):
    cycle_min_lr: _PerGroup | None = None
    cycle_max_lr: _PerGroup | None = None
    cycle_first_step_size: Positive | None = None
    cycle_second_step_size: Count | None = None
    cycle_first_stair_count: Count | None = None
    cycle_second_stair_count: Count | None = None
    decay_step_size: Count | None = None
    decay_lr_rate: Amount | None = None
    cycle_momentum: bool | None = None
    cycle_min_mom: _PerGroup | None = None
    cycle_max_mom: _PerGroup | None = None
    decay_mom_rate: Amount | None = None

    needed_keys = ("cycle_min_lr", "cycle_max_lr")


def _unquoted(value: Any) -> Any:
    """Parse quoted booleans and numbers. torch's classes would take "false" for true, and "10" for no milestone."""
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    if isinstance(value, str):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        with contextlib.suppress(ValueError):
            return int(value) if value.lstrip("-").isdigit() else float(value)
    return value


class Recipe(Block):
    """The name of a class and the arguments to build it with."""

    type: str
    params: dict[str, Any] = works(dict, "Its arguments.")

    params_of: ClassVar[dict[str, Any]]
    lacking: ClassVar[dict[str, str]] = {}
    torch_module: ClassVar[str]
    torch_base: ClassVar[str]
    # The subclasses of `torch_base`, for a process that has not imported torch.
    torch_classes: ClassVar[str]

    @classmethod
    def _types(cls) -> dict[str, str]:
        """All types by their lower-case names. torch's classes take torch's arguments, checked when they are built."""
        in_torch = cls.torch_classes.split()
        if base := getattr(module := sys.modules.get(cls.torch_module), cls.torch_base, None):
            classes = ((name, value) for name, value in vars(module).items() if isinstance(value, type))
            in_torch = [name for name, value in classes if issubclass(value, base) and value is not base]
        return {name.lower(): name for name in (*in_torch, *cls.params_of) if not name.startswith("_")}

    @classmethod
    def declared_keys(cls, given: Mapping[str, Any]) -> list[Key]:
        params = cls.params_of.get(cls._types().get(str(given.get("type")).lower(), ""))
        return [replace(key, block=params) if key.field == "params" else key for key in super().declared_keys(given)]

    @field_validator("type")
    @classmethod
    def _known_type(cls, name: str) -> str:
        types = cls._types()
        if name.lower() in types:
            return types[name.lower()]
        for lacking, reason in cls.lacking.items():
            if name.lower() in lacking.lower().split():
                raise ValueError(reason)
        close = difflib.get_close_matches(name.lower(), types, n=1, cutoff=0.7)
        hint = f"Did you mean {types[close[0]]}? " if close else ""
        raise ValueError(f"is unknown. {hint}Use {', '.join(cls.params_of)} or a class of {cls.torch_module}")

    @field_validator("params", mode="before")
    @classmethod
    def _given_params(cls, params: Any) -> Any:
        if isinstance(params, Block):
            return params.model_dump(exclude_unset=True)
        if isinstance(params, Mapping):
            given = {name: value for name, value in params.items() if not (isinstance(value, str) and value == "auto")}
            return {name: _unquoted(value) for name, value in given.items()}
        return params


class OptimizerRecipe(Recipe):
    type: str = works(..., "Adam, AdamW, SGD, Adagrad, Lion, Lamb, Muon, or another class of `torch.optim`.")

    other_keys = (no_effect("legacy_fusion", "The engine chooses how the update runs."),)
    params_of: ClassVar[dict[str, Any]] = {
        "Adam": _AdamParams,
        "AdamW": _AdamParams,
        "SGD": _SGDParams,
        "Adagrad": _AdagradParams,
        "Lion": _LionParams,
        "Lamb": _LambParams,
        "Muon": _MuonParams,
    }
    lacking: ClassVar[dict[str, str]] = {
        "OneBitAdam ZeroOneAdam OneBitLamb": "needs 1-bit communication, which is not supported. Use Adam or Lamb",
        "MuAdam MuAdamW MuSGD": "is not built from a config. Build it with the mup package and pass it to initialize",
        "DeepSpeed_Adam": "is a name that DeepSpeed itself has dropped. Write Adam",
    }
    torch_module, torch_base = "torch.optim", "Optimizer"
    torch_classes = """Adadelta Adafactor Adagrad Adam AdamW Adamax ASGD LBFGS Muon NAdam RAdam RMSprop Rprop SGD
        SparseAdam"""


class ScheduleRecipe(Recipe):
    type: str = works(..., "One of DeepSpeed's five schedules, or a class of `torch.optim.lr_scheduler`.")

    params_of: ClassVar[dict[str, Any]] = {
        "WarmupLR": _WarmupLRParams,
        "WarmupDecayLR": _WarmupDecayLRParams,
        "WarmupCosineLR": _WarmupCosineLRParams,
        "OneCycle": _OneCycleParams,
        "LRRangeTest": _LRRangeTestParams,
    }
    torch_module, torch_base = "torch.optim.lr_scheduler", "LRScheduler"
    torch_classes = """ChainedScheduler ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR ExponentialLR
        LambdaLR LinearLR MultiplicativeLR MultiStepLR OneCycleLR PolynomialLR ReduceLROnPlateau SequentialLR StepLR"""

    @field_validator("params")
    @classmethod
    def _positive_lengths(cls, params: dict[str, Any]) -> dict[str, Any]:
        for name in ("step_size", "step_size_up", "T_max"):  # torch's classes divide by these without a check.
            if isinstance(steps := params.get(name), int | float) and not steps > 0:
                raise ValueError(f"its {name} is {steps}, but must be a positive number of steps")
        return params
