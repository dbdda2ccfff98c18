"""Builds the optimizer and the schedule that a config names, with DeepSpeed's defaults."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from truezero import log
from truezero.config.recipes import OptimizerRecipe, ScheduleRecipe
from truezero.errors import ConfigError, UsageError
from truezero.optim import schedules
from truezero.optim.lamb import Lamb
from truezero.optim.lion import Lion
from truezero.optim.muon import Muon

__all__ = ["advance_schedule", "build_optimizer", "build_schedule"]

_Group = dict[str, Any]


def build_optimizer(
    recipe: OptimizerRecipe, params_or_groups: Iterable[Any], names: Mapping[nn.Parameter, str]
) -> Optimizer:
    """`names` tells Muon which matrices are embeddings and heads. The caller's group dicts are kept, except by Muon."""
    params, arguments = list(params_or_groups), dict(recipe.params)
    if not params:
        raise UsageError(
            f"The config asks for {recipe.type}, but there is no parameter to train. Pass model_parameters."
        )
    kind: Callable[..., Optimizer]
    if recipe.type in ("Adam", "AdamW"):
        decoupled = arguments.pop("adam_w_mode", True) or recipe.type == "AdamW"
        kind = torch.optim.AdamW if decoupled else torch.optim.Adam
        if not arguments.pop("torch_adam", False):
            arguments.setdefault("weight_decay", 0.0)  # torch's AdamW has 0.01.
    elif recipe.type == "Muon":
        kind, params = Muon, _split_for_muon(params, names)
    else:
        kind = {"Lion": Lion, "Lamb": Lamb}.get(recipe.type) or getattr(torch.optim, recipe.type)
    return _construct(kind, params, arguments, f"optimizer {recipe.type}")


def build_schedule(recipe: ScheduleRecipe, optimizer: Optimizer) -> Any:
    module = schedules if recipe.type in schedules.VALID_LR_SCHEDULES else torch.optim.lr_scheduler
    return _construct(getattr(module, recipe.type), optimizer, recipe.params, f"scheduler {recipe.type}")


def advance_schedule(schedule: Any, arguments: Mapping[str, Any]) -> None:
    if arguments or not isinstance(schedule, torch.optim.lr_scheduler.ReduceLROnPlateau):
        schedule.step(**arguments)
    else:
        log.warn_once('ReduceLROnPlateau needs a metric. Step it yourself, or pass step(lr_kwargs={"metrics": ...}).')


def _construct(kind: Callable[..., Any], target: Any, arguments: Mapping[str, Any], what: str) -> Any:
    signature = inspect.signature(kind)
    try:
        signature.bind(target, **arguments)
    except TypeError as error:
        takes = ", ".join(list(signature.parameters)[1:])
        raise ConfigError(f"The params of {what} do not fit: {error}. It takes {takes}.") from None
    try:
        return kind(target, **arguments)
    except ConfigError:
        raise
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Cannot build {what} from the params {dict(arguments)}: {error}") from error


def _split_for_muon(params: list[Any], names: Mapping[nn.Parameter, str]) -> list[_Group]:
    """Splits each group into hidden matrices and the rest. A group that sets `use_muon` has chosen for itself."""

    def is_hidden_matrix(param: Any) -> bool:
        name = names.get(param, "").lower()
        return param.ndim >= 2 and "embed" not in name and "lm_head" not in name

    halves = []
    for group in params if isinstance(params[0], dict) else [{"params": params}]:
        members = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
        for use_muon in (True, False):
            if half := [param for param in members if group.get("use_muon", is_hidden_matrix(param)) == use_muon]:
                halves.append({**group, "params": half, "use_muon": use_muon})
    return halves
