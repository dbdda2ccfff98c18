"""Builds a run's peft model again on the meta device, and refuses the adapters that cannot be merged."""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import peft
import torch
import transformers

from truezero.checkpoint.contents import Checkpoint
from truezero.checkpoint.merge.sources import read_json
from truezero.errors import CheckpointError

PREFIX = "base_model.model."
USE_PEFT = "Export without --merge, and load the result with peft."
# These depend on the input, or on state or changes to the base model that the skeleton cannot have.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config"),
    *("layer_replication", "megatron_config", "monteclora_config", "use_qalora"),
)
# Values of `init_lora_weights` that leave the base weights alone. PiSSA and others subtract the adapter from them.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def choose_adapters(checkpoint: Checkpoint, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The records of the adapters to merge, with their configs parsed. By default those that were active."""
    records = {name: each | {"config": json.loads(each["config"])} for name, each in checkpoint.run.adapters.items()}
    records = records or _beside(checkpoint)
    if merged := [name for name, record in records.items() if record.get("merged")]:
        raise CheckpointError(f"The adapter {merged[0]!r} was merged at the save. Call unmerge_adapter() before it.")
    names = names or [name for name, record in records.items() if record.get("active", len(records) == 1)]
    if not names or not set(names) <= records.keys():
        raise CheckpointError(f"Choose what to merge with --adapter. The checkpoint has: {', '.join(records)}.")
    for name in names:
        config = records[name]["config"]
        if (kind := config.get("peft_type")) != "LORA":
            raise CheckpointError(f"--merge takes LoRA, but the adapter {name!r} is {kind}. {USE_PEFT}")
        if setting := next((key for key in _UNMERGEABLE if config.get(key)), None):
            raise CheckpointError(f"The adapter {name!r} cannot be merged, because it has {setting}. {USE_PEFT}")
    return {name: records[name] for name in names}


def _beside(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """DeepSpeed's checkpoints and those of format 1 describe no adapter, but Trainer keeps its config beside them."""
    if not any(name.startswith(PREFIX) for name in checkpoint.model_keys()):
        raise CheckpointError(f"{checkpoint.folder} was not saved from a PeftModel. Export it without --merge.")
    if not (path := checkpoint.folder.parent / "adapter_config.json").exists():
        raise CheckpointError(f"{checkpoint.folder} does not describe its adapter. Put the adapter's config at {path}.")
    return {"default": {"config": read_json(path)}}


def refuse_changed_base(adapters: dict[str, dict[str, Any]]) -> None:
    """Raise if the base model's folder cannot stand in for the frozen weights of the run."""
    for record in adapters.values():
        if (init := record["config"].get("init_lora_weights", True)) not in _PLAIN_INITS:
            raise CheckpointError(
                f"init_lora_weights={init!r} changed the base weights, so only those in a checkpoint fit this adapter. "
                f"Save with the frozen weights, and give no --base. Or: {USE_PEFT}"
            )


def base_model(config: dict[str, Any]) -> Any:
    name = (config.get("architectures") or [""])[0]
    if (kind := getattr(transformers, name, None)) is None:
        raise CheckpointError(f"transformers has no class {name!r}, and --merge runs no model's own code. {USE_PEFT}")
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(json.loads(json.dumps(config))))
    model.tie_weights()
    return model


def add_adapters(model: Any, adapters: dict[str, dict[str, Any]]) -> None:
    """Put peft's layers into `model`, with the scaling that they had in the run."""
    wrapper = None
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They were shown when the run began.
        for name, record in adapters.items():
            settings = record["config"] | {"init_lora_weights": True, "loftq_config": {}}
            config = peft.PeftConfig.from_peft_type(**settings)
            if wrapper is None:
                wrapper = peft.get_peft_model(model, config, name)
            else:
                wrapper.add_adapter(name, config)
    layers = dict(model.named_modules(prefix=PREFIX[:-1]))
    for name, record in adapters.items():
        for path, scaling in record.get("scaling", {}).items():
            if name in getattr(layers.get(path), "scaling", ()):
                layers[path].scaling[name] = scaling
