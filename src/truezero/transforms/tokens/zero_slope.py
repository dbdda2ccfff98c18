"""Lets `PaddingGuard` detect a loss that reads padding but has a zero gradient there.

Dropped positions are zero, and at zero a square has no slope. Nor has a KL divergence between two models that both
have zeros there. So where such an operation gets a gradient and passes none on, a hook injects a tiny marker gradient.
A mask between the operation and the decoder removes the marker, as it would any gradient. Below a mask there is none.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from truezero import torch_private
from truezero.transforms.base.graph import Node, children, nodes_of, reachable

# None of these can act as a mask.
_ZERO_SLOPE = re.compile(r"(Pow|Abs|LinalgVectorNorm|Norm|Var|Std|MseLoss|SmoothL1Loss|HuberLoss|LogSoftmax)Backward\d")
_DECODER_OUTPUT = "truezero decoder output"
# Far below any gradient that counts. fp16 has no smaller normal number.
_MARKER, _MARKER_IN_FP16 = 2.0**-60, 2.0**-14


def tag_outputs(output: Any) -> None:
    with torch_private.subclasses_off():
        for node in filter(None, nodes_of(torch_private.instances_in(Tensor, output))):
            node.metadata[_DECODER_OUTPUT] = True


def nodes_to_hook(roots: Iterable[Any]) -> list[Node]:
    """The operations between `roots` and the tagged outputs whose slope may be zero."""
    above = reachable(nodes_of(roots), stop=_is_output)
    parents: dict[Node, list[Node]] = {node: [] for node in above}
    for node in above:
        for child in () if _is_output(node) else children(node):
            parents[child].append(node)
    readers, waiting = set[Node](), list(filter(_is_output, above))
    while waiting:
        new = set(parents[waiting.pop()]) - readers
        readers |= new
        waiting += new
    return list(filter(_may_have_zero_slope, readers))


def inject_marker(outgoing: tuple[Tensor | None, ...], incoming: tuple[Tensor | None, ...], *, is_fp16: bool) -> None:
    """A node's hook. It edits one number of each token, so it costs no pass over the logits."""
    if (gradient := incoming[0]) is None or gradient.is_complex() or torch.is_grad_enabled():
        return
    size = _MARKER_IN_FP16 if is_fp16 else _MARKER
    for result in outgoing:
        if result is None or result.ndim < 2 or not result.numel() or not result.is_floating_point():
            continue
        first, given = result[..., 0], gradient[..., 0] if gradient.ndim == result.ndim else gradient
        if given.shape == first.shape or given.numel() == 1:
            first.copy_(torch.where(first == 0, given.clamp(-size, size), first))


def _is_output(node: Node) -> bool:
    return _DECODER_OUTPUT in node.metadata


def _may_have_zero_slope(node: Node) -> bool:
    is_square = node.name() == "MulBackward0" and len(set(node.next_functions)) == 1
    return is_square or bool(_ZERO_SLOPE.fullmatch(node.name()))
