"""Divides the tokens of a fused head, such as trl's or Liger's, among a group.

Such a head is one autograd function of the flattened hidden states and the head's weight. The head module never runs,
so without this every rank would compute all of it.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truezero.semantics.patching import patched
from truezero.transforms.base.script_hooks import has_gradient_hooks
from truezero.transforms.sequence.slices import Slices

# The functions that are known to treat each token alone, by module. They take `[tokens, hidden size]`, then the weight.
IN_FORWARD = {
    "trl.kernels": "ChunkedLogProbFunction",
    "liger_kernel.transformers.functional": "LigerFusedLinearCrossEntropyFunction",
}
# DistillationTrainer calls the decoder, and later this.
AFTER_FORWARD = {"trl.kernels.chunked_divergence": "ChunkedDivergenceFunction"}
_WEIGHTS = ("weight", "bias")
# Among Liger's results. It is a mean over the labels, whatever the reduction.
_ACCURACY = 2


@contextlib.contextmanager
def sharing_tokens(functions: dict[str, str], ranks: tuple[int, ...], head: nn.Module | None) -> Iterator[None]:
    """Inside, all of `ranks` must give these functions the same hidden states for `head`."""
    with contextlib.ExitStack() as patches:
        for module, name in functions.items():
            if head is not None and (function := getattr(sys.modules.get(module), name, None)):
                shared = functools.partial(_apply, function.apply, inspect.signature(function.forward), ranks, head)
                patches.enter_context(patched(function, "apply", staticmethod(shared)))
        yield


def _apply(
    apply: Callable[..., Any], signature: inspect.Signature, ranks: tuple[int, ...], head: nn.Module, *args: Any
) -> Any:
    (bound := signature.bind(None, *args)).apply_defaults()
    given, tokens = dict(list(bound.arguments.items())[1:]), len(args[0])
    by_token = {name: each for name, each in given.items() if isinstance(each, Tensor) and not name.endswith(_WEIGHTS)}
    if (
        args[1] is not head.weight
        or given.get("ce_weight") is not None
        or tokens < len(ranks)
        or any(each.shape[:1] != (tokens,) for each in by_token.values())
    ):
        return apply(*args)
    slices = Slices.even(ranks, 1, tokens)
    if any(slices.from_each_rank(any(map(has_gradient_hooks, head.parameters())), "the hooks on the head's weights")):
        return apply(*args)
    given |= {name: slices.select(each, 0) for name, each in by_token.items()}
    results = apply(*list(given.values())[: len(args)])
    if isinstance(results, Tensor):
        return _combined(slices, given, 0, results)
    return tuple(None if each is None else _combined(slices, given, at, each) for at, each in enumerate(results))


def _combined(slices: Slices, given: dict[str, Any], at: int, result: Tensor) -> Tensor:
    """One of the function's results for all tokens, from this rank's."""
    if result.ndim:
        return slices.restore(result, 0, "the head's results")
    if given["reduction"] == "mean" or at == _ACCURACY:
        labels = (given["target"] != given["ignore_index"]).sum()
        result = torch.where(labels > 0, result, 0) * (labels / slices.sum(labels, "the number of labels").clamp(min=1))
    return slices.sum(result, "the head's results").clone()  # Models add their auxiliary loss in place.
