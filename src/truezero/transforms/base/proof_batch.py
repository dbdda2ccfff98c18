"""Cuts a real batch down to the part that the plain pass of a proof has memory for."""

import functools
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
# Without its backward, a block has room for this many times the tokens.
LONGER = 5
# Two rows show all that more would, so beyond these tokens a proof takes no further row.
_ENOUGH_TOKENS = 1024
# Uncompiled, flex attention makes the whole attention matrix.
_LONGEST_WITH_FLEX = 2048
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "layer_past")
_OUTPUT_FLAGS = ("output_attentions", "output_hidden_states", "output_router_logits")


class ProofBatch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Gives a decoder's batch for another number of tokens.
    recut: "Callable[[int], ProofBatch] | None" = None
    # How many it may have, which is at most twice as many as it has.
    tokens: int = 0
    has_cut_rows: bool = False

    @property
    def mask(self) -> Tensor | None:
        """`[rows, length]`, false at padding."""
        mask = self.kwargs.get("attention_mask")
        return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None

    def halved(self) -> "ProofBatch | None":
        return self.recut(self.tokens // 2) if self.recut and self.tokens > _FEWEST_TOKENS else None

    def lengthened(self) -> "ProofBatch | None":
        """For a pass without gradients, if the row has been cut."""
        return self.recut(LONGER * self.tokens) if self.recut and self.has_cut_rows else None

    def given_to(self, forward: Callable[..., Any], as_input: Callable[[Tensor], Tensor]) -> Any:
        """Call `forward` on copies, so that no backward reaches the script's graph."""

        def copied(tensor: Tensor) -> Tensor:
            wants_gradient = tensor.requires_grad or tensor is self.kwargs.get("inputs_embeds")
            return as_input(tensor) if wants_gradient else tensor.clone()

        args, kwargs = torch_private.map_instances(Tensor, copied, (self.args, self.kwargs))
        return forward(*args, **kwargs)


def most_tokens(width: int, own_tokens: int, settings: Settings) -> int:
    """The tokens of a pass with gradients. `LONGER` times a sixth of a rank's take less than a step with tiles does.

    A batch that is small enough is compared whole, in the pass without gradients.
    """
    spare = _SPARE_BYTES // (_TENSORS_IN_A_BLOCK * width * settings.dtype.itemsize)
    if settings.truezero.memory_budget:
        spare = min(spare, own_tokens // LONGER)
    return max(own_tokens // (LONGER + 1), spare, _FEWEST_TOKENS)


def part_of_batch(arguments: dict[str, Any], tokens: Tensor, most: int, config: Any) -> ProofBatch:
    """A decoder's arguments for at most `most` tokens, with no cache and no further outputs.

    Length comes before rows. The row with the least padding is taken, from its first real token on, and then those
    with the most.
    """
    rows, length = tokens.shape[:2]
    is_flex = getattr(config, "_attn_implementation", None) == "flex_attention"
    row_length = min(length, _LONGEST_WITH_FLEX) if is_flex else length
    kept_length, mask = min(row_length, most), arguments.get("attention_mask")
    kept_rows = min(rows, most // kept_length, max(2, _ENOUGH_TOKENS // kept_length))
    part = {name: value for name, value in arguments.items() if name not in _CACHE_NAMES}
    if any(arguments.get(name) is not None for name in _CACHE_NAMES):  # Masks and positions count the cached tokens.
        part = {name: value for name, value in part.items() if value is tokens or isinstance(value, bool)}
    if (kept_rows, kept_length) != (rows, length):
        chosen, start = torch.arange(kept_rows), 0
        if isinstance(mask, Tensor) and mask.shape == (rows, length):
            real = (mask != 0).int().cpu()
            chosen = real.sum(1).argsort(stable=True).roll(1)[:kept_rows]
            start = min(int(real[chosen[0]].argmax()), length - kept_length)
        part = _cut(part, rows, length, chosen, slice(start, start + kept_length))
    flags = [name for name in _OUTPUT_FLAGS if part.get(name) or getattr(config, name, False)]
    part |= dict.fromkeys((*flags, "use_cache"), False)
    recut = functools.partial(part_of_batch, arguments, tokens, config=config)
    return ProofBatch((), part, recut, min(most, max(kept_rows, 2) * kept_length), kept_length < row_length)


def _cut(arguments: dict[str, Any], rows: int, length: int, chosen: Tensor, span: slice) -> dict[str, Any]:
    """Keep the arguments that have a value for each token, and plain options. The decoder makes its own masks."""
    part: dict[str, Any] = {}
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            if isinstance(value, bool | float | str):
                part[name] = value
        elif value.shape[:2] == (rows, length) and not (name == "position_ids" and value.ndim == 3):
            # With a graph, a checkpoint around the model would see a saved tensor that its recomputation lacks.
            part[name] = value.detach()[chosen, span].requires_grad_(value.requires_grad)
        elif value.shape[-2:] == (rows, length) and name == "position_ids":  # One for each axis of an image.
            part[name] = value[..., chosen, span]
        elif value.shape in ((length,), (1, length)) and not name.startswith("cu_seq"):
            part[name] = value[..., span]
    # Images go into the first blocks at these places, and are left out with them.
    part.pop("visual_pos_masks", None)
    return part
