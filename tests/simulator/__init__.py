"""A simulated accelerator that computes on the CPU and keeps the rules of CUDA and NCCL. See docs/simulator.md.

`install()` changes the accelerator of its process for good, so the process of pytest must never call it.
"""

from simulator.accelerator import install
from simulator.card import H100, RTX_4090, use_card
from simulator.hollow import play_one_rank
from simulator.readings import counts, faults, pinned_bytes

__all__ = ["H100", "RTX_4090", "counts", "faults", "install", "pinned_bytes", "play_one_rank", "use_card"]
