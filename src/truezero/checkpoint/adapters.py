"""Notes at a save which tensors make up a peft model's adapters, so that an export needs no running model."""

import contextlib
import enum
import json
import sys
from typing import Any

import torch
from torch import Tensor, nn

from truezero.checkpoint.live import Entry, never_trained, plain_name
from truezero.log import warn_once
from truezero.plan.shard_plan import is_quantized

_SAMPLED_WEIGHTS = 16  # about two blocks. With offload, each may cost a read from the disk.
_SAMPLED_VALUES = 16
_CHUNK = 1 << 22  # in elements


def describe(model: nn.Module) -> dict[str, Any]:
    """For each adapter, its `config` as JSON and its `tensors`. All ranks call this, since peft reads some weights.

    `tensors` maps each key of peft's file to a name in the checkpoint, or to values that peft has computed. `resized`
    names frozen embeddings that the file needs too. The rest is for `checkpoint.merge`. Older checkpoints have only the
    first two.
    """
    peft, model = sys.modules.get("peft"), getattr(model, "_orig_mod", model)
    if peft is None or not isinstance(model, peft.PeftModel):
        return {}
    try:
        return {name: _describe(peft, model, name) for name in model.peft_config}
    except Exception as error:  # The checkpoint itself is whole without this.
        warn_once(f"truezero export will give no adapter for this run, because peft raised {error!r}.")
        return {}


def _describe(peft: Any, model: Any, adapter: str) -> dict[str, Any]:
    listed = nn.Module.state_dict(model, keep_vars=True)
    tensors_by_name = {name: value for name, value in listed.items() if torch.is_tensor(value)}
    names = {id(value): plain_name(name) for name, value in tensors_by_name.items()}
    with torch.no_grad():
        chosen = peft.get_peft_model_state_dict(model, dict(tensors_by_name), adapter, save_embedding_layers=False)
    tensors: dict[str, str | Tensor] = {
        plain_name(key): names.get(id(value)) or value.detach().to("cpu", copy=True) for key, value in chosen.items()
    }
    config = model.peft_config[adapter].to_dict() | {"inference_mode": True}
    text = json.dumps(config, default=_plain, indent=2, sort_keys=True) + "\n"
    embeddings = set(map(id, _embeddings(model))) if _is_resized(model.get_base_model()) else set()
    resized = [plain_name(name) for name, value in tensors_by_name.items() if id(value) in embeddings]
    return {"config": text, "tensors": tensors, "resized": resized} | _for_merging(peft, model, adapter)


def _embeddings(model: Any) -> list[Tensor]:
    """The frozen matrices of a transformers model's embedding and head."""
    try:
        layers = model.get_input_embeddings(), model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return []
    matrices = (param for layer in filter(None, layers) for param in layer.parameters() if param.ndim == 2)
    return [matrix for matrix in matrices if never_trained(matrix)]


def _is_resized(base: Any) -> bool:
    """Whether the vocabulary has another size than in the folder that the model was loaded from."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if base.name_or_path:
            loaded = type(base.config).from_pretrained(base.name_or_path, local_files_only=True)
            return bool(loaded.get_text_config().vocab_size != base.config.get_text_config().vocab_size)
    return False


def _for_merging(peft: Any, model: Any, adapter: str) -> dict[str, Any]:
    """What peft's config does not say: the state of the layers, and the base model as the script has changed it."""
    layers = {name: each for name, each in model.named_modules() if isinstance(each, peft.tuners.lora.LoraLayer)}
    scaling = {plain_name(name): each.scaling[adapter] for name, each in layers.items() if adapter in each.scaling}
    base = model.get_base_model()
    record = {
        "active": adapter in model.active_adapters,
        "merged": any(adapter in each.merged_adapters for each in layers.values()),
        "scaling": {name: float(value) for name, value in scaling.items()},
        "revision": getattr(getattr(base, "config", None), "_commit_hash", None),
    }
    # A subclass of the script's is merged as the class that it extends.
    kind = next((each for each in type(base).__mro__ if each.__module__.startswith("transformers.models.")), type(base))
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # The base model's folder has a config too.
        record["base_config"] = json.dumps(
            json.loads(base.config.to_json_string()) | {"architectures": [kind.__name__]}
        )
        # Trainer and trl add the tokens that end a chat's turn here.
        record["generation_config"] = json.loads(base.generation_config.to_json_string())
    return record


def checksums(model: nn.Module, frozen: list[Entry]) -> dict[tuple[str, int], int]:
    """The checksum of this rank's piece of each frozen weight, by its name and the piece's start.

    Merging and unmerging, as RL trainers do, rounds the weights under an adapter. So those have only `samples`.
    """
    embeddings, found = set(map(id, _embeddings(model))), {}
    for entry in frozen:
        is_adapted = ".base_layer." in entry.name and id(entry.tensor) not in embeddings
        if entry.tensor.is_floating_point() and not (is_adapted or is_quantized(entry.tensor)):
            start, piece = (
                (entry.info.piece.in_tensor.start, entry.info.master_piece()) if entry.info else (0, entry.tensor)
            )
            if piece.numel():
                found[entry.name, start] = checksum(piece)
    return found


def checksum(values: Tensor) -> int:
    """The sum of the values' bits in fp32, so that the checksums of pieces add up to that of the whole."""
    chunks = values.detach().reshape(-1).split(_CHUNK)
    return int(sum(chunk.float().view(torch.int32).sum() for chunk in chunks))


def samples(frozen: list[Entry]) -> dict[str, list[float]]:
    """The first values of the last few frozen matrices, for those that begin on this rank."""
    matrices = [(entry.name, info) for entry in frozen if (info := entry.info) and not is_quantized(entry.tensor)]
    matrices = sorted((each for each in matrices if len(each[1].shape) > 1), key=lambda each: each[1].order)
    return {
        name: info.master_piece()[:_SAMPLED_VALUES].float().tolist()
        for name, info in matrices[-_SAMPLED_WEIGHTS:]
        if info.piece.in_tensor.start == 0 < info.piece.in_tensor.stop
    }


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else value.value if isinstance(value, enum.Enum) else str(value)
