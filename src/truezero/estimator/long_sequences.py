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
    """One line for each step up from the config, with gradient checkpointing. `free` bytes are left for activations."""
    own, everything = sizes.savers(settings.truezero), sizes.savers(settings.truezero, default=True)
    on_device = everything._replace(offload_activations=own.offload_activations)
    steps = [(savers, settings.sequence_ranks) for savers in (own, on_device, everything)] + [(everything, ranks)]
    lines = []
    for savers, sharing in dict.fromkeys(steps):
        tokens = sizes.most_tokens(free, savers, checkpointing=True)
        names = savers.names + [f"sequence_parallel {sharing}"] * (sharing > 1)
        on_host = f" ({decimal_size(tokens * sizes.depth * sizes.width * sizes.itemsize)} on the host for each rank)"
        lines.append(
            f"{tokens * sharing:>12,}  with {', '.join(names) or 'no other setting'}"
            + on_host * savers.offload_activations
        )
    return lines
