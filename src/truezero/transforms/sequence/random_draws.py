"""Makes a group's ranks draw the same random numbers, so that they drop the same layers and add the same noise."""

import contextlib
from collections.abc import Iterator

from truezero import generators, torch_private
from truezero.core.runtime import runtime
from truezero.data.digests import digest
from truezero.transforms.sequence.slices import Slices


def adopt_first_state(slices: Slices) -> generators.GeneratorStates:
    """Give every rank the global generators of the group's first. Returns the states that this has replaced."""
    with torch_private.unobserved():
        states = generators.capture(runtime.world.device)
        digests = slices.from_each_rank({name: digest(state) for name, state in states.items()}, "random states")
        own = {name: state for name, state in states.items() if len({each[name] for each in digests}) > 1}
        if own:
            first = slices.from_each_rank(None if slices.place else own, "the first rank's random state")[0]
            generators.restore(states | first, runtime.world.device)
    return own if slices.place else {}


@contextlib.contextmanager
def drawing_alike(slices: Slices) -> Iterator[None]:
    """For Ulysses, whose script may want other numbers on each rank outside the model."""
    replaced, device = adopt_first_state(slices), runtime.world.device
    try:
        yield
    finally:
        if replaced:
            generators.restore(generators.capture(device) | replaced, device)
