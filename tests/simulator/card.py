"""The card: its speed, its size, and what the context and NCCL take from its memory. csrc/caching.h has the rest."""

import ctypes

import torch
import torch.distributed as dist

# Totals as cudaMemGetInfo reports them.
H100, RTX_4090 = 85_017_493_504, 25_393_692_672
# The last two are NCCL's on NVLink: for a communicator, and for each peer of an all-to-all. See docs/simulator.md.
CONTEXT_BYTES, COMMUNICATOR_BYTES, PEER_BYTES = 600e6, 690e6, 470e6
# An H100's, in the order of `torch.ops.sim.set_costs`. The first two are fitted to benchmarks/published_runs.py.
COSTS = {
    "flops": 580e12,
    "memory_bytes_per_second": 2.35e12,
    "bus_bytes_per_second": 50e9,
    "kernel_seconds": 2e-6,
    "launch_seconds": 4e-6,
}

_observers = []


def use_card(capacity=H100, fragmentation=True, enforce=True):
    """Move the live tensors, without holes, to a card of `capacity` bytes. Peaks and counters start again.

    Without `fragmentation`, nothing is cached, so reserved bytes equal allocated bytes. Without `enforce`, an
    allocation that does not fit frees the cache, and then succeeds anyway.
    """
    torch.ops.sim.use_card(int(capacity), fragmentation, enforce)


def observe_failures(observer):
    """The counterpart of `torch._C._cuda_attach_out_of_memory_observer`."""
    _observers.append(ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(observer))
    torch.ops.sim.observe_failures(ctypes.cast(_observers[-1], ctypes.c_void_p).value)


class NcclBuffers:
    """What one communicator takes from the driver: at its first collective, and when it first connects all pairs."""

    def __init__(self, ranks, link=350e9):
        # The buffers are for each channel, of which NVLink gets up to 32 and PCIe a few.
        self.peers, self.channels = min(ranks, 8) - 1, 1 if link >= 100e9 else 1 / 8
        self.taken, self.take = 0, torch.ops.sim.take_from_driver

    def connect(self, collective):
        is_pairwise = collective in ("all_to_all", "send", "recv")
        needed = int(self.channels * (bool(self.peers) * COMMUNICATOR_BYTES + is_pairwise * self.peers * PEER_BYTES))
        if needed > self.taken:
            if not self.take(needed - self.taken):
                raise dist.DistBackendError(f"NCCL is out of memory: the driver has no room for {collective}'s buffers")
            self.taken = needed

    def __del__(self):
        self.take(-self.taken)
