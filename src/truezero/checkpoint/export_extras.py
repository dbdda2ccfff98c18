"""What `truezero export` writes other than a model: peft adapters, the tokenizer, and plain optimizer state."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from truezero.checkpoint import disk
from truezero.checkpoint.contents import WEIGHT, Checkpoint, OptimizerRecord, optimizer_key
from truezero.checkpoint.export import ModelView, write_safetensors
from truezero.checkpoint.tensor_file import write_tensors
from truezero.errors import CheckpointError
from truezero.log import warn

OPTIMIZER_FILE = "optimizer.pt"
STATE_DICT_FILE = "state_dict.safetensors"
GENERATION_FILE = "generation_config.json"
_PREPROCESSING_FILE = re.compile(
    r"(tokenizer.*|special_tokens_map|added_tokens|vocab|merges|spiece|sentencepiece\.bpe|chat_template"
    r"|generation_config|(video_pre|pre)?processor_config)\.(json|txt|model|jinja)"
)
_TEMPLATES = "additional_chat_templates"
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
    if bad := [name for name in run.adapters if name != Path(name).name or name in ("", "..")]:
        raise CheckpointError(f"The adapter's name {bad[0]!r} cannot name a folder. Load the checkpoint in Python.")
    for name, adapter in run.adapters.items():
        resized = {each: each for each in adapter.get("resized", ())}
        if lost := [each for each in resized if each not in model.keys]:
            raise CheckpointError(
                f"The script resized {lost[0]}, so the adapter needs it, but it is frozen and was left out. "
                "Save and export with the frozen weights, or take the adapter that Trainer keeps beside the checkpoint."
            )
        wanted = adapter["tensors"] | trained | resized
        if not all(source in model.keys for source in wanted.values() if isinstance(source, str)):
            warn(f"The adapter {name!r} is left out, with the other frozen weights.")
            continue
        tensors = {key: model.tensor(each) if isinstance(each, str) else each for key, each in wanted.items()}
        folders.append(folder := out if name == "default" else out / name)
        with disk.explained("write to", folder):
            disk.make_folder(folder)
            with disk.staging(folder) as staged:
                with staged.create("adapter_model.safetensors") as file:
                    write_tensors(file, tensors)
                with staged.create("adapter_config.json") as file:
                    file.write(adapter["config"].encode())
                staged.publish()
    if not folders:
        raise CheckpointError("Every adapter was frozen and left out. Save and export with the frozen weights.")
    return folders


def write_state_dict(model: ModelView, out: Path, advance: Callable[[int], None]) -> None:
    """For adapters that the checkpoint does not describe. No `from_pretrained` takes this file for a model."""
    with disk.explained("write to", out):
        disk.make_folder(out)
    with disk.replacing(out / STATE_DICT_FILE) as file:
        write_safetensors(model, list(model.infos), file, advance)


def refuse_adapter(out: Path) -> None:
    """Raise if `out` holds an adapter, which transformers would load in place of the new weights."""
    if os.path.lexists(out / "adapter_config.json"):
        raise CheckpointError(f"{out} holds an adapter, which would load in place of this model. Give another folder.")


def read_tokenizer(source: Path) -> dict[str, bytes]:
    """The files of a tokenizer or processor, and the settings for generation."""
    with disk.explained("read", source):
        paths = sorted(path for path in source.iterdir() if _PREPROCESSING_FILE.fullmatch(path.name) and path.is_file())
        paths += sorted((source / _TEMPLATES).glob("*.jinja"))
    return {str(path.relative_to(source)): disk.read_small(path, _LARGEST_TOKENIZER) for path in paths}


def with_base_tokenizer(copied: dict[str, bytes], base: Path | None) -> dict[str, bytes]:
    """`copied`, and what it lacks from the base model's folder. The files of two tokenizers are never mixed."""
    found = read_tokenizer(base) if base else {}
    has_tokenizer = any(map(_is_of_tokenizer, copied))
    return {name: data for name, data in found.items() if not (has_tokenizer and _is_of_tokenizer(name))} | copied


def _is_of_tokenizer(name: str) -> bool:
    return name != GENERATION_FILE and not name.endswith("processor_config.json")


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
