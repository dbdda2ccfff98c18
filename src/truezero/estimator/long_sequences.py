"""What `truezero plan` says about long sequences, for a transformers language model."""

from typing import Any

from truezero.config import Settings
from truezero.estimator.activations import Trace
from truezero.estimator.estimate import estimate
from truezero.parallel.anatomy import find_anatomy
from truezero.plan.long_sequences import Savers, Transformer
from truezero.plan.spending import decimal_size


def sizes_of(model: Any, settings: Settings) -> Transformer | None:
    anatomy = find_anatomy(model)
    return Transformer.from_config(anatomy.config, settings.dtype.itemsize) if anatomy else None


def with_savers(traces: dict[bool, Trace], sizes: Transformer, tokens: int, savers: Savers) -> dict[bool, Trace]:
    """The traces are of the plain model. With these settings, activations stay below the engine's own estimate."""
    if not savers.names:
        return traces
    # Without checkpointing, offloading would move everything, which is too slow to recommend.
    variants = {True: savers, False: savers._replace(offload_activations=False)}
    most = {on: sizes.activation_bytes(tokens, variants[on], checkpointing=on) for on in traces}
    return {on: {name: min(nbytes, most[on]) for name, nbytes in trace.items()} for on, trace in traces.items()}


def room(model: Any, settings: Settings, ranks: int, memory: int) -> int:
    return memory - estimate(model, settings, ranks, Trace()).peak


def longest_sequences(sizes: Transformer, settings: Settings, ranks: int, free: int) -> list[str]:
    """One line for each step up, with gradient checkpointing. `free` is the bytes left for activations."""
    everything = sizes.savers(settings.truezero, default=True)
    steps = dict.fromkeys([sizes.savers(settings.truezero), everything._replace(offload_activations=False), everything])
    lengths = {savers: sizes.most_tokens(free, savers, checkpointing=True) for savers in steps}
    lines = [
        f"{tokens:>12,}  with {', '.join(savers.names) or 'no other setting'}" for savers, tokens in lengths.items()
    ]
    longest = lengths[everything]
    if everything.offload_activations:
        lines[-1] += (
            f" ({decimal_size(longest * sizes.depth * sizes.width * sizes.itemsize)} on the host for each rank)"
        )
    return lines + [f"{longest * ranks:>12,}  with those and sequence_parallel {ranks}"] * (ranks > 1)
