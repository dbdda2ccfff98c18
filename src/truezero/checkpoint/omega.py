"""OmegaConf's containers, which Hydra's configs are, as plain data and back. omegaconf is never imported here.

An interpolation such as `${model.width}` is stored as its value, since a saved part of a config has lost the root
that it refers to. None comes back live: `${name:...}` calls a resolver, and a file must not choose what runs.
"""

import enum
import re
import sys
from pathlib import Path
from typing import Any

from truezero.checkpoint.objects import find_class

_CLASSES = ("DictConfig", "ListConfig")
_INTERPOLATION = re.compile(r"(?<!\\)(\\*)\$\{")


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
        try:
            item = config[key]
        except omegaconf.errors.OmegaConfBaseException:
            continue
        data[key] = resolved(item) if is_config(item) else item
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
    if isinstance(data, str):
        return _INTERPOLATION.sub(r"\1\1\\${", data)
    raise TypeError(f"omegaconf might find interpolations in a {type(data).__name__}")
