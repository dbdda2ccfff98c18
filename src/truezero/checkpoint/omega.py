"""OmegaConf's containers, which Hydra's configs are, as plain data and back. omegaconf is never imported here.

A reference such as `${model.width}` is stored as its value, since a saved part of a config has lost the root that it
refers to. What a resolver such as `${vault:key}` gives may be a secret, so a save calls none but omegaconf's own that
only rearrange the config, and stores the text. Only `${oc.env:NAME}` comes back live: a file must not choose what runs.
"""

import contextlib
import enum
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from truezero.checkpoint.objects import find_class
from truezero.log import warn_once
from truezero.semantics.patching import patched

_CLASSES = ("DictConfig", "ListConfig")
_HARMLESS_RESOLVERS = ("oc.create", "oc.decode", "oc.deprecated", "oc.dict.keys", "oc.dict.values", "oc.select")
_INTERPOLATION = re.compile(r"(?<!\\)(\\*)\$\{")
# A variable's name, and a default with no interpolation or escape in it. oc.decode parses the text as a number or list.
_LOOKUP = r"\$\{\s*oc\.env\s*:[^${}\\]++\}"
_VARIABLE = re.compile(rf"{_LOOKUP}|\$\{{\s*oc\.decode\s*:\s*\$\{{oc\.env:\w++(?:,[-+.\w ]*+)?\}}\s*\}}")


class FromEnvironment(str):
    """Text whose interpolations of environment variables are to be live."""


def _reads_only_variables(text: Any) -> bool:
    if not isinstance(text, str) or "\\" in text:
        return False
    rest, count = _VARIABLE.subn(" ", text)
    return count > 0 and "${" not in rest


@contextlib.contextmanager
def _resolvers_as_text() -> Iterator[list[str]]:
    """Inside, a call of a resolver gives its own text. Yields a list that gets the name of each such resolver."""
    container = sys.modules["omegaconf"].Container
    plain = container._evaluate_custom_resolver
    withheld: list[str] = []

    def evaluate(config: Any, **call: Any) -> Any:
        name = call["inter_type"]
        if name in _HARMLESS_RESOLVERS and not withheld:
            return plain(config, **call)
        withheld.append(name)
        pairs = zip(call["inter_args"], call["inter_args_str"], strict=True)
        return f"${{{name}:{','.join(str(value) if '${' in text else text for value, text in pairs)}}}"

    with patched(container, "_evaluate_custom_resolver", evaluate):
        yield withheld


def config_class(name: str) -> Any:
    """None unless the script has imported omegaconf. Only containers are found, since lightning calls the result."""
    return find_class("omegaconf", name) if name in _CLASSES else None


def is_config_class(value: Any) -> bool:
    return isinstance(value, type) and value is config_class(value.__name__)


def is_config(value: Any) -> bool:
    return is_config_class(type(value))


def flags(config: Any) -> tuple[bool | None, bool | None]:
    api = sys.modules["omegaconf"].OmegaConf
    return api.is_struct(config) or None, api.is_readonly(config) or None


def resolved(config: Any) -> Any:
    """Nested dicts and lists. A missing value, or an interpolation that fails, stays as it was written."""
    omegaconf = sys.modules["omegaconf"]
    data = omegaconf.OmegaConf.to_container(config, resolve=False)
    if not isinstance(data, dict | list):
        return data
    for key in list(data) if isinstance(data, dict) else range(len(data)):
        if _reads_only_variables(data[key]):
            data[key] = FromEnvironment(data[key])
            continue
        try:
            with _resolvers_as_text() as withheld:
                item = config[key]
        except omegaconf.errors.OmegaConfBaseException:
            item = data[key]
        if not withheld:
            data[key] = resolved(item) if is_config(item) else item
        elif _reads_only_variables(item):
            data[key] = FromEnvironment(item)
        else:
            warn_once(
                f"{data[key]} may give a secret, so a checkpoint stores it, and loads it, as text. To store its "
                "value, call OmegaConf.resolve() on the config first."
            )
    return data


def config(data: Any, struct: bool | None, readonly: bool | None) -> Any:
    """The container for what `resolved` gave. The data itself if omegaconf is not imported, or it holds objects."""
    api = find_class("omegaconf", "OmegaConf")
    if api is None or not isinstance(data, dict | list):
        return data
    try:
        escaped = _escaped(data)
    except TypeError:
        return data
    container = api.create(escaped)
    api.set_struct(container, struct)
    api.set_readonly(container, readonly)
    return container


def _escaped(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _escaped(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_escaped(item) for item in data]
    if data is None or isinstance(data, int | float | bytes | Path | enum.Enum):
        return data
    if isinstance(data, FromEnvironment) and _reads_only_variables(data):
        return str(data)
    if isinstance(data, str):
        return _INTERPOLATION.sub(r"\1\1\\${", data)
    raise TypeError(f"omegaconf might find interpolations in a {type(data).__name__}")
