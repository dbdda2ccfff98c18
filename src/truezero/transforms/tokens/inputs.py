"""Reads from a decoder's call what a `TokenTree` is made of, with one wait for the device."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truezero.transforms.tokens.masks import Masks, is_dense, reach_of

# Large odd numbers, for hashing modulo 2^64.
_ODD = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9)


class HostBatch(NamedTuple):
    """Each is `[rows, length]`."""

    real: np.ndarray
    keys: np.ndarray
    # The last column that each slot attends to, if a mask has an unknown pattern.
    reach: np.ndarray | None
    # The slots that the loss is known to read.
    needed: np.ndarray | None
    # Why equal keys may not mean equal tokens.
    obstacle: str | None = None


@dataclasses.dataclass
class DecoderInputs:
    """The tensors of one call, by their roles."""

    tokens: Tensor
    real: Tensor | None
    # All inputs that have a value for each token, as `[rows, length, ...]`.
    per_token: list[Tensor]
    # Masks that the decoder is given ready, and whose pattern is not known.
    unknown_masks: list[Any]
    # Whether the call has document bounds of its own.
    has_bounds: bool
    needed: Tensor | None = None
    # The slots whose embedding is zero and needs a gradient, if a tower may have made it.
    blank: Tensor | None = None

    @classmethod
    def of(cls, tokens: Tensor, arguments: dict[str, Any], masks: Masks) -> "DecoderInputs | None":
        """None if the call has something that cannot be laid out in one row."""
        shape, given = tokens.shape[:2], arguments.get("attention_mask")
        real, unknown = given, []
        if given is not None and getattr(given, "shape", None) != shape:
            # A vision-language model makes the masks before it calls its decoder.
            ready = [each for each in (given.values() if isinstance(given, dict) else [given]) if each is not None]
            origins = [origin for each in ready if (origin := masks.origin_of(each))]
            if len(origins) < len(ready):
                return None
            real = origins[0].padding if origins else None
            unknown = [each for each, origin in zip(ready, origins, strict=True) if origin.window is None]
        if real is not None and real.shape != shape:
            return None
        per_token, has_bounds = [], False
        for name, value in arguments.items():
            if not isinstance(value, Tensor) or name == "attention_mask" or name.endswith("labels"):
                continue
            if name.startswith(("cu_seq", "seq_idx")):
                has_bounds = True
            elif name == "position_ids" and value.ndim == 3:
                per_token.append(value.expand(-1, *shape).permute(1, 2, 0))
            elif value.shape[:2] == shape:
                per_token.append(value)
            elif value.ndim and len(value) == shape[0] > 1 and name not in ("cache_position", "logits_to_keep"):
                return None  # A value for each row.
        return cls(tokens, real, per_token, unknown, has_bounds)

    def note_labels(self, labels: Tensor, *, is_shifted: bool) -> None:
        """A causal loss reads the slot before each label, and a token classifier the label's own."""
        labelled = labels.to(self.tokens.device, non_blocking=True) != -100
        self.note_needed(labelled if is_shifted else labelled | torch.nn.functional.pad(labelled[:, 1:], (0, 1)))

    def note_needed(self, slots: Tensor) -> None:
        self.needed = slots if self.needed is None else self.needed | slots

    def note_all_needed(self) -> None:
        self.needed = self.tokens.new_ones(self.tokens.shape[:2], dtype=torch.bool)

    def read(self, *, with_keys: bool) -> HostBatch:
        (rows, length), device = self.tokens.shape[:2], self.tokens.device
        reaches = [reach_of(mask, rows) for mask in self.unknown_masks if with_keys and is_dense(mask, rows, length)]
        keys = None
        for values in (*self.per_token, *reaches) if with_keys else ():
            digest = _digest(values.detach().to(device, non_blocking=True))
            keys = digest if keys is None else _mixed(keys) + digest
        reach = torch.stack(reaches).amax(0) if reaches else None
        real = None if self.real is None else self.real.to(device, non_blocking=True) != 0
        tensors = (real, keys, reach, self.needed, self.blank)
        present = [each.long() for each in tensors if each is not None]
        arrays = iter(torch.stack(present).cpu().numpy() if present else ())
        on_host: list[Any] = [None if each is None else next(arrays) for each in tensors]
        batch = HostBatch(
            np.ones((rows, length), bool) if real is None else on_host[0] != 0,
            np.zeros((rows, length), np.int64) if keys is None else on_host[1],
            *on_host[2:4],
        )
        if self.blank is not None and on_host[4][batch.real].any():
            return batch._replace(obstacle="embeddings are zero, as a new projector's are for every image")
        return batch


def _digest(values: Tensor) -> Tensor:
    """`[rows, length]`: an id itself, or a 64-bit hash of a token's bits."""
    if values.ndim == 2 and not values.is_floating_point():
        return values.long()
    values = values.reshape(*values.shape[:2], -1).contiguous()
    bits = values.view(torch.int16) if values.dtype.itemsize > 1 else values
    factors = _mixed(_mixed(torch.arange(1, bits.shape[2] + 1, device=values.device))) | 1
    return torch.stack([(row * factors).sum(1) for row in bits])  # By rows, since the products are 64 bits wide.


def _mixed(values: Tensor) -> Tensor:
    values = values * _ODD[0]
    return (values ^ (values >> 29)) * _ODD[1]
