"""A simulated accelerator that computes on the CPU and keeps the rules of CUDA and NCCL. See docs/simulator.md.

`install()` changes the accelerator of its process for good, so the process of pytest must never call it.
"""

from simulator.accelerator import install
from simulator.hollow import play_one_rank
from simulator.readings import counts, faults

__all__ = ["counts", "faults", "install", "play_one_rank"]
