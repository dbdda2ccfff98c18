"""Turns a checkpoint into ordinary model files, named as transformers names them."""

import contextlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import BinaryIO

import pydantic
import safetensors
import torch

from truezero.checkpoint import disk, packed, permissions
from truezero.checkpoint.contents import WEIGHT, Checkpoint, TensorInfo
from truezero.checkpoint.tensor_file import TensorFile, byte_view
from truezero.config.blocks import TORCH_NAMES, short_dtype_name, torch_dtype
from truezero.errors import CheckpointError, UsageError

CONFIG = "config.json"
_PUBLISH_LOCK = ".truezero-export.lock"
CHUNK_BYTES = 8 << 20
# peft's names, also inside a wrapper such as a LightningModule, or after transformers' `add_adapter`.
_ADAPTED = re.compile(r"(^|\.)(base_model|base_layer|lora_A)\.")
_PEFT_LAYER = re.compile(r"\.(base_layer\.|lora_A\.[^.]+\.weight$)")


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = short_dtype_name(dtype)
    if name not in TORCH_NAMES:
        raise UsageError(f"Cannot export as {dtype!r}. Choose float32, bfloat16 or float16.")
    return torch_dtype(name)


def parse_size(size: str | int) -> int:
    with contextlib.suppress(pydantic.ValidationError):
        if (nbytes := int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size))) > 0:
            return nbytes
    raise UsageError(f"{size!r} is not a file size. Write it like 5GB or 500MB.")


def cast(name: str, stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    chunk = stored.to(dtype)
    if dtype == torch.float16 and chunk is not stored and (chunk.isinf() & stored.isfinite()).any():
        raise CheckpointError(f"{name} has values too large for float16. Export as bfloat16 or float32.")
    return chunk


class Weights(ABC):
    """Named tensors from a checkpoint, which `write_model` reads one after another."""

    checkpoint: Checkpoint
    infos: dict[str, TensorInfo]
    is_partial = False  # whether this cannot stand in for the model that training began with

    @abstractmethod
    def chunks(self, name: str) -> Iterator[torch.Tensor]:
        """The tensor's elements in row-major order."""

    @property
    def nbytes(self) -> int:
        return sum(info.nbytes for info in self.infos.values())

    def tensor(self, name: str) -> torch.Tensor:
        info, done = self.infos[name], 0
        whole = torch.empty(info.numel, dtype=info.dtype, device="cpu")
        for chunk in self.chunks(name):
            whole[done : done + len(chunk)] = chunk
            done += len(chunk)
        return whole.view(info.shape)

    def state_dict(self, names: list[str] | None = None) -> dict[str, torch.Tensor]:
        return {name: self.tensor(name) for name in (self.infos if names is None else names)}


class ModelView(Weights):
    """The model in a checkpoint, by `state_dict()` name. Weights are cast to `dtype`; buffers keep their own."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype | None = None, exclude_frozen: bool = False) -> None:
        self.checkpoint, self.dtype = checkpoint, dtype
        left_out = {WEIGHT + name for name in checkpoint.run.frozen} if exclude_frozen else set()
        self.keys = {name: key for name, key in checkpoint.model_keys().items() if key not in left_out}
        # bitsandbytes may store its bytes as floats, which a cast would destroy.
        self.packed = {key for name, key in self.keys.items() if packed.scales_of(name, self.keys)}
        self.infos = {name: self._info(key) for name, key in self.keys.items()}
        self.is_partial = bool(left_out or checkpoint.run.excluded) or any(map(_ADAPTED.search, self.keys))

    @property
    def has_adapters(self) -> bool:
        """Whether the names are those of peft's layers, which `from_pretrained` does not know."""
        return bool(self.checkpoint.run.adapters) or any(map(_PEFT_LAYER.search, self.keys))

    def _info(self, key: str) -> TensorInfo:
        info = self.checkpoint.tensors[key]
        # Eight-bit floats are quantised weights, which mean nothing without their format.
        is_plain = info.dtype.is_floating_point and info.dtype.itemsize > 1 and key not in self.packed
        return TensorInfo(info.shape, self.dtype) if key.startswith(WEIGHT) and is_plain and self.dtype else info

    def chunks(self, name: str) -> Iterator[torch.Tensor]:
        key, info = self.keys[name], self.infos[name]
        step = CHUNK_BYTES // self.checkpoint.tensors[key].dtype.itemsize
        for start in range(0, info.numel, step):
            yield cast(name, self.checkpoint.read(key, start, min(start + step, info.numel)), info.dtype)

    def state_dict(self, names: list[str] | None = None) -> dict[str, torch.Tensor]:
        """Tied weights share one tensor."""
        names = list(self.keys) if names is None else names
        tensors = {key: self.tensor(name) for key, name in {self.keys[name]: name for name in names}.items()}
        return {name: tensors[self.keys[name]] for name in names}


def write_model(
    model: Weights,
    out: Path,
    *,
    max_file_bytes: int | None = 5 * 10**9,
    safetensors: bool = True,
    config: bytes | None = None,
    advance: Callable[[int], None] = lambda nbytes: None,
) -> list[Path]:
    """Write the weights and `config`, replacing those in `out` once all new files are on the disk. Returns the files.

    A model of the other format stays. Of several exports to one folder, the last to finish wins whole.
    """
    stem, suffix = ("model", "safetensors") if safetensors else ("pytorch_model", "bin")
    shards = _shards(model.infos, max_file_bytes)
    files = {f"{stem}-{index + 1:05}-of-{len(shards):05}.{suffix}": names for index, names in enumerate(shards)}
    if len(shards) == 1:
        files = {f"{stem}.{suffix}": shards[0]}
    index_file = f"{stem}.{suffix}.index.json"
    texts = {} if config is None else {CONFIG: config}
    if len(shards) > 1:
        weight_map = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": model.nbytes}, "weight_map": weight_map}
        texts[index_file] = (json.dumps(index, indent=2) + "\n").encode()
    with disk.explained("write to", out):
        if model.is_partial:
            refuse_to_lose_weights(out, model.infos, safetensors=safetensors)
        elif model.checkpoint.run.model_config_json is None:
            refuse_other_names(out, model.infos, safetensors=safetensors)
        # Beside the checkpoint, Trainer keeps this same model as safetensors.
        if not safetensors and out.resolve() != model.checkpoint.folder.resolve().parent:
            refuse_hidden_pickles(out)
        if config is not None:
            refuse_other_config(out, config)
        disk.make_folder(out)
        like = permissions.most_private(model_files(out, safetensors=safetensors))
        with disk.staging(out) as staged:
            for name, names in files.items():
                with staged.create(name, like) as file:
                    (write_safetensors if safetensors else _write_pickle)(model, names, file, advance)
            for name, text in texts.items():
                with staged.create(name, like) as file:
                    file.write(text)
            with disk.locked(out / _PUBLISH_LOCK):
                # The old index goes first and the new one comes last, so that old and new shards never load together.
                old = model_files(out, safetensors=safetensors)
                staged.publish(obsolete=[path for path in old if path.name not in files or len(files) > 1])
    return [out / name for name in staged.paths]


def model_config(model: ModelView, out: Path) -> bytes | None:
    """The `config.json` for `out`, from the one that was saved with the checkpoint or lies beside it, if any."""
    checkpoint = model.checkpoint
    beside = [path for path in [checkpoint.folder.parent / CONFIG] if os.path.isfile(path) and path.parent != out]
    beside += filter(is_model_config, [out / CONFIG])
    if checkpoint.run.model_config_json is None and not beside:
        return None
    try:
        config = dict(json.loads(checkpoint.run.model_config_json or disk.read_small(beside[0], 64 << 20)))
    except (ValueError, TypeError, RecursionError) as error:
        source = checkpoint.folder if checkpoint.run.model_config_json else beside[0]
        raise CheckpointError(f"The model's config in {source} is not a JSON object: {error}") from error
    if isinstance(method := config.get("quantization_config"), dict) and method.get("quant_method") == "torchao":
        del config["quantization_config"]  # The export has the dense values of torchao's weights.
    weights = [name for name, key in model.keys.items() if key.startswith(WEIGHT) and key not in model.packed]
    floats = {model.infos[name].dtype for name in weights}
    if floats := floats & set(map(torch_dtype, TORCH_NAMES)):
        # from_pretrained casts to this, so it must not be narrower than what the files hold.
        set_dtype(config, str(floats.pop() if len(floats) == 1 else torch.float32).removeprefix("torch."))
    return (json.dumps(config, indent=2) + "\n").encode()


def set_dtype(config: dict[str, object], dtype: str) -> None:
    config.pop("torch_dtype", None)
    config["dtype"] = dtype
    for name, value in config.items():
        if name.endswith("_config") and isinstance(value, dict) and "model_type" in value:
            set_dtype(value, dtype)


def _shards(infos: dict[str, TensorInfo], limit: int | None) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    size = 0
    for name, info in infos.items():
        if limit is not None and shards[-1] and size + info.nbytes > limit:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += info.nbytes
    return shards


def write_safetensors(model: Weights, names: list[str], target: BinaryIO, advance: Callable[[int], None]) -> None:
    file = TensorFile(target, {name: model.infos[name] for name in names})
    for name in file.offsets:
        for chunk in model.chunks(name):
            file.write(byte_view(chunk))
            advance(chunk.nbytes)
    file.finish()


def _write_pickle(model: Weights, names: list[str], target: BinaryIO, advance: Callable[[int], None]) -> None:
    disk.save_pickle(model.state_dict(names), target)
    advance(sum(model.infos[name].nbytes for name in names))


# What the output folder holds already, and whether the export may replace it.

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
