"""What `"auto"` means under each key. It is a placeholder that Trainer or accelerate replaces before `initialize`.

A config is also read before they have done so, by `zero.Init` and `truezero check`. So a placeholder that they can
fill in is refused only when an engine is about to train with it. So is a `null` in place of a number to train with.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from truezero.config.keys import Verdict
from truezero.config.recipes import Recipe
from truezero.config.settings import Settings
from truezero.errors import ConfigError

_ZERO = "zero_optimization."
_TOTAL, _MICRO, _ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_PRECISION = ("fp16.enabled", "bf16.enabled")
_PLACEMENT = (f"{_ZERO}stage", f"{_ZERO}offload_optimizer.device", f"{_ZERO}offload_param.device")
_OPTIMIZER, _SCHEDULE = "optimizer.params.", "scheduler.params."

# Under these keys the default changes no result, and switches nothing off.
HARMLESS = frozenset(
    {
        f"{_ZERO}reduce_bucket_size",
        f"{_ZERO}stage3_prefetch_bucket_size",
        f"{_ZERO}stage3_param_persistence_threshold",
        f"{_ZERO}stage3_model_persistence_threshold",
        f"{_ZERO}stage3_max_live_parameters",
        f"{_ZERO}stage3_max_reuse_distance",
        f"{_ZERO}offload_optimizer.pin_memory",
        f"{_ZERO}offload_param.pin_memory",
        "communication_data_type",
        "seq_parallel_communication_data_type",
    }
)
# An "auto" under these keys is resolved elsewhere, which also raises if no value can be found.
_DERIVED = (
    "gradient_clipping",
    "data_parallel_size",
    f"{_SCHEDULE}warmup_min_lr",  # Trainer and accelerate always fill in the default, 0.
    f"{_ZERO}stage3_gather_16bit_weights_on_model_save",
    f"{_ZERO}offload_optimizer.nvme_path",
    f"{_ZERO}offload_param.nvme_path",
)
# Under these arguments `null` means that the value follows from another.
_MAY_BE_NULL = ("muon_lr", "adam_lr", "cycle_second_step_size", "cycle_second_stair_count", "last_batch_iteration")


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def judge_auto(path: str) -> tuple[Verdict, str]:
    """The verdict on an `"auto"` under the key at `path`, while Trainer or accelerate may still fill it in."""
    if path in HARMLESS or path in _DERIVED:
        return Verdict.WORKS, "Filled in by Trainer or accelerate, else the default."
    if path in (_TOTAL, _MICRO, _ACCUMULATION, *_PRECISION, *_PLACEMENT) or path.startswith((_OPTIMIZER, _SCHEDULE)):
        return Verdict.WORKS, "Filled in by Trainer or accelerate. A loop of your own must give a value."
    return Verdict.REFUSED, 'Nothing fills in an "auto" here. Give a value, or leave the key out.'


def precision_is_auto(config: Mapping[str, Any], settings: Settings) -> bool:
    """Whether the dtype is still open. With one 16-bit block enabled, the other can only be off."""
    return not (settings.fp16.enabled or settings.bf16.enabled) and any(path in _PRECISION for path in _autos(config))


def check_filled_in(config: Mapping[str, Any], settings: Settings, *, own_optimizer: bool, own_schedule: bool) -> None:
    """Refuse to train with a placeholder. The script's own optimizer or schedule replaces the config's whole block."""
    left = [path for path in _autos(config) if path not in _DERIVED]
    needed = [
        *_open_batch_sizes(settings, left),
        *(_PRECISION if precision_is_auto(config, settings) else ()),
        *_PLACEMENT[: 3 if settings.zero.stage == 3 else 2],
        *(path for path in left if path.startswith(_OPTIMIZER) and not own_optimizer),
        *(path for path in left if path.startswith(_SCHEDULE) and not own_schedule),
    ]
    if unfilled := [path for path in left if path in needed]:
        raise ConfigError(
            f'The config still has "auto" for {", ".join(unfilled)}. Trainer and accelerate fill those in, but a '
            'script that calls initialize() itself has to. Replace each "auto" with the value to train with.'
        )
    nulls = [
        *(path for path in _open_batch_sizes(settings, left) if path != _ACCUMULATION and config.get(path, 0) is None),
        *(() if own_optimizer else _null_params(config, "optimizer", settings.optimizer)),
        *(() if own_schedule else _null_params(config, "scheduler", settings.scheduler)),
    ]
    if nulls:
        raise ConfigError(
            f"The config has null for {', '.join(nulls)}. Give the value to train with, or remove the key to take the "
            "default."
        )


def _null_params(config: Mapping[str, Any], block: str, recipe: Recipe | None) -> list[str]:
    """The arguments for which a default would stand in. torch's own classes get a `null` as it is."""
    if recipe is None or recipe.type not in recipe.params_of:
        return []
    given, declared = config[block].get("params") or {}, recipe.params_of[recipe.type].model_fields
    # WarmupLR alone rises to the optimizer's rate without a `warmup_max_lr`.
    allowed = (*_MAY_BE_NULL, "warmup_max_lr") if recipe.type == "WarmupLR" else _MAY_BE_NULL
    return [f"{block}.params.{name}" for name in declared if given.get(name, 0) is None and name not in allowed]


def _open_batch_sizes(settings: Settings, left: list[str]) -> list[str]:
    """The batch sizes, unless two are known and give the third. An accumulation that is left out is 1."""
    has_accumulation = settings.gradient_accumulation_steps or _ACCUMULATION not in left
    known = [settings.train_batch_size, settings.train_micro_batch_size_per_gpu, has_accumulation]
    return [] if sum(map(bool, known)) >= 2 else [_TOTAL, _MICRO, _ACCUMULATION]


def _autos(block: Mapping[str, Any], prefix: str = "", depth: int = 3) -> Iterator[str]:
    """The paths of the placeholders in `block`, down to the depth of `optimizer.params.lr`."""
    for name, value in block.items():
        if is_auto(value):
            yield f"{prefix}{name}"
        elif isinstance(value, Mapping) and depth > 1:
            yield from _autos(value, f"{prefix}{name}.", depth - 1)
