"""The merged model, as tensors that are computed when the export asks for them."""

import copy
import functools
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from truezero.checkpoint.adapters import checksum as checksum_of
from truezero.checkpoint.contents import WEIGHT, Checkpoint, TensorInfo
from truezero.checkpoint.export import CHUNK_BYTES, CONFIG, Weights, cast, set_dtype
from truezero.checkpoint.merge import skeleton, sources
from truezero.checkpoint.merge.skeleton import PREFIX, USE_PEFT
from truezero.checkpoint.merge.sources import Stored
from truezero.checkpoint.tensor_file import host_chunks
from truezero.errors import CheckpointError
from truezero.log import warn

# What peft's layers insert into the names of the base model's tensors.
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


class MergedModel(Weights):
    """What peft's `merge_and_unload` and then `save_pretrained` would write, with one layer in memory at a time.

    The constructor finds and checks every tensor, and reads almost none. `chunks` fills a copy of one of peft's layers
    and calls its own `merge`, so no variant of LoRA has code here.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype | None = None,
        base: str | None = None,
        adapters: Sequence[str] = (),
    ) -> None:
        self.checkpoint = checkpoint
        self.adapters = skeleton.choose_adapters(checkpoint, adapters)
        record = next(iter(self.adapters.values()))
        self._base_name = base or record["config"].get("base_model_name_or_path")
        revision = None if base else record["config"].get("revision") or record.get("revision")
        self.base_folder = sources.find_folder(self._base_name, revision)
        self.is_untied = False
        self._from_folder: dict[str, Stored] = {}
        self._generation_config = record.get("generation_config")
        saved = record.get("base_config")
        config = json.loads(saved) if saved else sources.read_json(self._folder("The model's config") / CONFIG)
        self._config = config
        for part in sources.config_parts(config):
            # The weights are written unquantised, and a run turns the cache off only for training.
            part.pop("quantization_config", None)
            part.pop("use_cache", None)
        try:
            self._bare, self._model = skeleton.base_model(self._config), skeleton.base_model(self._config)
            skeleton.add_adapters(self._model, self.adapters)
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"The run's model cannot be built from its configs: {error}\n{USE_PEFT}") from error
        self._layers = dict(_outermost_layers(self._model))
        self._held: dict[str, Tensor] = {}  # the last merged layer
        self._ready: dict[str, Tensor] = {}  # the last tensor, under its names in the files
        self._stored = self._find_tensors(prefer_base=base is not None)
        weights = {name for name, _ in self._bare.named_parameters(remove_duplicate=False)}
        infos = {name: self._source(name).info for name in self._bare.state_dict()}
        self.dtype = dtype or _prevailing_dtype([infos[name] for name in weights])
        infos |= {name: TensorInfo(infos[name].shape, dtype) for name in weights if dtype}
        self._compare_base(is_chosen=base is not None)
        self._lay_out(self._without_ties(infos))

    @property
    def reads_base(self) -> bool:
        return bool(self._from_folder)

    def generation_config(self) -> bytes | None:
        """The run's settings for `generate`, if the checkpoint has them."""
        if self._generation_config is None:
            return None
        kept = {
            key: each for key, each in self._generation_config.items() if key not in ("use_cache", "compile_config")
        }
        return (json.dumps(kept, indent=2) + "\n").encode()

    def config(self) -> bytes:
        config = copy.deepcopy(self._config)
        set_dtype(config, str(self.dtype).removeprefix("torch."))
        return (json.dumps(config, indent=2) + "\n").encode()

    def refuse_folder(self, out: Path) -> None:
        """Raise if `out` is the base model's folder."""
        trained_on = next(iter(self.adapters.values()))["config"].get("base_model_name_or_path")
        for folder in (self.base_folder, sources.find_folder(trained_on)):
            if folder and os.path.exists(out) and os.path.samefile(folder, out):
                raise CheckpointError(f"{out} holds the base model, which would be lost. Give another folder.")

    def chunks(self, name: str) -> Iterator[Tensor]:
        if name not in self._ready:
            self._ready = {}
            own = self._own_names[name]
            self._ready = self._as_saved(own, self._values(own))
        dtype = self.infos[name].dtype
        for chunk in self._ready.pop(name).reshape(-1).split(CHUNK_BYTES // dtype.itemsize):
            yield cast(name, chunk, dtype)

    def _folder(self, missing: str) -> Path:
        if self.base_folder is None:
            known = f"{self._base_name} is neither a model's folder nor in the Hub's cache"
            raise CheckpointError(
                f"{missing} must come from the base model, but {known if self._base_name else 'the run names none'}. "
                "Give its folder as --base, or fetch it with `hf download`."
            )
        return self.base_folder

    def _find_tensors(self, *, prefer_base: bool) -> dict[str, Stored]:
        """The source of each of the peft model's tensors that the merged one is made from."""
        checkpoint, bare = self.checkpoint, self._bare.state_dict(keep_vars=True)
        dtype = self._bare.config.dtype or torch.float32
        saved = {name.removeprefix(PREFIX): each for name, each in sources.in_checkpoint(checkpoint, dtype).items()}
        # Adapters left out of the merge also add `.base_layer` to names, so base tensors are looked up without it.
        plain = {_plain(name): each for name, each in saved.items()}
        frozen_keys = {WEIGHT + name for name in checkpoint.run.frozen}
        frozen = {_plain(name) for name, key in checkpoint.model_keys().items() if key in frozen_keys}
        in_folder = functools.cache(lambda folder: sources.in_folder(folder, self._bare, dtype))
        found = {}
        for name, empty in self._needed().items():
            own = _plain(name)
            stored, place = plain.get(own) if own in bare else saved.get(name), checkpoint.folder
            if own in bare and (stored is None or (prefer_base and own in frozen)):
                skeleton.refuse_changed_base(self.adapters)
                place = self._folder(own)
                tied = [own] + [other for other, tensor in bare.items() if tensor is bare[own]]
                stored = next((in_folder(place)[each] for each in tied if each in in_folder(place)), None)
                self._from_folder[own] = _checked(name, stored, empty, place)
            elif stored is None:
                raise CheckpointError(f"{place} lacks the adapter's {name}. Save without exclude_frozen_parameters.")
            found[name] = _checked(name, stored, empty, place)
        known, others = self._model.state_dict(), checkpoint.run.adapters.keys() - self.adapters.keys()
        for name in saved:
            is_replaced = prefer_base and _plain(name) in frozen
            if (
                name not in known
                and _plain(name) not in bare
                and others.isdisjoint(name.split("."))
                and not is_replaced
            ):
                kind = type(self._bare).__name__
                raise CheckpointError(f"{name} was saved, but has no place in a merged {kind}. {USE_PEFT}")
        return found

    def _compare_base(self, *, is_chosen: bool) -> None:
        """Notice a folder that has changed since the run, or a script that changed the weights after loading them."""
        run = self.checkpoint.run
        samples = {_plain(name): torch.tensor(values) for name, values in run.samples.items()}
        checksums = {_plain(name): value for name, value in run.checksums.items()}
        for name, stored in self._from_folder.items():
            if not _is_same(stored, samples.get(name), checksums.get(name)):
                problem = f"{name} in {self.base_folder} is not what the adapter was trained on."
                if not is_chosen:
                    raise CheckpointError(
                        f"{problem} Give the run's base model as --base, or save with the frozen weights if the script "
                        "changed them. To merge into this folder's weights anyway, give it as --base."
                    )
                warn(problem)
                return

    def _needed(self) -> dict[str, Tensor]:
        """The peft model's tensors, without the modules that `modules_to_save` replaces."""
        tensors = self._model.state_dict()
        return {name: empty for name, empty in tensors.items() if self._replacement(name, tensors) is None}

    def _replacement(self, name: str, names: Collection[str]) -> str | None:
        copies = (name.replace(".original_module.", f".modules_to_save.{adapter}.") for adapter in self.adapters)
        return next((each for each in copies if each != name and each in names), None)

    @functools.cached_property
    def _by_plain_name(self) -> dict[str, Stored]:
        return {re.sub(r"\.modules_to_save\.[^.]+", "", _plain(name)): each for name, each in self._stored.items()}

    def _source(self, name: str) -> Stored:
        """What the merged model's tensor `name` is before an adapter is added to it."""
        return self._by_plain_name[name]

    def _layer_of(self, name: str) -> str | None:
        return next((path for path in self._layers if name.startswith(path + ".")), None)

    def _values(self, name: str) -> Tensor:
        if name not in self._held:
            self._held = {}
            if (path := self._layer_of(name)) is None:
                return self._source(name).read()
            self._held = self._merged_layer(path)
        return self._held.pop(name)

    @torch.no_grad()
    def _merged_layer(self, path: str) -> dict[str, Tensor]:
        """Merges in fp32, so that a 16-bit weight is rounded once."""
        layer: Any = copy.deepcopy(self._layers[path])
        for name in layer.state_dict():
            if stored := self._stored.get(f"{path}.{name}"):
                values = stored.read()
                if values.is_floating_point():  # a copy, since the merge writes to it
                    values = values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
                owner, _, attribute = name.rpartition(".")
                module = layer.get_submodule(owner)
                is_weight = isinstance(getattr(module, attribute), nn.Parameter)
                setattr(module, attribute, nn.Parameter(values, requires_grad=False) if is_weight else values)
        try:
            merged = _unload(layer, list(self.adapters)).state_dict(prefix=path + ".")
        except (RuntimeError, ValueError, TypeError) as error:
            raise CheckpointError(f"peft cannot merge {path}: {str(error).rstrip('.')}. {USE_PEFT}") from error
        for name, values in merged.items():
            if not all(chunk.isfinite().all() for chunk in values.reshape(-1).split(CHUNK_BYTES)):
                raise CheckpointError(f"The merged {name} is not finite. Export an earlier checkpoint, with --tag.")
        return merged

    def _without_ties(self, infos: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
        """Leave out the copies of tied weights. If an adapter has made them differ, untie the model instead."""
        ties = self._bare.all_tied_weights_keys
        if all(self._are_equal(copied, original) for copied, original in ties.items()):
            return {name: info for name, info in infos.items() if name not in ties}
        self.is_untied = True
        for part in sources.config_parts(self._config):
            part["tie_word_embeddings"] = False
        if still_tied := skeleton.base_model(self._config).all_tied_weights_keys:
            kind = type(self._bare).__name__
            raise CheckpointError(f"{kind} always ties {min(still_tied)}, which the adapter has untied. {USE_PEFT}")
        return infos

    def _are_equal(self, *names: str) -> bool:
        if not any(map(self._layer_of, names)) and len(set(map(self._source, names))) == 1:
            return True
        return len({_digest(self._values(name)) for name in names}) == 1

    def _lay_out(self, infos: dict[str, TensorInfo]) -> None:
        """Name the tensors as `save_pretrained` does, which other programs expect: experts one by one, for instance."""
        empty = {name: sources.on_meta(info) for name, info in infos.items()}
        # transformers walks the whole model in each call, so one call finds all tensors that are at most renamed.
        saved = revert_weight_conversion(self._bare, dict(empty))
        saved_names = {id(part): saved_as for saved_as, part in saved.items()}
        self._renamed = {name: saved_names[id(tensor)] for name, tensor in empty.items() if id(tensor) in saved_names}
        self.infos, self._own_names = {}, {}
        for name, tensor in empty.items():
            for saved_as, part in self._as_saved(name, tensor).items():
                if saved_as in self.infos:
                    raise CheckpointError(f"{saved_as} joins several weights, which --merge cannot do. {USE_PEFT}")
                self.infos[saved_as], self._own_names[saved_as] = TensorInfo(tuple(part.shape), part.dtype), name
        if lacking := saved.keys() - self.infos.keys():
            raise CheckpointError(f"--merge cannot make {min(lacking)} from one weight. {USE_PEFT}")

    def _as_saved(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if name in self._renamed:
            return {self._renamed[name]: tensor}
        try:
            return revert_weight_conversion(self._bare, {name: tensor})
        except ValueError as error:
            raise CheckpointError(f"{name} cannot be converted without other weights: {error}. {USE_PEFT}") from error


def _plain(name: str) -> str:
    return _WRAPPED.sub("", name.removeprefix(PREFIX))


def _outermost_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield prefix + name, child
        else:
            yield from _outermost_layers(child, f"{prefix}{name}.")


def _unload(layer: Any, adapters: list[str]) -> nn.Module:
    """What `merge_and_unload` does for one layer."""
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=adapters)
    layer.merge(adapter_names=adapters)
    return layer.get_base_layer()


def _checked(name: str, stored: Stored | None, empty: Tensor, place: Path) -> Stored:
    fix = "Give the run's base model, unquantised, as --base. If the script changed that weight, save it too."
    if stored is None:
        raise CheckpointError(f"{place} lacks {name}. Save without exclude_frozen_parameters, or give another --base.")
    shape, dtype = stored.info.shape, stored.info.dtype
    if empty.is_floating_point() and (not dtype.is_floating_point or dtype.itemsize == 1):
        raise CheckpointError(f"{name} in {place} is quantised as {dtype}, which --merge cannot unpack. {fix}")
    if shape != empty.shape:
        raise CheckpointError(f"{name} has the shape {shape} in {place}, but {tuple(empty.shape)} in the run. {fix}")
    return stored


def _is_same(stored: Stored, sample: Tensor | None, checksum: int | None) -> bool:
    """Whether `stored` is the run's weight, which `from_pretrained` and the engine may each have cast."""
    if checksum is not None:
        values, casts = stored.read(), itertools.product((torch.float32, torch.bfloat16, torch.float16), repeat=2)
        chunks = values.reshape(-1).split(CHUNK_BYTES)
        return any(sum(checksum_of(each.to(one).to(two)) for each in chunks) == checksum for one, two in casts)
    return sample is None or torch.allclose(stored.read().flatten()[: len(sample)].float(), sample, 2**-7, 1e-7)


def _prevailing_dtype(infos: list[TensorInfo]) -> torch.dtype:
    """The dtype of most weights. A trained head is saved in fp32, and must not make the whole model load so."""
    return max({info.dtype for info in infos}, key=lambda dtype: sum(i.numel for i in infos if i.dtype == dtype))


def _digest(tensor: Tensor) -> str:
    digest = xxhash.xxh3_128()
    for chunk in host_chunks(tensor.float(), CHUNK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()
