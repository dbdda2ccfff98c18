"""Counts the tokens of a batch and the model FLOPs that training on them takes, with no host wait."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.transforms.base.forward_call import tokens_of
from truezero.transforms.base.model_parts import find_parts

# Dense 16-bit TFLOP/s from the makers' data sheets, by the first pattern that is found in the device's name.
_PEAKS = {
    r"H100 PCIe": 756,
    r"H[12]00 NVL": 835,
    r"\bG?H[12]00\b": 989,
    r"\bB200\b": 2250,
    r"\bA100\b": 312,
    r"\bL40S\b": 362,
    r"\bL4\b": 121,
    r"RTX 4090$": 165,
    r"\bMI3(00|25)X\b": 1307,
}


class Work(NamedTuple):
    # `slots` counts positions with the padding, and `tokens` without.
    slots: float = 0
    tokens: float = 0
    flops: float = 0


class WorkCounter:
    """Adds up the training batches that are passed to an engine."""

    def __init__(self, model: nn.Module) -> None:
        self._per_token, self._per_pair = _flops_of(model)
        self._slots = 0
        # The real tokens, and the pairs of a query and a key that causal attention computes. They stay on the device.
        self._tokens: Tensor | int = 0
        self._pairs: Tensor | int = 0

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first = args[0] if args else None
        arguments = dict(first) if isinstance(first, Mapping) else {"input_ids": first} if self._per_token else {}
        arguments |= kwargs
        if (tokens := tokens_of(arguments)) is None or tokens.ndim < 2:
            return
        shape = tokens.shape[:2]
        mask, positions = (_if_shaped(arguments.get(name), shape) for name in ("attention_mask", "position_ids"))
        self._slots += shape.numel()
        real: Tensor | int
        pairs: Tensor | int
        with torch_private.unobserved():
            if mask is not None:
                lengths = mask.count_nonzero(1)
                real, pairs = lengths.sum(), (lengths * (lengths + 1) // 2).sum()
            elif positions is not None:  # Packed rows start again at 0 with each document.
                real, pairs = shape.numel(), positions.sum() + shape.numel()
            else:
                real, pairs = shape.numel(), shape.numel() * (shape[1] + 1) // 2
            self._tokens, self._pairs = self._tokens + real, self._pairs + pairs

    def take(self) -> Work:
        """The work since the last call. The host waits for the device."""
        slots, tokens, pairs = self._slots, int(self._tokens), int(self._pairs)
        self.clear()
        return Work(slots, tokens, tokens * self._per_token + pairs * self._per_pair)

    def clear(self) -> None:
        self._slots = self._tokens = self._pairs = 0


def _if_shaped(value: Any, shape: torch.Size) -> Tensor | None:
    return value if isinstance(value, Tensor) and value.shape == shape else None


def _flops_of(model: nn.Module) -> tuple[float, float]:
    """Training FLOPs per token and per query-key pair, or zeros if the model is not a transformers decoder."""
    if (parts := find_parts(model)) is None:
        return 0, 0
    config = parts.config
    counts = (_size(config, name) for name in ("num_local_experts", "num_experts", "n_routed_experts"))
    experts, top_k = next(filter(None, counts), 0), _size(config, "num_experts_per_tok")
    routed = top_k / experts if top_k and experts else 1
    per_token = 0.0
    for name, module in [*parts.decoder.named_modules(), *(parts.head.named_modules() if parts.head else ())]:
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            if weight.ndim > 1:
                # A quantised weight has the shape of its bytes. A frozen one needs no gradient of its own.
                size = module.in_features * module.out_features if isinstance(module, nn.Linear) else weight.numel()
                per_token += size * (6 if weight.requires_grad else 4) * (routed if "experts" in name.split(".") else 1)
    heads = _size(config, "num_attention_heads")
    width = heads * _size(config, "head_dim") or config.hidden_size
    return per_token, 12 * config.num_hidden_layers * width * bool(heads)


def _size(config: Any, name: str) -> int:
    """0 unless it is one number. Gemma 4's config raises for a size that differs between layers."""
    with contextlib.suppress(AttributeError, RuntimeError):
        if isinstance(size := getattr(config, name), int):
            return size
    return 0


def peak_flops(device: torch.device) -> float | None:
    """What a known GPU can do in 16 bits."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((1e12 * peak for pattern, peak in _PEAKS.items() if re.search(pattern, name)), None)
