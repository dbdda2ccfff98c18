"""The manifest: which range of which tensor lies where, with checksums. Renaming it into place commits a save."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import xxhash
from pydantic import BaseModel, Field, StringConstraints, ValidationError

from truezero.checkpoint import disk
from truezero.checkpoint.contents import TensorInfo
from truezero.checkpoint.tensor_file import DTYPES
from truezero.errors import CheckpointError

NAME = "manifest.json"
FORMAT = "truezero-checkpoint"
VERSION = 1

BLOCK_BYTES = 1 << 20  # a piece has one checksum for each block, so any range of it can be verified alone
CHECKSUM_CHARS = 16

MAX_BYTES = 256 << 20
MAX_TENSORS = 2_000_000
MAX_RANKS = 65_536
MAX_DIMENSIONS = 32
MAX_KEY_CHARS = 4096
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit

DATA_FILE = r"rank\d{5}-[0-9a-f]{12}\.safetensors"

Count = Annotated[int, Field(strict=True, ge=0, lt=2**62)]
Key = Annotated[str, StringConstraints(max_length=MAX_KEY_CHARS)]


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


class FileEntry(BaseModel):
    name: Annotated[str, StringConstraints(pattern=f"^{DATA_FILE}$")]
    size: Count
    header_size: Annotated[Count, Field(le=MAX_HEADER_BYTES)]
    header_checksum: str


class PieceEntry(NamedTuple):
    start: Count  # in elements of the flattened tensor
    stop: Count
    file: Count  # an index into `Manifest.files`, and the rank that wrote it
    offset: Count  # in bytes from the start of that file
    checksums: str


class TensorEntry(BaseModel):
    dtype: str
    shape: Annotated[list[Count], Field(max_length=MAX_DIMENSIONS)]
    pieces: list[PieceEntry]

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(tuple(self.shape), DTYPES[self.dtype])


class Manifest(BaseModel):
    created_ns: Count
    files: Annotated[list[FileEntry], Field(min_length=1, max_length=MAX_RANKS)]
    tensors: Annotated[dict[Key, TensorEntry], Field(max_length=MAX_TENSORS)]
    ties: Annotated[dict[Key, Key], Field(max_length=MAX_TENSORS)] = {}


def merge(parts: Iterable[Manifest], ties: dict[str, str]) -> Manifest:
    """Join what the ranks wrote, in rank order."""
    first, *others = parts
    for part in others:
        first.files += part.files
        for key, entry in part.tensors.items():
            merged = first.tensors.setdefault(key, entry)
            if merged.info != entry.info:
                raise CheckpointError(f"The ranks disagree about {key}: {merged.info} and {entry.info}.")
            if merged is not entry:
                merged.pieces += entry.pieces
    for entry in first.tensors.values():
        entry.pieces.sort()
    first.ties = ties
    return first


def dump(manifest: Manifest, path: Path) -> bytes:
    """The bytes for `path`. What could not be loaded again is refused here, while the state is still in memory."""
    body = manifest.model_dump(mode="json")
    _validated(body, path)
    data = _compact({"format": FORMAT, "version": VERSION, "checksum": checksum(_compact(body)), "body": body})
    if len(data) > MAX_BYTES:
        raise CheckpointError(f"{path} would have {len(data):,} bytes; the limit is {MAX_BYTES:,}.")
    return data


def read(path: Path) -> Manifest:
    try:
        document = json.loads(disk.read_small(path, MAX_BYTES))
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise CheckpointError(f"{path} is not the manifest of a truezero checkpoint.")
        if document.get("version") != VERSION:
            raise CheckpointError(
                f"{path} is of format {document.get('version')!r:.40}, and this release reads format {VERSION}. "
                "Upgrade truezero to load a newer format."
            )
        intact = checksum(_compact(document.get("body"))) == document.get("checksum")
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {error}. Load another checkpoint.") from error
    if not intact:
        raise CheckpointError(f"{path} was altered: its checksum does not match. Load another checkpoint.")
    return _validated(document["body"], path)


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _validated(body: Any, path: Path) -> Manifest:
    try:
        manifest = Manifest.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise CheckpointError(
            f"{path} is invalid at {place:.200}: {first['msg']}, not {first['input']!r:.200}."
        ) from None
    if fault := _fault(manifest):
        raise CheckpointError(f"{path} is invalid: {fault}.")
    return manifest


def _fault(manifest: Manifest) -> str | None:
    """Pieces must tile each tensor and each file, so that a manifest cannot ask for more memory than its files hold."""
    if len({file.name for file in manifest.files}) != len(manifest.files):
        return "it lists a file twice"
    spans: list[list[tuple[int, int]]] = [[(0, file.header_size)] for file in manifest.files]
    for key, entry in manifest.tensors.items():
        if entry.dtype not in DTYPES:
            return f"{key} has the unknown dtype {entry.dtype!r:.40}"
        if not _tiles([(piece.start, piece.stop) for piece in entry.pieces], math.prod(entry.shape)):
            return f"the pieces of {key} do not make up its shape {entry.shape}"
        for piece in entry.pieces:
            size = (piece.stop - piece.start) * DTYPES[entry.dtype].itemsize
            if piece.file >= len(spans) or len(piece.checksums) != -(-size // BLOCK_BYTES) * CHECKSUM_CHARS:
                return f"a piece of {key} lacks its file or its checksums"
            spans[piece.file].append((piece.offset, piece.offset + size))
    for file, taken in zip(manifest.files, spans, strict=True):
        if not _tiles(sorted(taken), file.size):
            return f"the pieces in {file.name} do not make up its size"
    return None


def _tiles(spans: list[tuple[int, int]], total: int) -> bool:
    end = 0
    for start, stop in spans:
        if start != end or stop <= start:
            return False
        end = stop
    return end == total
