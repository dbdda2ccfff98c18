"""`truezero.tiled_mlp`: MLPs, experts and norms run in tiles, so their wide and fp32 intermediates are never whole."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truezero.sharding.chain import Link, Order, breaks_graphs
from truezero.transforms.base import probe
from truezero.transforms.base.model_parts import ModelParts
from truezero.transforms.base.script_hooks import has_inner_hooks
from truezero.transforms.base.transform import Switch, Transform, is_proving
from truezero.transforms.tiles import in_tiles

_ATTRIBUTES = re.compile("mlp|feed_forward|ffn|experts")
_CLASSES = re.compile(".*(MLP|Mlp|FeedForward|Norm)")


class TiledMLPs(Transform):
    """Tiles the `modules`, with at most `tokens` tokens in a tile."""

    setting, cost = "tiled_mlp", "saves no memory there"

    def __init__(self, modules: Iterable[nn.Module], tokens: int, cleanup: contextlib.ExitStack) -> None:
        super().__init__()
        self.tokens = tokens
        for module in modules:
            TiledForward(self, self.switch(module)).install(cleanup, module)

    def applies(self, rows: int, length: int) -> bool:
        return rows * length > self.tokens


class TiledForward(Link):
    order = Order.TILES
    as_method = True

    def __init__(self, transform: TiledMLPs, switch: Switch) -> None:
        self._transform, self._switch = transform, switch
        switch.note_change(was_on=False)  # A budget may turn tiling on between a forward pass and its backward.

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not args or not all(isinstance(arg, Tensor) for arg in args) or args[0].ndim not in (2, 3):
            return self.inner(*args, **kwargs)
        dim, tokens = args[0].ndim - 2, self._transform.tokens
        length, size = args[0].shape[dim], max(tokens // max(args[0].shape[0], 1), 1) if dim else tokens
        if not torch.compiler.is_compiling() and is_proving():  # The proof may have less than one tile of the batch.
            size = min(size, -(-length // 2))
        if length <= size or not self._is_allowed():
            return self.inner(*args)
        return in_tiles(self.module, self.inner, args, dim, size)

    def _is_allowed(self) -> bool:
        if torch.compiler.is_compiling():
            return self._switch.is_on and not has_inner_hooks(self.module)
        return self._transform.allows(self.module)


def find_tileable(parts: ModelParts) -> list[nn.Module]:
    """Call this inside `probe.trial_runs`."""
    length = probe.probe_length(parts)
    with probe.recording(_candidates(parts.decoder)) as calls:
        probe.run_decoder(parts, 1, length)
    return [module for module, call in calls.items() if probe.is_tokenwise(module, call, length)]


def _candidates(module: nn.Module) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        # A router's output is collected for the auxiliary loss, and must be that of all tokens at once.
        if breaks_graphs(child):  # Only expert parallelism does, and its waves are tiles already.
            continue
        has_router = any(
            inner.rpartition(".")[2] in ("experts", "router") for inner, _ in child.named_modules() if inner
        )
        is_fused = type(child) in (nn.LayerNorm, nn.RMSNorm)
        if (_ATTRIBUTES.fullmatch(name) or _CLASSES.fullmatch(type(child).__name__)) and not (has_router or is_fused):
            yield child
        else:
            yield from _candidates(child)
