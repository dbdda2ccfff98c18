"""What expert parallelism costs in memory and traffic, if the routing is even."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truezero.plan.experts import find_experts

# What transformers' configs call the number of experts that a token chooses.
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k", "top_k")
# Rows cross the link twice in forward. In backward the tokens and their gradients go out, and one gradient comes back.
_CROSSINGS = 5


class Mixture(NamedTuple):
    """One layer's experts."""

    experts: int
    top_k: int
    width: int
    inner: int

    def rows_for_each_owner(self, tokens: int, owners: int) -> float:
        """A token travels once to each owner of any of its experts."""
        missed = math.comb(self.experts - self.experts // owners, self.top_k) / math.comb(self.experts, self.top_k)
        return tokens * (1 - missed)

    def sent(self, tokens: int, owners: int, itemsize: int) -> float:
        """Bytes, in one micro-batch."""
        return _CROSSINGS * (owners - 1) * self.rows_for_each_owner(tokens, owners) * self.width * itemsize

    def workspace(self, tokens: int, owners: int, itemsize: int) -> int:
        """Bytes, while an owner recomputes one wave and takes its gradients."""
        rows = owners * self.rows_for_each_owner(tokens, owners)
        return round((3 * rows * self.width + tokens * self.top_k * 6 * (self.width + self.inner)) * itemsize)


def mixtures(model: nn.Module) -> Iterator[Mixture]:
    for experts in find_experts(model):
        module = experts.module
        if (down := getattr(module, "down_proj", None)) is not None and down.ndim == 3:
            inner, width = down.shape[1:] if module.is_transposed else down.shape[:0:-1]
            sizes = (getattr(module.config, key, None) for key in _TOP_K)
            top_k = next((max(size) if isinstance(size, list) else size for size in sizes if size), 1)
            yield Mixture(module.num_experts, min(top_k, module.num_experts), width, inner)


def possible_sizes(model: nn.Module, ranks: int) -> list[int]:
    """The values of `autoep_size` above 1 that divide the ranks and the experts."""
    counts = [each.experts for each in mixtures(model)]
    return [size for size in range(2, ranks + 1) if counts and math.gcd(ranks, *counts) % size == 0]


def without_experts(model: nn.Module) -> nn.Module:
    """A copy for tracing activations, in which the experts save only their inputs, as under expert parallelism."""
    twin = copy.deepcopy(model)
    for experts in find_experts(twin):
        experts.module.forward = _SavesInputs.apply
    return twin


class _SavesInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, chosen: Tensor, routing: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, chosen, routing)
        return torch.empty_like(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        hidden, _, routing = ctx.saved_tensors
        return torch.empty_like(hidden), None, torch.empty_like(routing)
