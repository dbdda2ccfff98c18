"""Reads and steers torch's caching allocator. On CPU, glibc's heap stands in for it."""

import contextlib
import ctypes
import importlib.util
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from truezero import torch_private
from truezero.device_memory import memory_in_use

# These packages' sleep modes take over the allocator's segments, which cannot be done with expandable ones. vLLM looks
# for that option only in the environment. vLLM and SGLang also share memory by CUDA IPC, which for expandable segments
# needs `pidfd_getfd`, a call that containers often forbid.
_NEED_PLAIN_SEGMENTS = ("vllm", "sglang", "torch_memory_saver")


class Usage(NamedTuple):
    in_use: int
    # Free parts of segments that are partly in use. A larger tensor cannot have them, and they cannot be released.
    unusable: int = 0
    # How often the device has been so full that the allocator emptied its cache and tried again.
    retries: int = 0


def usage(device: torch.device) -> Usage:
    if device.type == "cpu":
        return Usage(memory_in_use(device))
    stats = torch.accelerator.memory_stats(device)
    keys = "allocated_bytes.all.current", "inactive_split_bytes.all.current", "num_alloc_retries"
    return Usage(*(stats.get(key, 0) for key in keys))


def empty_cache(device: torch.device) -> None:
    """Hand freed memory back to the driver, or to the kernel. On an accelerator the host waits."""
    if device.type != "cpu":
        torch.accelerator.empty_cache()
    elif trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextlib.contextmanager
def expandable_segments(device: torch.device) -> Iterator[None]:
    """Inside, new segments grow and shrink by pages, so that batches of varying length leave no unusable gaps.

    Nothing changes if the user has made that choice or chosen another allocator, or if it would break a package.
    """
    given = torch_private.allocator_settings()
    is_chosen = "expandable_segments" in given or "cudaMallocAsync" in given
    if device.type == "cpu" or is_chosen or any(map(_is_installed, _NEED_PLAIN_SEGMENTS)):
        yield
        return
    ours = ",".join(filter(None, (given, "expandable_segments:True")))
    torch_private.set_allocator_settings(ours)
    try:
        yield
    finally:
        if torch_private.allocator_settings() in (ours, given):
            # Leaving the option out would not turn it off, and leaving it in would look like the user's choice.
            torch_private.set_allocator_settings("expandable_segments:False")
            torch_private.set_allocator_settings(given)


def _is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None
