"""Cuts a real batch down to the part that the plain pass of a proof has memory for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truezero import torch_private
from truezero.config import Settings

# One plain block, with its backward, holds about this many tensors of the size of its input.
_TENSORS_IN_A_BLOCK = 64
# Any run can spare this much, unless it has a memory budget.
_SPARE_BYTES = 1 << 29
_FEWEST_TOKENS = 256
# Uncompiled, flex attention makes the whole attention matrix.
_LONGEST_WITH_FLEX = 2048
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "layer_past")
_OUTPUT_FLAGS = ("output_attentions", "output_hidden_states", "output_router_logits")


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Gives a decoder's batch for another number of tokens.
    recut: "Callable[[int], Batch] | None" = None
    tokens: int = 0

    @property
    def mask(self) -> Tensor | None:
        """`[rows, length]`, false at padding."""
        mask = self.kwargs.get("attention_mask")
        return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None

    def halved(self) -> "Batch | None":
        return self.recut(self.tokens // 2) if self.recut and self.tokens > _FEWEST_TOKENS else None

    def given_to(self, forward: Callable[..., Any], as_input: Callable[[Tensor], Tensor]) -> Any:
        """Call `forward` on copies, so that no backward reaches the script's graph."""

        def copied(tensor: Tensor) -> Tensor:
            wants_gradient = tensor.requires_grad or tensor is self.kwargs.get("inputs_embeds")
            return as_input(tensor) if wants_gradient else tensor.clone()

        args, kwargs = torch_private.map_instances(Tensor, copied, (self.args, self.kwargs))
        return forward(*args, **kwargs)


def most_tokens(width: int, own_tokens: int, settings: Settings) -> int:
    """A tiled block takes a third of a plain one's memory, so a third of a rank's tokens fit if the step does."""
    spare = 0 if settings.truezero.memory_budget else _SPARE_BYTES
    return max(own_tokens // 3, spare // (_TENSORS_IN_A_BLOCK * width * settings.dtype.itemsize), _FEWEST_TOKENS)


def part_of_batch(arguments: dict[str, Any], tokens: Tensor, most: int, config: Any) -> Batch:
    """A decoder's arguments for at most `most` tokens, with no cache and no further outputs.

    Length comes before rows. The rows with the least padding are taken, from their first real token on.
    """
    rows, length = tokens.shape[:2]
    is_flex = getattr(config, "_attn_implementation", None) == "flex_attention"
    kept_length = min(length, most, _LONGEST_WITH_FLEX if is_flex else length)
    kept_rows, mask = min(rows, most // kept_length), arguments.get("attention_mask")
    part = {name: value for name, value in arguments.items() if name not in _CACHE_NAMES}
    if any(arguments.get(name) is not None for name in _CACHE_NAMES):  # Masks and positions count the cached tokens.
        part = {name: value for name, value in part.items() if value is tokens or isinstance(value, bool)}
    if (kept_rows, kept_length) != (rows, length):
        chosen, start = torch.arange(kept_rows), 0
        if isinstance(mask, Tensor) and mask.shape == (rows, length):
            real = (mask != 0).int().cpu()
            chosen = real.sum(1).argsort(descending=True, stable=True)[:kept_rows]
            start = min(int(real[chosen[0]].argmax()), length - kept_length)
        part = _cut(part, rows, length, chosen, slice(start, start + kept_length))
    flags = [name for name in _OUTPUT_FLAGS if part.get(name) or getattr(config, name, False)]
    part |= dict.fromkeys((*flags, "use_cache"), False)
    return Batch((), part, lambda fewer: part_of_batch(arguments, tokens, fewer, config), kept_rows * kept_length)


def _cut(arguments: dict[str, Any], rows: int, length: int, chosen: Tensor, span: slice) -> dict[str, Any]:
    """Keep the arguments that have a value for each token, and plain options. The decoder makes its own masks."""
    part: dict[str, Any] = {}
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            if isinstance(value, bool | float | str):
                part[name] = value
        elif value.shape[:2] == (rows, length) and not (name == "position_ids" and value.ndim == 3):
            part[name] = value[chosen, span]
        elif value.shape[-2:] == (rows, length) and name == "position_ids":  # One for each axis of an image.
            part[name] = value[..., chosen, span]
        elif value.shape in ((length,), (1, length)) and not name.startswith("cu_seq"):
            part[name] = value[..., span]
    # Images go into the first blocks at these places, and are left out with them.
    part.pop("visual_pos_masks", None)
    return part
