"""Presents a checkpoint written by DeepSpeed as whole tensors by name.

Stages 1 and 2 lay each optimizer group's parameters end to end and give each rank one stretch of the result.
Stage 3 cuts each parameter into equal, padded parts, and each rank lays its parts end to end.
"""

import argparse
import collections
import copy
import ctypes
import math
import mmap
import os
import pathlib
import pickle
import re
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from truezero.checkpoint import disk
from truezero.checkpoint.contents import (
    BUFFER,
    WEIGHT,
    Checkpoint,
    GroupRecord,
    OptimizerRecord,
    RunRecord,
    StateRecord,
    TensorInfo,
    optimizer_key,
)
from truezero.checkpoint.folder import deepspeed_files
from truezero.errors import CheckpointError

# The keys of a model file that are DeepSpeed's own. All others are the user's client state.
_OWN_KEYS = {
    *("module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"),
    *("shared_params", "lr_scheduler", "data_sampler", "random_ltd", "sparse_tensor_module_names", "skipped_steps"),
    *("global_steps", "global_samples", "dp_world_size", "mp_world_size", "ds_config", "ds_version"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info", "csr_tensor_module_names"),
}
_UNSUPPORTED = {
    "*mp_rank_0[1-9]_*": "tensor or pipeline parallelism",
    "layer_*": "pipeline or expert parallelism",
    "*expp_rank_*": "expert parallelism",
    "offloaded_tensors": "NVMe offload",
}


class DeepSpeedCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        for pattern, feature in _UNSUPPORTED.items():
            if found := next(folder.glob(pattern), None):
                raise CheckpointError(f"{found} was saved with DeepSpeed's {feature}, which truezero cannot read.")
        self.tensors, self.ties = {}, {}
        self._parts: dict[str, list[torch.Tensor]] = {}  # flat slices of the mapped files that make up each tensor
        self._paths: list[Path] = []
        self._models: list[dict[str, Any]] = []
        try:
            self._index()
        except CheckpointError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise CheckpointError(
                f"The files in {folder} are not those of one DeepSpeed checkpoint: {type(error).__name__}: {error}"
            ) from error
        self.identity = f"{self.run.global_steps} {[path.stat().st_size for path in self._paths]}"

    def check_files(self, rank: int = 0, ranks: int = 1) -> None:
        for path in self._paths[rank::ranks]:
            _check_file(path)

    def verify(self, ranges: Sequence[tuple[str, int, int]]) -> None:
        """DeepSpeed's checksums cover whole files, so `check_files` has done this."""

    def read_into(self, key: str, start: int, out: torch.Tensor) -> None:
        done = 0
        for part in _stretch(self._parts[key], start, out.numel()):
            _copy_out(part, out[done : done + len(part)])
            done += len(part)

    def client_state(self, rank: int = 0) -> dict[str, Any]:
        state = self._models[rank if rank < len(self._models) else 0]
        return copy.deepcopy({key: value for key, value in state.items() if key not in _OWN_KEYS})

    def close(self) -> None:
        self._parts, self._models = {}, []

    def _load(self, name: str) -> dict[str, Any]:
        self._paths.append(self.folder / name)
        return _load_file(self.folder / name)

    def _index(self) -> None:
        names = [path.name for path in deepspeed_files(self.folder)]
        partitioned = any(re.match(r"zero_pp_rank_.*model_states", name) for name in names)
        model_name = "zero_pp_rank_{}_mp_rank_00_model_states.pt" if partitioned else "mp_rank_00_model_states.pt"
        model = self._load(model_name.format(0))
        self.ranks = int(model["dp_world_size"])
        self._models = [model, *(self._load(model_name.format(r)) for r in range(1, self.ranks if partitioned else 1))]
        self._require_equal("step", [other["global_steps"] for other in self._models], self._paths)
        self.run = RunRecord(
            global_steps=model["global_steps"],
            global_samples=int(model.get("global_samples", 0)),
            skipped_steps=model["skipped_steps"],
            scheduler=copy.deepcopy(model.get("lr_scheduler")),
        )
        if model.get("param_shapes") is not None:
            prefix = "bf16_" if any(name.startswith("bf16_") for name in names) else ""
            files = [self._load(f"{prefix}zero_pp_rank_{r}_mp_rank_00_optim_states.pt") for r in range(self.ranks)]
            self._index_trained(model["param_shapes"], [file["optimizer_state_dict"] for file in files], partitioned)
        elif model.get("optimizer") is not None:
            self.optimizer_fault = "DeepSpeed saved it without ZeRO, and so without the parameters' names"
        self._index_rest_of_model(model, partitioned)

    def _index_trained(self, shapes: list[dict[str, Any]], shards: list[dict[str, Any]], partitioned: bool) -> None:
        first = shards[0]
        self.run.stage = (
            3 if partitioned else int(getattr(first.get("zero_stage"), "value", first.get("zero_stage", 1)))
        )
        for shard, path in zip(shards, self._paths[-self.ranks :], strict=True):
            counts = shard["partition_count"]
            if any(count != self.ranks for count in (counts if isinstance(counts, list) else [counts])):
                raise CheckpointError(
                    f"{path} is one of {counts} shards, but the checkpoint has {self.ranks} ranks. It is from another "
                    "save, or from a run that sharded within subgroups (MiCS, experts), which truezero cannot read."
                )
        if getattr(scaler := first.get("loss_scaler"), "dynamic", False):
            self.run.loss_scale = _loss_scale(vars(scaler))
        masters = [shard["fp32_flat_groups" if partitioned else "single_partition_of_fp32_groups"] for shard in shards]
        optimizers = [shard["optimizer_state_dict" if partitioned else "base_optimizer_state"] for shard in shards]
        if isinstance(optimizers[0], list):  # elastic_checkpoint keeps one state for each group, and no settings
            optimizers = [{"state": dict(enumerate(states)), "param_groups": []} for states in optimizers]
        groups = optimizers[0]["param_groups"]
        self.run.optimizer = OptimizerRecord(groups=[], state={})
        for group in groups:
            settings = copy.deepcopy({key: value for key, value in group.items() if key not in ("params", "step")})
            members = [name for index in group["params"] for name in shapes[index]]
            self.run.optimizer.groups.append(GroupRecord(parameters=members, settings=settings))
        for index, group_shapes in enumerate(shapes):
            paddings = first["param_alignment_paddings"][index] if first.get("param_alignment_paddings") else None
            flat = _FlatGroup(group_shapes, paddings, partitioned)
            for name, parts in flat.split([master[index] for master in masters]):
                self._add(WEIGHT + name, group_shapes[name], parts)
            states = [optimizer["state"].get(index, {}) for optimizer in optimizers]
            steps = [group["step"] for group in groups if index in group["params"] and "step" in group]
            self._index_state(flat, states, {"step": steps[0]} if steps else {})

    def _index_state(self, flat: "_FlatGroup", states: list[dict[str, Any]], shared: dict[str, Any]) -> None:
        """`shared` is the step count of those fused optimizers that keep it in the group."""
        assert self.run.optimizer is not None
        if not states[0]:
            return
        self._require_equal("step", [float(state.get("step", 0)) for state in states], self._paths[-self.ranks :])
        sliced = [name for name, value in states[0].items() if isinstance(value, torch.Tensor) and value.ndim]
        values = shared | {name: value for name, value in states[0].items() if name not in sliced}
        if "step" in values:  # the fused optimizers count in an int, torch's in a tensor
            values["step"] = torch.tensor(float(values["step"]), device="cpu")
        for state_name in sliced:
            try:
                for name, parts in flat.split([state[state_name] for state in states]):
                    self._add(optimizer_key(name, state_name), flat.shapes[name], parts)
            except (CheckpointError, ValueError):
                self.optimizer_fault = f"its {state_name} is not one number for each element of the weights"
        for name in flat.shapes:
            self.run.optimizer.state[name] = StateRecord(values=copy.deepcopy(values), tensors=sliced)

    def _index_rest_of_model(self, model: dict[str, Any], partitioned: bool) -> None:
        for name, shape in (model.get("frozen_param_shapes") or {}).items() if partitioned else ():
            fragments = [other["frozen_param_fragments"][name].reshape(-1) for other in self._models]
            self._add(WEIGHT + name, shape, _stretch(fragments, 0, math.prod(shape)))
            self.run.frozen.append(name)
        shared = dict(model.get("shared_params") or {})
        self.ties = {alias: name for alias, name in shared.items() if WEIGHT + alias not in self.tensors}
        buffers = set(model["buffer_names"])
        for name, value in model["module"].items():
            if WEIGHT + name in self.tensors or name in self.ties:
                continue
            if name.rpartition(".")[2] == "_extra_state" or not isinstance(value, torch.Tensor):
                self.run.extra_state[name] = copy.deepcopy(value)
            elif name in buffers:
                self._add(BUFFER + name, value.shape, [_flattened(value)])
            elif value.numel() or not partitioned:  # stage 3 leaves an empty tensor in place of each parameter
                self._add(WEIGHT + name, value.shape, [_flattened(value)])
                if self.run.optimizer is not None:
                    self.run.frozen.append(name)

    def _add(self, key: str, shape: Sequence[int], parts: list[torch.Tensor]) -> None:
        if min(shape, default=0) < 0 or sum(len(part) for part in parts) != math.prod(shape):
            raise CheckpointError(f"The files in {self.folder} do not hold all of {key}, of shape {tuple(shape)}.")
        if any(len(part) > 1 and part.stride(0) == 0 for part in parts):
            raise CheckpointError(f"{key} in {self.folder} claims more elements than its file holds.")
        self.tensors[key] = TensorInfo(tuple(shape), parts[0].dtype)
        self._parts[key] = parts

    def _require_equal(self, what: str, values: list[Any], paths: list[Path]) -> None:
        for value, path in zip(values, paths, strict=True):
            if value != values[0]:
                raise CheckpointError(
                    f"{path} is from {what} {value:g} and {paths[0].name} from {what} {values[0]:g}: "
                    "the folder mixes two saves. Load another checkpoint."
                )


class _FlatGroup:
    """Parameters that DeepSpeed keeps in one flat tensor on each rank."""

    def __init__(self, shapes: dict[str, Any], paddings: list[int] | None, partitioned: bool) -> None:
        self.shapes, self.paddings, self.partitioned = shapes, paddings or [0] * len(shapes), partitioned

    def split(self, flats: list[torch.Tensor]) -> Iterator[tuple[str, list[torch.Tensor]]]:
        offset = 0
        for (name, shape), padding in zip(self.shapes.items(), self.paddings, strict=True):
            numel = math.prod(shape)
            if self.partitioned:
                share = -(-numel // len(flats))
                yield name, _stretch([flat[offset : offset + share] for flat in flats], 0, numel)
                offset += share
            else:
                yield name, _stretch(flats, offset, numel)
                offset += numel + padding
        if any(flat.ndim != 1 or (self.partitioned and len(flat) != offset) for flat in flats):
            raise ValueError(f"a rank's share of {next(iter(self.shapes), 'a group')} has the wrong size")


def _stretch(flats: list[torch.Tensor], start: int, count: int) -> list[torch.Tensor]:
    """Views of `count` elements from `start` on, as if `flats` lay end to end. At least one, which has the dtype."""
    parts = []
    for flat in flats:
        if start < len(flat) and count:
            parts.append(flat.detach()[start : start + count])
            count -= len(parts[-1])
        start = max(start - len(flat), 0)
    return parts or [flats[0].detach()[:0]]


def _flattened(value: torch.Tensor) -> torch.Tensor:
    if value.nbytes > value.untyped_storage().nbytes() + (64 << 20):  # an expanded buffer is fine; a huge one is not
        raise ValueError(f"a tensor of shape {tuple(value.shape)} claims more elements than its file holds")
    return value.detach().contiguous().view(-1)


def _loss_scale(scaler: dict[str, Any]) -> dict[str, Any]:
    return {
        "scale": float(scaler["cur_scale"]),
        "good_steps": int(scaler["cur_iter"] - scaler["last_overflow_iter"] - 1),
        "patience": int(scaler["cur_hysteresis"]),
    }


# Opening the pickled files, with no DeepSpeed and without running code from them.

_MADV_PAGEOUT = 21  # a hint to Linux that never changes what the memory holds

_DEEPSPEED_CLASSES = (
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)


class StandIn:
    """Takes the place of one of DeepSpeed's classes: keeps the attributes of an object or the value of an enum."""

    def __init__(self, value: Any = None) -> None:
        self.value = value


def _allow_list() -> list[Any]:
    """What may be unpickled besides torch's own short list. All but the first line are common in client state."""
    allowed: list[Any] = [(type(name.rpartition(".")[2], (StandIn,), {}), name) for name in _DEEPSPEED_CLASSES]
    allowed += [argparse.Namespace, pathlib.PosixPath, collections.Counter, np.ndarray, np.dtype]
    allowed += [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
    for function in (np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]):
        name = function.__name__  # type: ignore[union-attr]
        allowed += [(function, f"numpy.core.multiarray.{name}"), (function, f"numpy._core.multiarray.{name}")]
    return allowed


_ALLOWED = _allow_list()


def _load_file(path: Path) -> dict[str, Any]:
    """The file's dict. Its tensors are mapped, not read."""
    os.close(disk.open_regular(path))
    already = torch.serialization.get_safe_globals()  # leaving the context would take these off the user's list
    try:
        with zipfile.ZipFile(path) as archive:
            if any(record.compress_type != zipfile.ZIP_STORED for record in archive.infolist()):
                raise zipfile.BadZipFile("it was compressed after it was saved")
        with torch.serialization.safe_globals([entry for entry in _ALLOWED if entry not in already]):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if refused:
            raise CheckpointError(
                f"{path} holds a pickled {refused[1]}, which is not on the allow-list, and loading it could run code. "
                "If you trust the file, pass that class to torch.serialization.add_safe_globals first."
            ) from None
        raise CheckpointError(f"{path} is damaged or was not written by DeepSpeed: {error}") from error
    if not isinstance(state, dict):
        raise CheckpointError(f"{path} was not written by DeepSpeed.")
    return state


def _check_file(path: Path) -> None:
    """Compare the file with the CRCs that torch wrote into it, which `torch.load` ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            for record in archive.infolist():
                if record.CRC:  # zero when torch was told not to compute them
                    with archive.open(record) as stream:
                        while stream.read(1 << 20):
                            pass
    except (OSError, EOFError, zipfile.BadZipFile) as error:
        raise CheckpointError(f"{path} is damaged: {error}. Restore the file or load another checkpoint.") from error


def _copy_out(mapped: torch.Tensor, out: torch.Tensor) -> None:
    """Copy a slice of a loaded tensor and let go of its pages, or the process would grow to the size of the files."""
    out.copy_(mapped)
    if sys.platform == "linux" and mapped.nbytes >= 16 * mmap.PAGESIZE:
        first = mapped.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(mapped.nbytes), _MADV_PAGEOUT)
