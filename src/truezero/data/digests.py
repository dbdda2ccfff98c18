"""Digests of samples, which tell one data set from another, between runs and between ranks."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from truezero import generators

_SAMPLES_TO_READ = 8
_MOST_DEPTH = 8


def digest(sample: Any) -> str:
    """A hash of a sample's values, the same in all processes. An object that cannot be read counts by its class."""
    hasher = xxhash.xxh3_64()
    for part in _parts(sample, _MOST_DEPTH):
        hasher.update(part)
    return hasher.hexdigest()


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        dense = value.detach().cpu().to_dense().resolve_conj().reshape(-1)
        yield dense.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        yield from _parts(value.tolist(), depth)
    elif isinstance(value, bytes):
        yield value
    elif callable(getattr(type(value), "tobytes", None)):  # Arrays and images.
        yield value.tobytes()
    elif isinstance(value, str | numbers.Number):
        yield repr(value).encode()
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in [value[key] for key in sorted(value, key=str)] if isinstance(value, Mapping) else value:
            yield from _parts(item, depth - 1)
    elif depth and hasattr(value, "__dict__") and not callable(value):
        yield from _parts(vars(value), depth - 1)
    else:
        yield type(value).__name__.encode()


def content_digest(dataset: Any) -> str | None:
    """The digest of a few samples of an indexed data set. None if they cannot be read, or are new at each read."""
    try:
        indexes = sorted({at * (len(dataset) - 1) // (_SAMPLES_TO_READ - 1) for at in range(_SAMPLES_TO_READ)})
        found = set()
        for seed in range(2):
            with generators.seeded(seed):
                found.add(digest([dataset[index] for index in indexes]))
    except Exception:  # Its keys may be no integers, or it may be readable only in a worker. That must not stop a save.
        return None
    return found.pop() if len(found) == 1 else None
