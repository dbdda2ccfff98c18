"""Spans in a profiler trace."""

import contextlib
from collections.abc import Iterable

import torch

from truezero import torch_private
from truezero.params.flat_param import FlatParam


def traced(action: str, flats: Iterable[FlatParam]) -> contextlib.AbstractContextManager[object]:
    """Names a span after the units that it is for."""
    if not torch_private.profiling():
        return contextlib.nullcontext()
    return torch.profiler.record_function(f"truezero {action}: {', '.join(dict.fromkeys(f.name for f in flats))}")
