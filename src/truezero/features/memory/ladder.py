"""The one decision about memory, as a pure function. The engine and `truezero plan` both call `plan_memory`.

The config as written is one rung of a ladder. Under a budget that it exceeds, a rank steps down: chunks, then tiles,
then offloaded activations. Under one that leaves room, it steps up, and spends that room on speed.
"""

from dataclasses import dataclass
from typing import NamedTuple

from truezero.config.memory import FEWEST_TOKENS, ActivationPolicy, decimal_size
from truezero.features.memory.activation_size import MicroBatch

# The launch and the round of one reduction, whatever its size.
_REDUCTION_SECONDS = 1e-4
# Traffic that computation hides still slows it a little, since both use the device's cores and memory.
_CONTENTION = 0.05
# Roughly how fast offloaded state passes through the bus and the host's update.
_OFFLOAD_BYTES_PER_SECOND = 20e9
# Memory is handed out in this many slices of each use.
_SLICES = 32
_PLAIN = ActivationPolicy()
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
    overlap: int = 0


class Speeds(NamedTuple):
    """In bytes a second."""

    # How fast an all-gather fills a whole buffer.
    link: float
    # How fast the device reads or writes.
    memory: float


@dataclass(frozen=True)
class StepProfile:
    """One rank's step with nothing spent."""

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
    speeds: Speeds


class MemoryPlan(NamedTuple):
    policy: ActivationPolicy
    # Under that policy, with nothing spent.
    peak: int
    spending: Spending


def plan_memory(
    budget: int,
    peak: int,
    policy: ActivationPolicy = _PLAIN,
    batch: MicroBatch | None = None,
    profile: StepProfile | None = None,
) -> MemoryPlan:
    """Fit a step that peaks at `peak` bytes under `policy` into `budget`.

    The policy can grow only with a `batch`, which language models have. Memory can be spent only with a `profile`.
    """
    if batch:
        # Without checkpointing, offloading would move every activation, which the bus and the host have no room for.
        allowed = batch.allowed if batch.checkpointing else batch.allowed._replace(offload_activations=False)
        for name, value in allowed._asdict().items():
            if value and peak > budget and batch.tokens > max(value, FEWEST_TOKENS):
                stricter = policy._replace(**{name: value})
                policy, peak = stricter, peak - batch.nbytes(policy) + batch.nbytes(stricter)
    return MemoryPlan(policy, peak, _spend(profile, budget - peak) if profile else Spending())


def _spend(profile: StepProfile, spare: int) -> Spending:
    """Give slice after slice to the use that saves the most time for each byte, until none fits or saves any."""
    chosen = Spending()
    while True:
        room, seconds = spare - sum(chosen), step_seconds(profile, chosen)
        gains = {}
        for use, have, wanted in zip(Spending._fields, chosen, profile.wanted, strict=True):
            if (more := min(-(-wanted // _SLICES), wanted - have, room)) > 0:
                larger = chosen._replace(**{use: have + more})
                gains[larger] = (seconds - step_seconds(profile, larger)) / more
        if max(gains.values(), default=0) <= 0:
            return chosen
        chosen = max(gains, key=gains.__getitem__)


def step_seconds(profile: StepProfile, spent: Spending) -> float:
    """A rough model, good enough to rank the uses: each pass takes as long as its computation or its traffic."""
    wanted, forward, numel = profile.wanted, profile.forward_seconds, profile.gradient_numel
    summed = spent.gradients / wanted.gradients if wanted.gradients else 0.0
    recomputed = 1 - spent.activations / wanted.activations if wanted.activations else 0.0
    regathered = wanted.weights - spent.weights

    def one_pass(compute: float, sent: float) -> float:
        traffic = sent / profile.speeds.link
        # A rounded maximum. At a sharp one, neither less traffic nor less computation alone would gain anything.
        return (compute**8 + traffic**8) ** (1 / 8) + _CONTENTION * traffic

    def backward(is_last: bool, postponed: float = 0) -> float:
        own, wire = profile.gradient_itemsize, profile.wire_itemsize
        # Bytes of device memory for each element: to fill a wire buffer and sum it, or to add into an fp32 sum.
        reducing, summing = own + 2 * wire, own + 8 + (12 if is_last else 0)
        moved = numel * ((1 - summed) * reducing + summed * summing)
        launches = profile.reductions * (1 if is_last else 1 - summed)
        compute = (2 + recomputed) * forward + moved / profile.speeds.memory + launches * _REDUCTION_SECONDS
        sent = numel * ((1 - summed) * wire + summed * 4 * is_last)
        # No computation is left to hide the last reductions.
        exposed = max(2 * sent / max(profile.reductions, 1) - postponed, 0) / profile.speeds.link
        return one_pass(compute, regathered + sent - postponed) + exposed

    postponed = min(spent.overlap / 4, numel * (1 - summed)) * profile.wire_itemsize
    first = one_pass(forward, regathered + spent.weights * profile.trained_share)
    later = (profile.micro_batches - 1) * (backward(False, postponed) + one_pass(forward, regathered + postponed))
    return first + later + backward(True) + (wanted.state - spent.state) / _OFFLOAD_BYTES_PER_SECOND


def describe(spent: Spending, wanted: Spending) -> str:
    """Such as "16.1 GB to keep weights gathered (100%)", for each use that gets anything."""
    parts = [
        f"{decimal_size(nbytes)} to {purpose} ({nbytes / most:.0%})"
        for nbytes, most, purpose in zip(spent, wanted, _PURPOSES, strict=True)
        if nbytes
    ]
    return ", ".join(parts) or "nothing"
