"""What spare memory is spent on: a pure function of measurements. The engine and `truezero plan` share it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from truezero.config import Settings

# The launch and the round of one reduction, whatever its size.
_REDUCTION_SECONDS = 1e-4
# Traffic that computation hides still slows it a little, since both use the device's cores and memory.
_CONTENTION = 0.05
# Roughly how fast offloaded state passes through the bus and the host's update.
_OFFLOAD_BYTES_PER_SECOND = 20e9
# Memory is handed out in this many slices of each use.
_SLICES = 32
_PURPOSES = (
    "keep weights gathered",
    "sum gradients locally",
    "skip recomputation",
    "hold offloaded state",
    "reduce in the background",
)


class Spending(NamedTuple):
    """Bytes on the device for each use of spare memory."""

    # Weights that stay gathered.
    weights: int = 0
    # Whole fp32 gradients, summed over the micro-batches and reduced once.
    gradients: int = 0
    # What checkpointed blocks would otherwise recompute.
    activations: int = 0
    # Masters, gradient shards and optimizer state that the config offloads.
    state: int = 0
    # The buffers of reductions that go on during the next forward pass.
    backlog: int = 0


@dataclass(frozen=True)
class Measurements:
    """One rank's step with nothing spent."""

    peak: int
    # What each use would take in full.
    wanted: Spending
    micro_batches: int
    # The computation of one forward pass, with no waits.
    forward_seconds: float
    # The part of `wanted.weights` that each update makes stale, from 0 to 1.
    trained_share: float
    # The elements of one micro-batch's gradient, the bytes of each as autograd makes it, and as it is sent.
    gradient_numel: int
    gradient_itemsize: float
    wire_itemsize: float
    # How many reductions one backward pass launches.
    reductions: int
    # Bytes of a whole buffer that an all-gather fills in a second, and bytes that the device reads or writes in one.
    link_speed: float
    memory_speed: float


def sums_exactly(settings: Settings) -> bool:
    """Whether gradients may be summed locally. Not if the wire rounds them: a sum rounds unlike its terms."""
    is_lossless = not settings.zero.quantized_gradients and settings.communication_dtype in (None, torch.float32)
    return is_lossless and settings.zero.stage >= 2 and settings.managed_gradient_accumulation


def choose(measured: Measurements, budget: int) -> Spending:
    """Give slice after slice to the use that saves the most time for each byte, until none fits or saves any."""
    chosen = Spending()
    while True:
        room, seconds = budget - measured.peak - sum(chosen), step_seconds(measured, chosen)
        gains = {}
        for use, have, wanted in zip(Spending._fields, chosen, measured.wanted, strict=True):
            if (more := min(-(-wanted // _SLICES), wanted - have, room)) > 0:
                larger = chosen._replace(**{use: have + more})
                gains[larger] = (seconds - step_seconds(measured, larger)) / more
        if max(gains.values(), default=0) <= 0:
            return chosen
        chosen = max(gains, key=gains.__getitem__)


def step_seconds(measured: Measurements, spent: Spending) -> float:
    """A rough model, good enough to rank the uses: each pass takes as long as its computation or its traffic."""
    wanted, forward, numel = measured.wanted, measured.forward_seconds, measured.gradient_numel
    summed = spent.gradients / wanted.gradients if wanted.gradients else 0.0
    recomputed = 1 - spent.activations / wanted.activations if wanted.activations else 0.0
    regathered = wanted.weights - spent.weights

    def one_pass(compute: float, sent: float) -> float:
        traffic = sent / measured.link_speed
        # A rounded maximum. At a sharp one, neither less traffic nor less computation alone would gain anything.
        return (compute**8 + traffic**8) ** (1 / 8) + _CONTENTION * traffic

    def backward(is_last: bool, postponed: float = 0) -> float:
        own, wire = measured.gradient_itemsize, measured.wire_itemsize
        # Bytes of device memory for each element: to fill a wire buffer and sum it, or to add into an fp32 sum.
        reducing, summing = own + 2 * wire, own + 8 + (12 if is_last else 0)
        moved = numel * ((1 - summed) * reducing + summed * summing)
        launches = measured.reductions * (1 if is_last else 1 - summed)
        compute = (2 + recomputed) * forward + moved / measured.memory_speed + launches * _REDUCTION_SECONDS
        sent = numel * ((1 - summed) * wire + summed * 4 * is_last)
        # No computation is left to hide the last reductions.
        exposed = max(2 * sent / max(measured.reductions, 1) - postponed, 0) / measured.link_speed
        return one_pass(compute, regathered + sent - postponed) + exposed

    postponed = min(spent.backlog / 4, numel * (1 - summed)) * measured.wire_itemsize
    first = one_pass(forward, regathered + spent.weights * measured.trained_share)
    later = (measured.micro_batches - 1) * (backward(False, postponed) + one_pass(forward, regathered + postponed))
    return first + later + backward(True) + (wanted.state - spent.state) / _OFFLOAD_BYTES_PER_SECOND


def describe(spent: Spending, wanted: Spending) -> str:
    """Such as "16.1 GB to keep weights gathered (100%)", for each use that gets anything."""
    parts = [
        f"{decimal_size(nbytes)} to {purpose} ({nbytes / most:.0%})"
        for nbytes, most, purpose in zip(spent, wanted, _PURPOSES, strict=True)
        if nbytes
    ]
    return ", ".join(parts) or "nothing"


def decimal_size(nbytes: int) -> str:
    unit, power = next((each for each in (("GB", 9), ("MB", 6)) if nbytes >= 10 ** each[1]), ("kB", 3))
    return f"{nbytes / 10**power:.1f} {unit}"
