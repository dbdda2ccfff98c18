"""Where a merge reads its tensors: the checkpoint, and the base model's folder for the frozen ones."""

import contextlib
import copy
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
from torch import Tensor
from transformers import conversion_mapping, core_model_loading

from truezero.checkpoint import disk, packed
from truezero.checkpoint.contents import Checkpoint, TensorInfo
from truezero.checkpoint.export import CONFIG
from truezero.checkpoint.tensor_file import DTYPES
from truezero.errors import CheckpointError


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor that has not been read yet. Tied names share one of these."""

    info: TensorInfo
    read: Callable[[], Tensor]


def in_checkpoint(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Stored]:
    keys = checkpoint.model_keys()
    by_key = {key: Stored(checkpoint.tensors[key], partial(checkpoint.read_whole, key)) for key in keys.values()}
    return _dequantized({name: by_key[key] for name, key in keys.items()}, dtype)


def find_folder(name: str | None, revision: str | None = None) -> Path | None:
    """The model's own folder, or its snapshot in the Hub's cache. Nothing is downloaded."""
    if name and os.path.isfile(Path(name, CONFIG)):
        return Path(name)
    with contextlib.suppress(ValueError):  # a path is no valid name on the Hub
        if name and isinstance(found := huggingface_hub.try_to_load_from_cache(name, CONFIG, revision=revision), str):
            return Path(found).parent
    return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(disk.read_small(path, 64 << 20)))
    except (ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not a JSON object: {error}") from error


def config_parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A model's config and those of its parts, such as `text_config`."""
    return [config, *(part for part in config.values() if isinstance(part, dict) and "model_type" in part)]


def in_folder(folder: Path, model: Any, dtype: torch.dtype) -> dict[str, Stored]:
    """The folder's tensors, under the names and in the layout that `from_pretrained` would give them in `model`."""
    for part in config_parts(read_json(folder / CONFIG)):
        if (method := (part.get("quantization_config") or {}).get("quant_method", "bitsandbytes")) != "bitsandbytes":
            raise CheckpointError(f"The model in {folder} is quantised with {method}. Give an unquantised --base.")
    files = {name: stored for path in weight_files(folder) for name, stored in in_file(path).items()}
    return _converted(_dequantized(files, dtype), model)


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / file for file in sorted(set(read_json(index).get("weight_map", {}).values()))]
    raise CheckpointError(
        f"{folder} holds no weights. Download them, or for a merge give the base model's folder as --base."
    )


def in_file(path: Path) -> dict[str, Stored]:
    """Each read maps the file anew, since the pages of one open mapping would add up to the whole file."""
    try:
        return _in_pickle(path) if path.suffix == ".bin" else _in_safetensors(path)
    except Exception as error:  # Neither library has one class for a damaged file.
        raise CheckpointError(f"Cannot read {path}: {error}. Restore it from a copy.") from error


def _in_pickle(path: Path) -> dict[str, Stored]:
    def read(name: str) -> Tensor:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)[name]

    tensors = torch.load(path, map_location="meta", weights_only=True)
    return {name: Stored(TensorInfo(tuple(t.shape), t.dtype), partial(read, name)) for name, t in tensors.items()}


def _in_safetensors(path: Path) -> dict[str, Stored]:
    """The library checks the file. It does not do the reads, since it would parse the whole header for each."""
    with safetensors.safe_open(path, "pt") as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entries, base = {name: header[name] for name in list(checked.keys())}, file.tell()

    def read(info: TensorInfo, start: int) -> Tensor:
        data = torch.from_file(str(path), size=start + info.nbytes, dtype=torch.uint8, device="cpu")[start:]
        aligned = data.clone() if start % info.dtype.itemsize else data
        return aligned.view(info.dtype).view(info.shape)

    infos = {name: TensorInfo(tuple(entry["shape"]), DTYPES[entry["dtype"]]) for name, entry in entries.items()}
    return {
        name: Stored(info, partial(read, info, base + entries[name]["data_offsets"][0])) for name, info in infos.items()
    }


def _dequantized(tensors: Mapping[str, Stored], dtype: torch.dtype) -> dict[str, Stored]:
    """`tensors` with plain values in place of each packed weight and its scales."""

    def read(name: str) -> Tensor:
        return tensors[name].read()

    plain = dict(tensors)
    for name, stored in tensors.items():
        if scales := packed.scales_of(name, tensors):
            info = packed.unpacked_info(stored.info, scales, read, dtype)
            plain[name] = Stored(info, partial(packed.unpack, name, scales, read))
            for each in scales:
                del plain[each]
    return plain


def _converted(tensors: dict[str, Stored], model: Any) -> dict[str, Stored]:
    """Apply transformers' rules for loading, which rename tensors and, for instance, stack a layer's experts."""
    rules, wanted = conversion_mapping.get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    result: dict[str, Stored] = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for name in sorted(tensors, key=core_model_loading.dot_natural_key):
        new, pattern = core_model_loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, wanted
        )
        if new not in wanted:
            result[name] = tensors[name]
        elif pattern is None:
            result[new] = tensors[name]
        else:
            groups.setdefault(new, []).append((name, pattern))

    def convert(first: str, read: Callable[[Stored], Tensor]) -> dict[str, Tensor]:
        rule: Any = copy.deepcopy(by_pattern[groups[first][0][1]])
        for name, pattern in groups[first]:
            rule.add_tensor(first, name, pattern, partial(read, tensors[name]))
        made = rule.convert(first, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def read_converted(first: str, name: str) -> Tensor:
        return convert(first, lambda stored: stored.read())[name]

    for first in groups:
        for name, empty in convert(first, lambda stored: on_meta(stored.info)).items():
            result[name] = Stored(TensorInfo(tuple(empty.shape), empty.dtype), partial(read_converted, first, name))
    return result


def on_meta(info: TensorInfo) -> Tensor:
    return torch.empty(info.shape, dtype=info.dtype, device="meta")
