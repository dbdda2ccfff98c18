"""What the output folder of an export holds already, and whether the export may replace it."""

import contextlib
import json
import re
from collections.abc import Collection
from pathlib import Path

import safetensors
import torch

from truezero.checkpoint import disk
from truezero.errors import CheckpointError

CONFIG = "config.json"

_SAFETENSORS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_PICKLES = re.compile(r"pytorch_model(-\d{5}-of-\d{5})?\.bin(\.index\.json)?")


def model_files(out: Path, *, safetensors: bool) -> list[Path]:
    """The files of a model of one format, the index first."""
    pattern = _SAFETENSORS if safetensors else _PICKLES
    return sorted((path for path in out.glob("*") if pattern.fullmatch(path.name)), key=lambda p: p.suffix != ".json")


def refuse_to_lose_weights(out: Path, names: Collection[str], *, safetensors: bool) -> None:
    """Raise if `out` has weights that a partial export lacks. New safetensors would also hide old pickles."""
    affected = model_files(out, safetensors=False) + (model_files(out, safetensors=True) if safetensors else [])
    for path in (path for path in affected if path.suffix != ".json"):
        if lost := [name for name in _tensor_names(path) if name not in names]:
            raise CheckpointError(
                f"{path} has weights that this export lacks, such as {lost[0]}, and would be lost. The export holds "
                "an adapter or leaves frozen weights out, so it cannot replace a whole model. Give another folder."
            )


def refuse_other_names(out: Path, names: Collection[str], *, safetensors: bool) -> None:
    """Raise if the export shares no name with the model in `out`, as when a wrapper has prefixed every name."""
    old: list[str] = []
    for path in model_files(out, safetensors=safetensors) if is_model_config(out / CONFIG) else ():
        with contextlib.suppress(CheckpointError):
            old += _tensor_names(path)
    if old and set(old).isdisjoint(names):
        raise CheckpointError(
            f"The model in {out} would be lost, and its {CONFIG} does not fit this export, which has none of its "
            f"names, such as {old[0]}. Give another folder."
        )


def refuse_hidden_pickles(out: Path) -> None:
    if (found := model_files(out, safetensors=True)) and is_model_config(out / CONFIG):
        raise CheckpointError(
            f"from_pretrained would load {found[0]} in place of the new pytorch_model.bin. Give another folder, or "
            "replace that model with safe_serialization."
        )


def refuse_other_config(out: Path, config: bytes) -> None:
    if (out / CONFIG).is_file() and not is_model_config(out / CONFIG) and b'"model_type"' in config:
        raise CheckpointError(f"{out / CONFIG} is not a model's config, and would be replaced. Give another folder.")


def is_model_config(path: Path) -> bool:
    try:
        return "model_type" in json.loads(disk.read_small(path, 64 << 20))
    except (CheckpointError, ValueError, TypeError, RecursionError):
        return False


def _tensor_names(path: Path) -> list[str]:
    try:
        if path.suffix == ".bin":
            return list(torch.load(path, map_location="meta", weights_only=True))
        with safetensors.safe_open(path, "pt") as file:
            return list(file.keys())
    except Exception as error:
        raise CheckpointError(
            f"{path} cannot be read, so it may have weights that this export lacks. Remove it, or give another folder."
        ) from error
