"""The manifest: which range of which tensor lies where, with checksums. Renaming it into place commits a save."""

import contextlib
import functools
import itertools
import json
import math
import re
import reprlib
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
VERSION = 2
# Format 2 only adds keys and fields, so one reader takes both.
READABLE_VERSIONS = (1, 2)

BLOCK_BYTES = 1 << 20  # a piece has one checksum for each block, so any range of it can be verified alone
CHECKSUM_CHARS = 16

MAX_BYTES = 256 << 20
MAX_TENSORS = 2_000_000
MAX_RANKS = 65_536
MAX_DIMENSIONS = 32
MAX_KEY_CHARS = 4096
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit

_UNSCREENED_CHARS = 64 << 10  # junk this short is cheap to parse, which gives the more exact error
_HEAD = re.compile(r'\s*\{\s*"format"\s*:\s*"([\w-]{1,40})"\s*,\s*"version"\s*:\s*(\d{1,9})\b')
# Two pieces in a row, of which the second starts where the first starts, or not where it stops.
_BROKEN_PIECES = re.compile(
    r'\[\s*+(\d++)\s*+,\s*+(\d++)(?:\s*+,\s*+\d++){2}\s*+,\s*+"[^"\\:]{16,}+"\s*+\]\s*+,\s*+'
    r"\[\s*+(?:\1\b|(?!\2\b))"
)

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
    with contextlib.suppress(MemoryError):
        return _read(path)
    raise CheckpointError(f"There is not enough memory to read {path}. Check that it is a checkpoint's manifest.")


def _read(path: Path) -> Manifest:
    try:
        document = _parsed(path)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise CheckpointError(f"{path} is not the manifest of a truezero checkpoint.")
        if document.get("version") not in READABLE_VERSIONS:
            raise CheckpointError(
                f"{path} is of format {document.get('version')!r:.40}, and this release reads up to format {VERSION}. "
                "Upgrade truezero to load a newer format."
            )
        intact = checksum(_compact(document.get("body"))) == document.get("checksum")
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {error}. Load another checkpoint.") from error
    if not intact:
        raise CheckpointError(f"{path} was altered: its checksum does not match. Load another checkpoint.")
    return _validated(document["body"], path)


def _parsed(path: Path) -> Any:
    """Parsed junk can take hundreds of times its size, so a large file must first look like a manifest as text."""
    data = disk.read_small(path, MAX_BYTES)
    text = data.decode(json.detect_encoding(data), errors="surrogatepass")
    del data
    if len(text) <= _UNSCREENED_CHARS:
        return json.loads(text)
    if _layout().fullmatch(text) and not _BROKEN_PIECES.search(text):
        return json.loads(text, object_hook=_refuse_bad_tensor)
    head = _HEAD.match(text)
    if head and (head[1], int(head[2])) != (FORMAT, VERSION):
        return {"format": head[1], "version": int(head[2])}  # enough for `_read` to say what the file is
    raise ValueError("it is not laid out as a manifest")


@functools.cache
def _layout() -> re.Pattern[str]:
    """The JSON that `Manifest` can hold, in any order and spacing, with a few small fields that it does not know.

    All repeats are possessive, so that matching takes linear time and no memory.
    """
    gap = r"[ \t\r\n]*+"
    comma, colon = f"{gap},{gap}", f"{gap}:{gap}"
    string, count = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"', "[0-9]{1,18}+"
    scalar = rf"(?:{string}|[-+.\w]{{1,40}}+)"
    other_key = r'(?!"(?:body|files|tensors|ties|dtype|shape|pieces)")"[-.\w]++"' + colon

    def several(brackets: str, item: str, most: int) -> str:
        return rf"\{brackets[0]}{gap}(?:{item}{gap}(?:,{gap}|(?=\{brackets[1]}))){{0,{most}}}+\{brackets[1]}"

    def record(**fields: str) -> str:
        orders = itertools.permutations(f'"{name}"{colon}{value}' for name, value in fields.items())
        required = "|".join(comma.join(order) for order in orders)
        return rf"\{{{gap}(?>{required})(?:{comma}{other_key}{scalar}){{0,8}}+{gap}\}}"

    small = scalar
    for _ in range(3):
        small = f"(?>{scalar}|{several('[]', small, 32)}|{several('{}', other_key + small, 32)})"
    piece = rf'\[{gap}{(count + comma) * 4}"[^"\\:]{{{CHECKSUM_CHARS},}}+"{gap}\]'
    tensor = record(dtype=string, shape=several("[]", count, MAX_DIMENSIONS), pieces=several("[]", piece, MAX_BYTES))
    file = record(name=string, size=count, header_size=count, header_checksum=string)
    members = (
        f'"files"{colon}{several("[]", file, MAX_RANKS)}',
        f'"tensors"{colon}{several("{}", string + colon + tensor, MAX_TENSORS)}',
        f'"ties"{colon}{several("{}", string + colon + string, MAX_TENSORS)}',
        other_key + small,
    )
    body = several("{}", f"(?>{'|'.join(members)})", 16)
    return re.compile(gap + several("{}", f'(?>"body"{colon}{body}|{other_key}{small})', 16) + gap)


def _refuse_bad_tensor(entry: dict[str, Any]) -> dict[str, Any]:
    """Stops the parser at the first faulty tensor. `_layout` has checked the types."""
    if isinstance(pieces := entry.get("pieces"), list):
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"a tensor has the unknown dtype {entry['dtype']!r:.40}")
        if not _tiles(((piece[0], piece[1]) for piece in pieces), math.prod(entry["shape"])):
            raise ValueError(f"the pieces of a tensor do not make up its shape {entry['shape']}")
    return entry


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _validated(body: Any, path: Path) -> Manifest:
    try:
        manifest = Manifest.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        found = repr(first["input"]) if isinstance(first["input"], str) else reprlib.repr(first["input"])
        raise CheckpointError(f"{path} is invalid at {place:.200}: {first['msg']}, not {found:.200}.") from None
    if fault := _fault(manifest):
        raise CheckpointError(f"{path} is invalid: {fault}.")
    return manifest


def _fault(manifest: Manifest) -> str | None:
    """What is wrong with the manifest, or None. Pieces must tile each tensor and file, which bounds their memory."""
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


def _tiles(spans: Iterable[tuple[int, int]], total: int) -> bool:
    end = 0
    for start, stop in spans:
        if start != end or stop <= start:
            return False
        end = stop
    return end == total
