"""Finds the modules that have transformers' experts interface, and their weights with a row for each expert."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from truezero.config.settings import Settings, check_divides
from truezero.errors import ConfigError

# What transformers' `use_experts_implementation` gives a module.
_MARKS = ("num_experts", "is_transposed", "_apply_gate")
# The most elements of hidden states in one wave, over all its slots.
_WAVE_ELEMENTS = 1 << 27


class Experts(NamedTuple):
    path: str
    # Its `forward` takes hidden states [tokens, width], expert indexes [tokens, k] and routing weights [tokens, k].
    module: Any
    # peft's wrappers around it, the outermost first.
    wrappers: list[Any]

    @property
    def stacked(self) -> dict[str, nn.Parameter]:
        """The weights whose first dimension is the expert, by their names in the module."""
        count = self.module.num_experts
        return {name: param for name, param in self.module.named_parameters() if param.shape[:1] == (count,)}


def find_experts(module: nn.Module, path: str = "", wrappers: tuple[nn.Module, ...] = ()) -> Iterator[Experts]:
    if all(mark in vars(module) or hasattr(type(module), mark) for mark in _MARKS):
        yield Experts(path, module, list(wrappers))
        return
    for name, child in module.named_children():
        around_child = (*wrappers, module) if name == "base_layer" else ()
        yield from find_experts(child, f"{path}.{name}".lstrip("."), around_child)


def expert_weights(model: nn.Module, ranks: int) -> dict[nn.Parameter, str]:
    """Each weight whose experts are spread over `ranks` ranks, with the path of its module."""
    weights: dict[nn.Parameter, str] = {}
    for experts in find_experts(model) if ranks > 1 else ():
        check_divides("autoep_size", ranks, experts.module.num_experts, f"experts of {experts.path}")
        for name, param in experts.stacked.items():
            if param.ndim == 1 and "." in name:
                raise ConfigError(
                    f"expert_parallel cannot tell whether {experts.path}.{name} has one value for each expert, or just "
                    "happens to be as long. Remove the block, and train the model with ZeRO stage 3."
                )
            weights.setdefault(param, experts.path)
    return weights


def tokens_in_a_wave(settings: Settings, width: int, top_k: int) -> int:
    """The most tokens of one rank that travel at once, if the routing is even. A number in `tiled_mlp` sets it."""
    tile = settings.truezero.tiled_mlp
    return tile if tile and tile is not True else max(_WAVE_ELEMENTS // max(width * top_k, 1), 1)
