"""Reads the files of `torch.save` and of `torch.distributed.checkpoint`, with no code run from them."""

import functools
import io
import math
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truezero.checkpoint import disk
from truezero.checkpoint.contents import TensorInfo
from truezero.errors import CheckpointError

_METADATA = ".metadata"
_DCP = "torch.distributed.checkpoint"
# All that the metadata of a distributed checkpoint is made of, beside torch's dtypes.
_METADATA_CLASSES = {
    f"{_DCP}.metadata": "Metadata MetadataIndex StorageMeta TensorStorageMetadata BytesStorageMetadata "
    "ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING",
    f"{_DCP}.filesystem": "_StorageInfo",
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
}


class Saved(NamedTuple):
    """A lazily read tensor. `read(start, stop)` returns that range of its flattened elements."""

    info: TensorInfo
    read: Callable[[int, int], Tensor]

    @classmethod
    def of(cls, info: TensorInfo, whole: Callable[[], Tensor]) -> "Saved":
        return cls(info, lambda start, stop: _last_read(whole)[start:stop])


@functools.lru_cache(1)
def _last_read(whole: Callable[[], Tensor]) -> Tensor:
    """A large tensor is asked for in several parts."""
    return whole().reshape(-1)


def forget_last_read() -> None:
    _last_read.cache_clear()


def load(path: Path) -> Any:
    """A file of `torch.save`. Its tensors are mapped, not read."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # torch has no one class for a damaged file.
        raise CheckpointError(f"{path} is damaged, or holds objects whose loading could run code: {error}") from error


def load_distributed(folder: Path) -> dict[str, Any]:
    """The nested dicts that `torch.distributed.checkpoint` has saved, with a `Saved` for each tensor.

    torch's own reader unpickles the metadata with no limits, so only `torch.load` is used, for the pieces.
    """
    try:
        metadata = _MetadataReader(io.BytesIO(disk.read_small(folder / _METADATA, 1 << 32))).load()
        places = {(index.fqn, tuple(index.offset or ())): place for index, place in metadata.storage_data.items()}
        tree: dict[Any, Any] = {}
        for key, entry in metadata.state_dict_metadata.items():
            *parents, last = (metadata.planner_data or {}).get(key, (key,))
            branch = functools.reduce(lambda branch, name: branch.setdefault(name, {}), parents, tree)
            if not hasattr(entry, "chunks"):
                branch[last] = _piece(folder, places[key, ()])
                continue
            pieces = [
                (chunk, functools.partial(_piece, folder, places[key, tuple(chunk.offsets)])) for chunk in entry.chunks
            ]
            info = TensorInfo(tuple(entry.size), entry.properties.dtype)
            if sum(math.prod(chunk.sizes) for chunk in entry.chunks) != info.numel:
                raise ValueError(f"the pieces of {key} do not add up to it")
            branch[last] = Saved(info, functools.partial(_from_pieces, info, pieces))
    except CheckpointError:
        raise
    except (pickle.UnpicklingError, EOFError, LookupError, AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{folder} is not a whole checkpoint of torch's: {error!r}") from error
    return tree


class _MetadataReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_CLASSES.get(module, "").split():
            raise pickle.UnpicklingError(f"it holds a pickled {module}.{name}, and loading that could run code")
        return super().find_class(module, name)


def _piece(folder: Path, place: Any) -> Any:
    path = folder / Path(place.relative_path).name
    try:
        with path.open("rb") as file:
            file.seek(place.offset)
            return torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)
    except Exception as error:
        raise CheckpointError(f"{path} is missing or damaged, or loading it could run code: {error}") from error


def _from_pieces(info: TensorInfo, pieces: list[tuple[Any, Any]], start: int, stop: int) -> Tensor:
    """Reads only the pieces that have some of the rows in question."""
    if not info.shape:
        return _last_read(pieces[0][1])[start:stop]
    width = math.prod(info.shape[1:])
    first, last = start // width, -(-stop // width)
    rows = torch.empty(last - first, *info.shape[1:], dtype=info.dtype, device="cpu")
    for chunk, read in pieces:
        (offset, *offsets), (size, *sizes) = chunk.offsets, chunk.sizes
        if (low := max(offset, first)) < (high := min(offset + size, last)):
            columns = (slice(at, at + length) for at, length in zip(offsets, sizes, strict=True))
            values = _last_read(read).view(chunk.sizes)[low - offset : high - offset]
            rows[(slice(low - first, high - first), *columns)] = values
    return rows.view(-1)[start - first * width : stop - first * width]
