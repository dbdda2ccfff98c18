"""`truezero.tiled_mlp`: MLPs, experts and norms run in tiles, so their wide and fp32 intermediates are never whole."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.parallel import survey
from truezero.parallel.anatomy import Anatomy
from truezero.parallel.script_hooks import has_inner_hooks, script_hooks_off
from truezero.parallel.tiles import in_tiles
from truezero.sharding.chain import Link, Order, breaks_graphs

_ATTRIBUTES = re.compile("mlp|feed_forward|ffn|experts")
_CLASSES = re.compile(".*(MLP|Mlp|FeedForward|Norm)")


class TiledForward(Link):
    order = Order.TILES
    as_method = True

    def __init__(self, module: nn.Module, tokens: int) -> None:
        self._module, self._tokens = module, tokens
        # A budget may turn tiling on between a forward pass and its recomputation, which must then not be tiled.
        self._since = torch_private.next_node_number()

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not args or not all(isinstance(arg, Tensor) for arg in args) or args[0].ndim not in (2, 3):
            return self.inner(*args, **kwargs)
        dim = args[0].ndim - 2
        size = max(self._tokens // max(args[0].shape[0], 1), 1) if dim else self._tokens
        is_earlier = not torch.compiler.is_compiling() and torch_private.is_in_node_before(self._since)
        if args[0].shape[dim] <= size or is_earlier or has_inner_hooks(self._module):
            return self.inner(*args)
        return in_tiles(self._module, self.inner, args, dim, size)


def find_tileable(anatomy: Anatomy) -> list[nn.Module]:
    """Call this inside `survey.trial_runs`."""
    length = survey.survey_length(anatomy)
    with script_hooks_off(anatomy.model):
        with survey.recording(_candidates(anatomy.decoder)) as calls:
            survey.run_decoder(anatomy, 1, length)
        return [module for module, call in calls.items() if survey.is_tokenwise(module, call, length)]


def _candidates(module: nn.Module) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        # A router's output is collected for the auxiliary loss, and must be that of all tokens at once.
        if breaks_graphs(child):  # Only spread experts do, and their waves are tiles already.
            continue
        has_router = any(
            inner.rpartition(".")[2] in ("experts", "router") for inner, _ in child.named_modules() if inner
        )
        is_fused = type(child) in (nn.LayerNorm, nn.RMSNorm)
        if (_ATTRIBUTES.fullmatch(name) or _CLASSES.fullmatch(type(child).__name__)) and not (has_router or is_fused):
            yield child
        else:
            yield from _candidates(child)
