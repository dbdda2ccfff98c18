"""OmegaConf's containers, which Hydra's configs are, as plain data and back. omegaconf is never imported here.

An interpolation such as `${model.width}` is stored as its value, since a saved part of a config has lost the root
that it refers to. What comes from the environment may be a secret, so it is stored as `${oc.env:NAME}`, and is
looked up again after a load. No other interpolation comes back live: `${name:...}` calls a resolver, and a file must
not choose what runs.
"""

import collections
import contextlib
import enum
import os
import re
import sys
from pathlib import Path
from typing import Any

from truezero.checkpoint.objects import find_class
from truezero.intercept.patching import patched
from truezero.log import warn_once

_CLASSES = ("DictConfig", "ListConfig")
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


class _WatchedEnvironment(collections.UserDict[str, str]):
    """Stands in for `os.environ`, and notes which variables are read."""

    def __init__(self, variables: Any) -> None:
        self.data = variables
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> str:
        value = self.data[name]
        self.read.add(name)
        return value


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
        environment = _WatchedEnvironment(os.environ)
        try:
            is_interpolation = omegaconf.OmegaConf.is_interpolation(config, key)
            with patched(os, "environ", environment) if is_interpolation else contextlib.nullcontext():
                item = config[key]
        except omegaconf.errors.OmegaConfBaseException:
            continue
        if environment.read:
            data[key] = _without_values(config, key, data[key], item, environment.read)
        else:
            data[key] = resolved(item) if is_config(item) else item
    return data


def _without_values(config: Any, key: Any, written: str, value: Any, variables: set[str]) -> str:
    """For `${paths.root}/data`, where `root` is a variable: `${oc.env:ROOT}/data`."""
    with contextlib.suppress(Exception):
        # Parsing `${oc.env:NAME}` as a variable's value could recurse, so plain marks stand for it.
        with patched(os, "environ", dict(os.environ) | {name: f"__oc_env_{name}_oc_env__" for name in variables}):
            text = re.sub(r"__oc_env_(\w+?)_oc_env__", r"${oc.env:\1}", config[key])
        for candidate in (text, f"${{oc.decode:{text}}}"):
            if _reads_only_variables(candidate) and sys.modules["omegaconf"].OmegaConf.create([candidate])[0] == value:
                return FromEnvironment(candidate)
    warn_once(f"{written} is computed from the environment, which a checkpoint does not store. It loads as that text.")
    return written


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
