"""Sorts a decoder's arguments into those that travel with a row, and those that all ranks must have alike."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truezero.transforms.base.forward_call import tokens_of
from truezero.transforms.base.snapshot import ATOMS

# transformers hands these on to the decoder, but only the loss reads them.
_FOR_THE_LOSS = ("num_items_in_batch", "labels", "shift_labels")
# Hidden states are not only outputs: a script may ask for the gradient that passes through them.
_STAYING_OUTPUTS = ("output_hidden_states", "output_attentions")


class MustStay(Exception):
    """Says why this rank's rows cannot travel. It completes "since ..."."""


class RowInputs(NamedTuple):
    # By name, as `[rows, length, ...]`.
    tensors: dict[str, Tensor]
    options: dict[str, Any]
    # The names of the tensors that need a gradient.
    differentiable: list[str]

    @classmethod
    def of(cls, arguments: dict[str, Any], config: Any) -> "RowInputs":
        tokens, tensors, options = tokens_of(arguments), {}, {}
        assert tokens is not None
        shape = tokens.shape[:2]
        for name, value in sorted(arguments.items()):
            if value is None or name in _FOR_THE_LOSS:
                continue
            if name == "position_ids" and value.ndim in (2, 3):  # An image has positions on three axes.
                value = value.expand(*value.shape[:-2], *shape).movedim((-2, -1), (0, 1))
            if type(value) in ATOMS:
                options[name] = value
            elif type(value) is Tensor and value.shape[:2] == shape and value.device == tokens.device:
                tensors[name] = value
            else:
                raise MustStay(f"the decoder gets a {name} that cannot be cut into rows")
        for name in _STAYING_OUTPUTS:
            if options.get(name, getattr(config, name, False)):
                raise MustStay(f"the call has {name}")
        if "position_ids" in tensors:
            # transformers looks for documents in them if there is no mask, or if flash attention gets one full row.
            if "attention_mask" not in tensors or "flash" in (config._attn_implementation or ""):
                raise MustStay("position_ids may mark the bounds of packed documents")
            if scaling_length(config) < sys.maxsize:
                raise MustStay("the rotary embedding depends on the largest of the position_ids")
        if "attention_mask" not in tensors:
            tensors["attention_mask"] = torch.ones(shape, dtype=torch.long, device=tokens.device)
        if tensors["attention_mask"].ndim != 2:
            raise MustStay("attention_mask has more than two dimensions")
        differentiable = [name for name, each in tensors.items() if each.requires_grad and torch.is_grad_enabled()]
        return cls(dict(sorted(tensors.items())), options, differentiable)

    @property
    def shape(self) -> tuple[int, int]:
        rows, length = self.tensors["attention_mask"].shape
        return rows, length

    @property
    def form(self) -> list[Any]:
        """What must be equal on ranks that exchange rows."""
        tensors = [(name, each.dtype, each.shape[2:]) for name, each in self.tensors.items()]
        return [tensors, self.options, self.differentiable]

    def as_arguments(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """The decoder's keywords, with other rows."""
        if "position_ids" in tensors:
            tensors = tensors | {"position_ids": tensors["position_ids"].movedim((0, 1), (-2, -1))}
        return self.options | tensors | {"return_dict": True}


def scaling_length(config: Any) -> int:
    """The length from which dynamic RoPE or LongRoPE changes all rows' positions by the batch's width."""
    given = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in given.values() if isinstance(each, dict)] or [given]
    names = ("max_position_embeddings", "original_max_position_embeddings")
    scaled = (
        each for each in by_layer_type if each.get("rope_type") == "longrope" or "dynamic" in str(each.get("rope_type"))
    )
    lengths = (each.get(name) or getattr(config, name, None) for each in scaled for name in names)
    return min(filter(None, lengths), default=sys.maxsize)
