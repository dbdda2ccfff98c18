"""Maps a weight to the parameters that are sharded for it: itself, or a quantised weight's bytes and scales."""

from collections.abc import Iterator

from torch import Tensor, nn

from truezero.core.runtime import info_of
from truezero.core.subclasses import inner_tensors
from truezero.plan.shard_plan import is_quantized


def parts_of(weight: Tensor) -> dict[str, nn.Parameter]:
    """The parts that are in flats, by their attribute paths. An ordinary managed parameter is its own only part."""
    inner = inner_tensors(weight) if is_quantized(weight) else {"": weight}
    return {path: part for path, part in inner.items() if info_of(part)}  # type: ignore[misc]


def named_weights(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """The model's parameters, and the parts of the quantised ones that are in flats."""
    for name, param in model.named_parameters():
        yield name, param
        yield from ((name + path, part) for path, part in parts_of(param).items() if path)
