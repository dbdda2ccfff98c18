"""Turns plain Python values into bytes and back without pickle, so that loading runs no code from a file.

The bytes are a safetensors file. Its tensor `tree` is JSON in which every value but a scalar is `[kind, payload]`;
its other tensors are the arrays that the tree refers to.
"""

import collections
import datetime
import enum
import json
import pickle
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import torch

from truezero.checkpoint import omega, salvage
from truezero.checkpoint.objects import Trusted, attributes_of, find_class, is_record, items_of, with_attributes
from truezero.checkpoint.tensor_file import DTYPE_NAMES
from truezero.core.storage import is_plain
from truezero.errors import CheckpointError

MAX_DEPTH = 64
_SALVAGE_DEPTH = 4  # deeper down, a value that contains itself would be tried without end

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_NAMESPACES = {kind.__name__: kind for kind in (Namespace, SimpleNamespace)}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_TORCH_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}

# kind: (class, the plain value that stands for an instance, the way back)
_SIMPLE: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "path": (PurePath, str, Path),
    "complex": (complex, lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    "range": (range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    "deque": (collections.deque, lambda d: [list(d), d.maxlen], lambda parts: collections.deque(*parts)),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (datetime.timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda p: datetime.timedelta(*p)),
    "dtype": (torch.dtype, str, _TORCH_DTYPES.__getitem__),
    "device": (torch.device, str, torch.device),
}


def encode(value: Any, name: str, trusted: Trusted | None = None) -> bytes:
    """`name` is what an error calls `value`. With `trusted`, it may hold objects, and its tensors keep their device."""
    arrays: dict[str, torch.Tensor] = {}
    tree = json.dumps(_Encoder(arrays, trusted).node(value, name, 0), separators=(",", ":"))
    return safetensors.torch.save(arrays | {"tree": bytes_tensor(tree.encode())})


def decode(data: bytes, name: str, trusted: Trusted | None = None) -> Any:
    try:
        arrays = safetensors.torch.load(data)
        return _decode(json.loads(arrays["tree"].numpy().tobytes()), arrays, trusted, 0)
    except Exception as error:
        raise CheckpointError(f"{name} cannot be read: {type(error).__name__}: {error}") from error


def bytes_tensor(data: bytes | bytearray) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy())


class _Encoder:
    def __init__(self, arrays: dict[str, torch.Tensor], trusted: Trusted | None) -> None:
        self.arrays, self.trusted = arrays, trusted

    def node(self, value: Any, place: str, depth: int) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{place[:200]} contains itself or is nested more than {MAX_DEPTH} levels deep.")
        try:
            return list(self._kind_and_payload(value, place, depth + 1))
        except (TypeError, ValueError, AttributeError, pickle.PickleError) as error:  # from a class's pickling hooks
            raise CheckpointError(f"A checkpoint cannot hold {place}: {error}. Store its data instead.") from error

    def _kind_and_payload(self, value: Any, place: str, depth: int) -> tuple[str, Any]:
        kind = type(value).__name__
        if _SEQUENCES.get(kind) is type(value):
            return kind, [self.node(item, f"{place}[{index}]", depth) for index, item in enumerate(value)]
        if _NAMESPACES.get(kind) is type(value):
            return kind, self._pairs(vars(value), place, depth)
        if isinstance(value, collections.defaultdict) and value.default_factory in _FACTORIES.values():
            return "defaultdict", [getattr(value.default_factory, "__name__", ""), self._pairs(value, place, depth)]
        if omega.is_config(value):
            return "omegaconf", [self.node(omega.resolved(value), place, depth), *omega.flags(value)]
        if omega.is_config_class(value):  # lightning stores the class of its hyperparameters beside them
            return "omegaconf class", value.__name__
        if isinstance(value, Mapping):  # lightning's hyperparameters are a subclass of dict
            pairs = self._pairs(items_of(value), place, depth)
            return kind if _MAPPINGS.get(kind) is type(value) else "dict", pairs
        if is_plain(value) and value.dtype in DTYPE_NAMES:
            array = self._array(value.detach().to("cpu", copy=True).contiguous())
            return "device tensor" if self.trusted and not value.is_cpu else "tensor", array
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            payload = [value.dtype.str, list(value.shape), self._array(bytes_tensor(value.tobytes()))]
            return "ndarray" if isinstance(value, np.ndarray) else "numpy scalar", payload
        if type(value) in (bytes, bytearray):
            return kind, self._array(bytes_tensor(value))
        if isinstance(value, enum.Enum):
            return "enum", [type(value).__module__, type(value).__qualname__, self.node(value.value, place, depth)]
        if isinstance(value, omega.FromEnvironment):
            return "oc.env", str(value)
        if isinstance(value, str):  # such as torch.__version__
            return "str", str(value)
        for simple, (cls, to_plain, _) in _SIMPLE.items():
            if isinstance(value, cls):
                return simple, self.node(to_plain(value), place, depth)
        if self.trusted and isinstance(value, torch.Generator):
            return "generator", self.node([value.device.type != "cpu", value.get_state()], place, depth)
        if self.trusted and (parts := self.trusted.take_apart(value)):
            return "object", self.node(parts, place, depth)
        if not self.trusted and is_record(type(value)):
            attributes = {
                name: self.node(item, f"{place}.{name}", depth) for name, item in attributes_of(value).items()
            }
            return "record", [type(value).__module__, type(value).__qualname__, attributes]
        raise CheckpointError(
            f"A checkpoint cannot hold {place}, of type {type(value).__module__}.{type(value).__qualname__}: "
            "restoring it would run code from the file. Store its data instead, as numbers, strings, lists, dicts, "
            "dataclasses, dense tensors or arrays (for example its `state_dict()`)."
            + (" Or pass its class, if you trust it, to torch.serialization.add_safe_globals." if self.trusted else "")
        )

    def _pairs(self, mapping: Mapping[Any, Any], place: str, depth: int) -> list[list[Any]]:
        def pair(key: Any, item: Any) -> list[Any]:
            return [self.node(key, f"a key of {place}", depth), self.node(item, f"{place}[{key!r}]", depth)]

        if depth > _SALVAGE_DEPTH:
            return [pair(*each) for each in mapping.items()]
        return list(filter(None, (salvage.optional(partial(pair, *each)) for each in mapping.items())))

    def _array(self, tensor: torch.Tensor) -> str:
        name = str(len(self.arrays))
        self.arrays[name] = tensor
        return name


def _decode(node: Any, arrays: dict[str, torch.Tensor], trusted: Trusted | None, depth: int) -> Any:
    if not isinstance(node, list):
        return node
    if depth > MAX_DEPTH:
        raise RecursionError(f"nested more than {MAX_DEPTH} levels deep")
    kind, payload = node

    def child(item: Any) -> Any:
        return _decode(item, arrays, trusted, depth + 1)

    def pairs(items: list[list[Any]]) -> dict[Any, Any]:
        return {child(key): child(value) for key, value in items}

    if kind in _SEQUENCES:
        return _SEQUENCES[kind]([child(item) for item in payload])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](pairs(payload))
    if kind in _NAMESPACES:
        namespace = _NAMESPACES[kind]()
        vars(namespace).update(pairs(payload))
        return namespace
    if kind in _SIMPLE:
        return _SIMPLE[kind][2](child(payload))
    # Arrays are popped: one that a forged tree named many times would take more memory than the file.
    match kind:
        case "defaultdict":
            return collections.defaultdict(_FACTORIES[payload[0]], pairs(payload[1]))
        case "tensor":
            return arrays.pop(payload).clone()
        case "device tensor" if trusted:
            return arrays.pop(payload).to(trusted.device, copy=True)
        case "generator" if trusted:
            on_device, state = child(payload)
            return torch.Generator(trusted.device if on_device else "cpu").set_state(state)
        case "object" if trusted:
            return trusted.put_together(*child(payload))
        case "record":
            found, attributes = find_class(*payload[:2]), {name: child(item) for name, item in payload[2].items()}
            return with_attributes(found, attributes) if is_record(found) else attributes
        case "omegaconf":
            return omega.config(child(payload[0]), *payload[1:])
        case "oc.env":
            return omega.FromEnvironment(payload)
        case "omegaconf class":
            return omega.config_class(payload) or str(payload)
        case "ndarray" | "numpy scalar":
            array = np.frombuffer(arrays.pop(payload[2]).numpy(), dtype=payload[0]).reshape(payload[1]).copy()
            return array if kind == "ndarray" else array[()]
        case "bytes":
            return arrays.pop(payload).numpy().tobytes()
        case "bytearray":
            return bytearray(arrays.pop(payload).numpy())
        case "enum":
            return _enum_member(payload[0], payload[1], child(payload[2]))
        case "str":
            return str(payload)
    raise KeyError(f"unknown kind {kind!r}")


def _enum_member(module: str, qualified_name: str, value: Any) -> Any:
    """The member with this value if the script has already imported its class, and else the bare value."""
    found = find_class(module, qualified_name)
    members: Any = found if isinstance(found, enum.EnumType) else ()
    return next((member for member in members if member.value == value), value)
