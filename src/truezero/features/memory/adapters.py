"""Reads peft's adapters, and adds them to a model on the meta device, for `truezero plan`."""

import warnings
from pathlib import Path
from typing import Any

import torch

from truezero.errors import UsageError

_ALL_LINEAR = "all-linear"


def lora(model: Any, rank: int, targets: str | None) -> Any:
    """peft's config for LoRA. `targets` are names of modules, with commas between them."""
    if targets in (None, _ALL_LINEAR):
        return _peft().LoraConfig(r=rank, target_modules=_ALL_LINEAR)
    names, paths = str(targets).replace(",", " ").split(), [f".{path}" for path, _ in model.named_modules()]
    for name in names or [""]:  # peft would pass over a misspelt name if another matches.
        if not (name and any(path.endswith(f".{name}") for path in paths)):
            raise UsageError(
                f"--lora-target-modules names {name!r}, which {type(model).__name__} does not have. "
                f"Give {_ALL_LINEAR}, or some of {_matrices(model)}."
            )
    return _peft().LoraConfig(r=rank, target_modules=names)


def saved_adapter(name: str) -> tuple[str, Any] | None:
    """The base model and peft's config, if `name` is an adapter's folder or its name on the Hub."""
    from transformers.utils import find_adapter_config_file

    try:
        if find_adapter_config_file(name) is None:
            return None
    except (OSError, ValueError):  # Reading it as a model then says what is wrong with the name.
        return None
    peft = _peft()
    try:
        config = peft.PeftConfig.from_pretrained(name)
    except Exception as error:  # peft raises whatever its dataclasses do.
        raise UsageError(
            f"Cannot read the adapter_config.json of {name!r}: {error!r}. Save the adapter again, or give its base "
            "model with --lora-r."
        ) from error
    if config.peft_type is None or config.is_prompt_learning:
        kind = getattr(config.peft_type, "value", "unnamed")
        raise UsageError(
            f"Cannot plan the {kind} adapter in {name!r}. For a rough figure, give its base with --lora-r."
        )
    # transformers too prefers a model that lies beside the adapter.
    base = name if Path(name, "config.json").is_file() else config.base_model_name_or_path
    if not base or not isinstance(base, str):
        raise UsageError(f"The adapter in {name!r} names no base model. Set base_model_name_or_path in its config.")
    return base, config


def add_adapter(model: Any, config: Any) -> None:
    """Put a trainable adapter into `model`, and freeze the rest."""
    config.inference_mode, config.task_type = False, None
    if hasattr(config, "init_lora_weights"):  # PiSSA and its like would need the weights' values.
        config.init_lora_weights = True
    offered = _matrices(model)
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            _peft().get_peft_model(model, config)
    except Exception as error:  # Whatever the adapter's own code raises.
        raise UsageError(
            f"Cannot add the adapter to {type(model).__name__}. Choose its target modules from "
            f"{offered}. peft says: {str(error).strip().partition(chr(10))[0]:.300}"
        ) from error


def _matrices(model: Any) -> str:
    """The names of the modules that an adapter can go on."""
    paths = (name.split(".") for name, param in model.named_parameters() if param.ndim == 2)
    return ",".join(sorted({path[-2] for path in paths if path[1:] and path[-1] == "weight"}))


def _peft() -> Any:
    try:
        import peft
    except ImportError:
        raise UsageError("truezero plan adds adapters through peft. Run: pip install peft") from None
    return peft
