"""With `tiled_mlp`, attention over a very long batch runs on a quarter of its heads at a time.

Flash attention's backward needs dq in fp32, and dk and dv for every query head: four times the size of the queries.
Heads do not depend on each other in torch's `scaled_dot_product_attention`, so this needs no proof.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from truezero import torch_private
from truezero.sharding.chain import Link, Order

_GROUPS = 4
# From this many tiles of tokens on. On fewer, a group of heads might not fill the device.
_FEWEST_TILES = 16


def tile_attention(blocks: Iterable[nn.Module], tile_tokens: int, cleanup: contextlib.ExitStack) -> None:
    for block in blocks:
        for module in block.children():
            if type(module).__name__.endswith("Attention"):
                TiledAttention(_FEWEST_TILES * tile_tokens).install(cleanup, module)


class TiledAttention(Link):
    order = Order.TILES
    as_method = True

    def __init__(self, fewest_tokens: int) -> None:
        self._fewest_tokens = fewest_tokens
        # A budget may turn tiling on between a forward pass and its recomputation, which must then not be tiled.
        self._since = torch_private.next_node_number()

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._applies(args[0] if args else kwargs.get("hidden_states")):
            return self.inner(*args, **kwargs)
        with _HeadsInGroups():
            return self.inner(*args, **kwargs)

    def _applies(self, hidden: Any) -> bool:
        is_long = isinstance(hidden, Tensor) and hidden.shape[:-1].numel() >= self._fewest_tokens
        return is_long and torch.is_grad_enabled() and not torch_private.is_in_node_before(self._since)


class _HeadsInGroups(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (attend_in_groups if function is scaled_dot_product_attention else function)(*args, **kwargs or {})


def attend_in_groups(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
) -> Tensor:
    """`scaled_dot_product_attention`. With dropout it stays whole, since groups would draw other masks."""
    is_usual = query.ndim == key.ndim == value.ndim == 4 and key.shape[1] == value.shape[1]
    if dropout_p or not is_usual or query.shape[1] == 1 or query.shape[1] % key.shape[1]:
        return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, *args, **kwargs)
    units = key.shape[1] if key.shape[1] > 1 else query.shape[1]
    groups = min(_GROUPS, units)
    shares = [(units + at) // groups for at in range(groups)]

    def cut(tensor: Any) -> list[Any]:
        """Heads are cut and joined behind the tokens, where they lie in memory. What all heads share stays whole."""
        if tensor is None or tensor.ndim < 3 or tensor.shape[-3] == 1:
            return [tensor] * groups
        sizes = [share * tensor.shape[-3] // units for share in shares]
        return [part.transpose(-2, -3) for part in tensor.transpose(-2, -3).split(sizes, -2)]

    parts = zip(*map(cut, (query, key, value, attn_mask)), strict=True)
    results = [scaled_dot_product_attention(q, k, v, mask, 0.0, *args, **kwargs) for q, k, v, mask in parts]
    return torch.cat([result.transpose(1, 2) for result in results], 2).transpose(1, 2)
