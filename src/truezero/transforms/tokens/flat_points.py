"""Shows `PaddingGuard` a loss that reads padding although its gradient there is zero.

Dropped positions are zero, and at zero a square has no slope. Nor has a KL divergence between two models that both
have zeros there. So where such an operation gets a gradient and passes none on, a hook passes on a trace. A mask
between the operation and the decoder removes the trace, as it would any gradient. A mask above it prevents the trace.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from truezero import torch_private
from truezero.transforms.base.graph import Node, children, nodes_of, reachable

# None of these can act as a mask.
_FLAT = re.compile(r"(Pow|Abs|LinalgVectorNorm|Norm|Var|Std|MseLoss|SmoothL1Loss|HuberLoss|LogSoftmax)Backward\d")
_DECODER_OUTPUT = "truezero decoder output"
# Far below any gradient that counts. fp16 has no smaller normal number.
_TRACE, _TRACE_IN_FP16 = 2.0**-60, 2.0**-14


def mark_outputs(output: Any) -> None:
    with torch_private.subclasses_off():
        for node in filter(None, nodes_of(torch_private.instances_in(Tensor, output))):
            node.metadata[_DECODER_OUTPUT] = True


def flat_nodes(roots: Iterable[Any]) -> list[Node]:
    """The operations between `roots` and the marked outputs whose slope may be zero."""
    above = reachable(nodes_of(roots), stop=_is_output)
    parents: dict[Node, list[Node]] = {node: [] for node in above}
    for node in above:
        for child in () if _is_output(node) else children(node):
            parents[child].append(node)
    readers, waiting = set(), list(filter(_is_output, above))
    while waiting:
        new = set(parents[waiting.pop()]) - readers
        readers |= new
        waiting += new
    return list(filter(_may_be_flat, readers))


def leave_trace(outgoing: tuple[Tensor | None, ...], incoming: tuple[Tensor | None, ...], *, is_fp16: bool) -> None:
    """A node's hook. It edits one number of each token, so it costs no pass over the logits."""
    if (gradient := incoming[0]) is None or gradient.is_complex() or torch.is_grad_enabled():
        return
    size = _TRACE_IN_FP16 if is_fp16 else _TRACE
    for result in outgoing:
        if result is None or result.ndim < 2 or not result.numel() or not result.is_floating_point():
            continue
        first, given = result[..., 0], gradient[..., 0] if gradient.ndim == result.ndim else gradient
        if given.shape == first.shape or given.numel() == 1:
            first.copy_(torch.where(first == 0, given.clamp(-size, size), first))


def _is_output(node: Node) -> bool:
    return _DECODER_OUTPUT in node.metadata


def _may_be_flat(node: Node) -> bool:
    is_square = node.name() == "MulBackward0" and len(set(node.next_functions)) == 1
    return is_square or bool(_FLAT.fullmatch(node.name()))
