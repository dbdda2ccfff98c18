"""Turns a file, a JSON string or a base64 string into a plain dict, without judging its keys."""

import base64
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import hjson
from hjson.decoder import make_scanner

from truezero.config.limits import path_fault
from truezero.errors import ConfigError

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

MAX_BYTES = 2**20
MAX_DEPTH = 32

_END_OF_BARE_VALUE = re.compile(r"[,\]}\n#]|//|/\*")
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?|Infinity|NaN)")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_QUOTES = re.compile('["\u201c\u201d\u2018\u2019]')

_Scanner = Callable[[str, int], tuple[Any, int]]


def read_config(source: ConfigSource) -> dict[str, Any]:
    """The config as its author wrote it. A dict is returned as it is, not copied."""
    if isinstance(source, Mapping):
        return source if isinstance(source, dict) else dict(source)
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"A config is a dict or the path of a JSON file, not {type(source).__name__}.")
    if isinstance(source, str) and not os.path.exists(source) and (inline := _inline_config(source)):
        return _parse(inline, "the config string")
    path = os.fspath(source)
    if fault := path_fault(path):
        raise ConfigError(f"Cannot read the config file {path!r:.300}: the path {fault}. Check the path.")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return _parse(file.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path!r:.300}: {error.strerror}. Check the path.") from None


def _inline_config(text: str) -> bytes | None:
    """The config that `text` holds as JSON or as base64 of JSON, if it holds one."""
    if text.lstrip().startswith("{"):
        try:
            return text.encode(errors="surrogateescape")
        except UnicodeError as error:
            raise ConfigError(f"The config string is not text: {error}.") from None
    try:
        decoded = base64.urlsafe_b64decode(text)
    except ValueError:
        return None
    return decoded if decoded.lstrip().startswith(b"{") else None


def _parse(data: bytes, origin: str) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{origin} is over 1 MB, which no config is. Check that this is the file you meant.")
    try:
        text = data.decode(json.detect_encoding(data), errors="surrogateescape")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{origin}, byte {error.start}: this is not text. Save the config as UTF-8.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ConfigError(f"{origin} is empty. Write {{}} for the default settings.")
    decoder = _Decoder(text, origin)
    if text.lstrip().startswith("```"):
        decoder.refuse(text.index("```"), "this is a Markdown fence; remove the ``` lines around the config")
    try:
        config = decoder.decode(text)
    except hjson.HjsonDecodeError as error:
        at_end = error.pos >= len(text.rstrip())
        problem = "a backslash must be doubled, as in a Windows path" if "escape" in error.msg else error.msg
        decoder.refuse(error.pos, "the text ends early; a closing bracket or a value is missing" if at_end else problem)
    except IndexError:  # How hjson meets the end of the text inside a comment.
        decoder.refuse(len(text), "the text ends inside a comment or a string")
    if not isinstance(config, dict):
        raise ConfigError(f'{origin} must hold one JSON object, such as {{"train_batch_size": 8}}.')
    return config


class _Decoder(hjson.HjsonDecoder):
    """Hjson, which DeepSpeed reads, with limits and with errors that give the line."""

    def __init__(self, text: str, origin: str) -> None:
        super().__init__()
        self._text, self._origin, self._depth = text, origin, 0
        self._hjson_object, self._hjson_array = self.parse_object, self.parse_array  # type: ignore[has-type]
        self.parse_object, self.parse_array, self.parse_tfnns = self._object, self._array, self._bare_value
        self.scan_once, self.scan_object_once = make_scanner(self)

    def refuse(self, offset: int, problem: str) -> NoReturn:
        column = offset - self._text.rfind("\n", 0, offset)
        raise ConfigError(f"{self._origin}, line {self._line(offset)}, column {column}: {problem}.") from None

    def _line(self, offset: int) -> int:
        return self._text.count("\n", 0, offset) + 1

    @contextmanager
    def _nested(self, offset: int) -> Iterator[None]:
        if self._depth == MAX_DEPTH:
            self.refuse(offset, f"nested more than {MAX_DEPTH} levels deep, which no config is")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _array(self, state: tuple[str, int], scan: _Scanner) -> tuple[list[Any], int]:
        with self._nested(state[1] - 1):
            return self._hjson_array(state, scan)

    def _object(
        self, state: tuple[str, int], encoding: str, strict: bool, scan: _Scanner, _: None, __: None, *rest: Any
    ) -> tuple[dict[str, Any], int]:
        offsets: list[int] = []

        def scan_and_locate(text: str, offset: int) -> tuple[Any, int]:
            offsets.append(offset)
            return scan(text, offset)

        with self._nested(state[1] - 1):
            pairs, end = self._hjson_object(state, encoding, strict, scan_and_locate, None, list, *rest)
        seen: dict[str, int] = {}
        for (key, _value), offset in zip(pairs, offsets, strict=True):
            if key in seen:
                self.refuse(offset, f"{key!r} is already set on line {self._line(seen[key])}; keep one of the two")
            if _QUOTES.search(key):
                self.refuse(offset, f"the key {key!r} has stray characters; retype it with plain quotes and spaces")
            seen[key] = offset
        return dict(pairs), end

    def _bare_value(self, _: object, text: str, start: int) -> tuple[Any, int]:
        """An unquoted value. Hjson would read `True, "stage": 3` as one string, and lose the stage."""
        stop = _END_OF_BARE_VALUE.search(text, start)
        value = text[start : stop.start() if stop else None].rstrip()
        end = start + len(value)
        if value.lower() in _WORDS:
            return _WORDS[value.lower()], end
        if _NUMBER.fullmatch(value):
            number = float(value)
            return int(number) if number.is_integer() and abs(number) < 2**53 else number, end
        if not value:
            self.refuse(start, "a value is missing")
        if _QUOTES.search(value) or ": " in value:
            self.refuse(start, f"cannot read {value!r:.60}; check for a missing comma, and use plain quotes")
        return value, end
