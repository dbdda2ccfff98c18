"""Measures the constants of the simulator's cost model on a device, and times a step with that model."""

import gc
import os
import sys
import time
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

# In the order of `torch.ops.sim.set_costs`.
CONSTANTS = ("flops", "memory_bytes_per_second", "bus_bytes_per_second", "kernel_seconds", "launch_seconds")


def measure(device):
    """On CPU the sizes are tiny and the figures mean nothing."""
    on_gpu = device.type != "cpu"
    width, nbytes = (8192, 1 << 30) if on_gpu else (32, 1 << 16)
    synchronize = torch.accelerator.synchronize if on_gpu else lambda: None

    def seconds(work, repeats):
        work(), synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        launched = time.perf_counter()
        synchronize()
        return (launched - start) / repeats, (time.perf_counter() - start) / repeats

    matrix = torch.randn(width, width, device=device, dtype=torch.bfloat16)
    block, one = torch.zeros(nbytes, device=device, dtype=torch.uint8), torch.zeros(1, device=device)
    pinned = torch.zeros(nbytes, dtype=torch.uint8, pin_memory=on_gpu)
    launch = kernel = seconds(lambda: one.add_(1), 500)[0]
    if on_gpu:  # Queued behind long products, small kernels run back to back, whatever their launch costs.
        start, stop = (torch.Event(device, enable_timing=True) for _ in range(2))
        for _ in range(20):
            matrix @ matrix
        start.record()
        for _ in range(500):
            one.add_(1)
        stop.record(), synchronize()
        kernel = start.elapsed_time(stop) / 1e3 / 500
    flops = 2 * width**3 / seconds(lambda: matrix @ matrix, 50)[1]
    memory = 2 * nbytes / seconds(block.clone, 20)[1]
    bus = nbytes / seconds(lambda: block.copy_(pinned, non_blocking=True), 5)[1]
    return dict(zip(CONSTANTS, (flops, memory, bus, kernel, launch), strict=True))


def start_simulator(costs, ranks=1, link=350e9):
    """Make this process one rank on a hollow device. Returns the reason if that cannot be done."""
    import simulator
    from simulator import build

    if reason := build.why_unavailable():
        return reason
    os.environ.pop("DS_ACCELERATOR", None)
    simulator.play_one_rank(ranks, link)
    if costs:
        torch.ops.sim.set_costs(*(costs[name] for name in CONSTANTS))
    import transformers

    # A hollow device cannot tell transformers that a mask is only causal.
    transformers.AttentionMaskInterface.register("sdpa", lambda *args, **kwargs: None)
    gc.freeze()  # Collections would spend a tenth of each step on the imported modules.
    return None


def simulated_seconds(step, steps=2):
    """Of one step, after as many to warm up."""

    def clock():
        for _ in range(steps):
            step()
        torch.accelerator.synchronize()
        return torch.ops.sim.seconds()[0]

    start = clock()
    return (clock() - start) / steps
