"""What `truezero export` writes beside the model: peft adapters, the tokenizer, and plain optimizer state."""

import os
import re
from pathlib import Path
from typing import Any

import safetensors.torch

from truezero.checkpoint import disk
from truezero.checkpoint.contents import WEIGHT, Checkpoint, OptimizerRecord, optimizer_key
from truezero.checkpoint.export import ModelView
from truezero.errors import CheckpointError

OPTIMIZER_FILE = "optimizer.pt"
_PREPROCESSING_FILE = re.compile(
    r"(tokenizer.*|special_tokens_map|added_tokens|vocab|merges|spiece|sentencepiece\.bpe|chat_template"
    r"|generation_config|(video_pre|pre)?processor_config)\.(json|txt|model|jinja)"
)
_LARGEST_TOKENIZER = 1 << 30


def write_adapters(model: ModelView, out: Path) -> list[Path]:
    """The folders that were written. As in peft, the default adapter goes into `out` and each other one below it."""
    run, folders = model.checkpoint.run, []
    sources = (source for adapter in run.adapters.values() for source in adapter["tensors"].values())
    taken = {model.keys.get(source) for source in sources if isinstance(source, str)}
    # Base weights that were trained too, such as new embeddings. peft loads them from the adapter's file.
    trained = {
        name: name
        for name, key in model.keys.items()
        if key == WEIGHT + name and name.startswith("base_model.") and key not in taken and name not in run.frozen
    }
    for name, adapter in run.adapters.items():
        if name != Path(name).name or name in ("", ".."):
            raise CheckpointError(f"The adapter's name {name!r} cannot name a folder. Load the checkpoint in Python.")
        wanted = adapter["tensors"] | trained
        if all(source in model.keys for source in wanted.values() if isinstance(source, str)):  # Unless it is frozen.
            tensors = {key: model.tensor(each) if isinstance(each, str) else each for key, each in wanted.items()}
            folders.append(folder := out if name == "default" else out / name)
            with disk.explained("write to", folder):
                disk.make_folder(folder)
            disk.write_durably(folder / "adapter_model.safetensors", safetensors.torch.save(tensors, {"format": "pt"}))
            disk.write_durably(folder / "adapter_config.json", adapter["config"].encode())
    return folders


def refuse_other_adapter(model: ModelView, out: Path) -> None:
    """Raise if `out` holds an adapter, which transformers would load in place of the new weights."""
    if "default" not in model.checkpoint.run.adapters and os.path.lexists(out / "adapter_config.json"):
        if model.has_peft_names:  # An older checkpoint of a peft run.
            return
        raise CheckpointError(f"{out} holds an adapter, which would load in place of this model. Give another folder.")


def read_tokenizer(source: Path) -> dict[str, bytes]:
    """The files of a tokenizer or processor, and the settings for generation."""
    with disk.explained("read", source):
        paths = sorted(path for path in source.iterdir() if _PREPROCESSING_FILE.fullmatch(path.name) and path.is_file())
    return {path.name: disk.read_small(path, _LARGEST_TOKENIZER) for path in paths}


def optimizer_state_dict(checkpoint: Checkpoint) -> dict[str, Any]:
    """What the optimizer's `state_dict()` would be in one process, with the names of the parameters in each group."""
    record, state, groups = _plain_optimizer(checkpoint), {}, []
    in_model = {name: position for position, name in enumerate(checkpoint.model_keys())}
    numbers: dict[str, int] = {}
    for group in record.groups:
        names = group.parameters
        names = names if record.is_ordered else sorted(names, key=lambda name: in_model.get(name, len(in_model)))
        groups.append(
            group.settings
            | {"params": [numbers.setdefault(name, len(numbers)) for name in names], "param_names": names}
        )
    for name, number in numbers.items():
        if saved := record.state.get(name):
            state[number] = saved.values | {
                key: checkpoint.read_whole(optimizer_key(name, key)) for key in saved.tensors
            }
    return {"state": state | record.own, "param_groups": groups}


def write_optimizer(state: dict[str, Any], out: Path) -> None:
    with disk.replacing(out / OPTIMIZER_FILE) as file:
        disk.save_pickle(state, file)


def _plain_optimizer(checkpoint: Checkpoint) -> OptimizerRecord:
    record = checkpoint.run.optimizer
    if record is None or checkpoint.optimizer_fault:
        fault = checkpoint.optimizer_fault or f"{checkpoint.folder} holds no optimizer state."
        raise CheckpointError(f"{fault} Export it without --optimizer.")
    is_wrapped = any("./" in key for state in record.state.values() for key in (*state.values, *state.tensors))
    if is_wrapped or any(state.has_objects for state in record.state.values()):
        raise CheckpointError(
            f"The state of {record.kind} holds objects or other optimizers, which only load_checkpoint can restore. "
            "Export without --optimizer."
        )
    return record
