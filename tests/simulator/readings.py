"""What the device has found and counted."""

import collections

import torch

# Counted by the communicators.
sent = collections.Counter()
# By the names of the group and of the collective.
launched = collections.Counter()


def faults():
    """The races found since the last call."""
    return sorted(set(torch.ops.sim.take_faults()))


def pinned_bytes():
    """The host memory that the pinned allocator holds, with its rounding and its cache: now, and at most so far."""
    return dict(zip(("reserved", "peak"), torch.ops.sim.pinned_bytes(), strict=True))


def counts():
    """Kernels, host waits, collectives and bytes since the process began."""
    return dict(zip(("kernels", "host waits", "bytes up", "bytes down"), torch.ops.sim.counts(), strict=True)) | sent
