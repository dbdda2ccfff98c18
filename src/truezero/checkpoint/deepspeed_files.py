"""Opens the files that DeepSpeed pickles, with no DeepSpeed and without running code from them."""

import argparse
import collections
import ctypes
import mmap
import os
import pathlib
import pickle
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from truezero.checkpoint import disk
from truezero.errors import CheckpointError

_MADV_PAGEOUT = 21  # a hint to Linux that never changes what the memory holds

_DEEPSPEED_CLASSES = (
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)


class StandIn:
    """Takes the place of one of DeepSpeed's classes: keeps the attributes of an object or the value of an enum."""

    def __init__(self, value: Any = None) -> None:
        self.value = value


def _allow_list() -> list[Any]:
    """What may be unpickled besides torch's own short list. All but the first line are common in client state."""
    allowed: list[Any] = [(type(name.rpartition(".")[2], (StandIn,), {}), name) for name in _DEEPSPEED_CLASSES]
    allowed += [argparse.Namespace, pathlib.PosixPath, collections.Counter, np.ndarray, np.dtype]
    allowed += [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
    for function in (np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]):
        name = function.__name__  # type: ignore[union-attr]
        allowed += [(function, f"numpy.core.multiarray.{name}"), (function, f"numpy._core.multiarray.{name}")]
    return allowed


_ALLOWED = _allow_list()


def load(path: Path) -> dict[str, Any]:
    """The file's dict. Its tensors are mapped, not read."""
    os.close(disk.open_regular(path))
    already = torch.serialization.get_safe_globals()  # leaving the context would take these off the user's list
    try:
        with zipfile.ZipFile(path) as archive:
            if any(record.compress_type != zipfile.ZIP_STORED for record in archive.infolist()):
                raise zipfile.BadZipFile("it was compressed after it was saved")
        with torch.serialization.safe_globals([entry for entry in _ALLOWED if entry not in already]):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if refused:
            raise CheckpointError(
                f"{path} holds a pickled {refused[1]}, which is not on the allow-list, and loading it could run code. "
                "If you trust the file, pass that class to torch.serialization.add_safe_globals first."
            ) from None
        raise CheckpointError(f"{path} is damaged or was not written by DeepSpeed: {error}") from error
    if not isinstance(state, dict):
        raise CheckpointError(f"{path} was not written by DeepSpeed.")
    return state


def check(path: Path) -> None:
    """Compare the file with the CRCs that torch wrote into it, which `torch.load` ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            for record in archive.infolist():
                if record.CRC:  # zero when torch was told not to compute them
                    with archive.open(record) as stream:
                        while stream.read(1 << 20):
                            pass
    except (OSError, EOFError, zipfile.BadZipFile) as error:
        raise CheckpointError(f"{path} is damaged: {error}. Restore the file or load another checkpoint.") from error


def copy_out(mapped: torch.Tensor, out: torch.Tensor) -> None:
    """Copy a slice of a loaded tensor and let go of its pages, or the process would grow to the size of the files."""
    out.copy_(mapped)
    if sys.platform == "linux" and mapped.nbytes >= 16 * mmap.PAGESIZE:
        first = mapped.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(mapped.nbytes), _MADV_PAGEOUT)
