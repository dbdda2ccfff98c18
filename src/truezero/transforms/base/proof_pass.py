"""One pass of the proof, and how two are compared.

A pass is cut into segments, each of which ends at a block's output. There it runs the segment's backward at once, from
a fixed random gradient, and goes on from a new leaf. So it holds one block's activations at a time. A transformed pass
goes on from the *plain* output. Rounding errors therefore do not add up over the blocks, and one pass finds every
block that differs. What a block leaves for later ones in other ways, such as keys and values, reaches them as usual.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truezero import generators, torch_private
from truezero.core.runtime import runtime
from truezero.transforms.base.deferred import Deferred
from truezero.transforms.base.probe import has_experts, with_first

# A gradient is reduced to this many rows and columns, by random projections.
_SKETCH = 8
# The size of the gradient that enters a segment. It is so small that any gradient which a layer adds in its own
# backward, such as that of a balance loss, stands out. fp16 lacks the range, so there backward runs again from zeros.
_SCALES, _SCALES_IN_FP16 = (2.0**-48,), (2.0**-4, 0.0)
# A gradient that comes back this many times larger has been added to.
_ADDED = 2.0**20
_GRADIENTS = {1: "the gradient of its input", 2: "the gradient of its weights"}


class Tolerance(NamedTuple):
    """Relative differences that rounding may cause in one segment."""

    output: float
    gradient: float
    # The share of the tokens that may be further off. With experts, rounding sends some tokens to other ones.
    outliers: float
    rerouted: float


_IN_FP32 = Tolerance(output=2e-4, gradient=1e-3, outliers=0.0, rerouted=0.001)
_IN_16_BITS = Tolerance(output=0.02, gradient=0.1, outliers=0.005, rerouted=0.15)
# For the gradients of a segment in which tokens may have gone to other experts.
_AFTER_REROUTING = 0.8


class Difference(NamedTuple):
    what: str
    size: float = float("inf")

    def __str__(self) -> str:
        return f"{self.what} is {self.size:.1%} off" if self.size < float("inf") else self.what


@dataclasses.dataclass
class Segment:
    # The module at whose output it ends.
    module: nn.Module
    # On the host. The plain pass has its output, and a transformed one the relative error of each token.
    values: Tensor
    # For each backward: sketches of the gradient that entered, and of those of the inputs and of the weights.
    gradients: Tensor
    has_drawn_random_numbers: bool


class ProofPass:
    """Records the segments of one run. With `plain`, it is a transformed pass."""

    def __init__(self, mask: Tensor | None, *, with_gradients: bool, plain: "ProofPass | None" = None) -> None:
        self.segments: list[Segment] = []
        # What has ended the pass early.
        self.error: str | None = None
        # `[rows, length]`, false at padding, where the results may be anything.
        self._mask, self._with_gradients, self._plain = mask, with_gradients, plain
        self._device = runtime.world.device
        self._signs: Callable[..., Tensor] = plain._signs if plain else functools.cache(_signs)
        self._begin_segment()

    def run(self, root: nn.Module, cuts: Iterable[nn.Module], call: Callable[[], Any]) -> None:
        with contextlib.ExitStack() as hooks, torch.set_grad_enabled(self._with_gradients):
            for module in cuts:
                hooks.enter_context(nn.Module.register_forward_hook(module, self._cut))
            tensors = torch_private.instances_in(Tensor, call())
            self._cut(root, (), next((each for each in tensors if each.is_floating_point()), None))

    def as_input(self, values: Tensor) -> Tensor:
        """A copy of `values` whose gradient is recorded."""
        leaf = values.detach().to(self._device, copy=True).requires_grad_(self._with_gradients)
        if self._with_gradients:
            leaf.register_hook(self._record_input_gradient)
        return leaf.clone()  # Some blocks write to their input.

    def _record_input_gradient(self, gradient: Tensor) -> None:
        """Summed over the rows, since a token that they share gets all its gradient in one of them."""
        shape = self._mask.shape if self._mask is not None else None
        rows = [dim for dim in range(gradient.ndim) if gradient.shape[dim : dim + 2] == shape]
        self._record(1, gradient.sum(rows[0]) if rows else gradient)

    def record_weight_gradient(self, gradient: Tensor) -> None:
        self._record(2, gradient)

    def _begin_segment(self) -> None:
        self._gradients = torch.zeros(len(_SCALES_IN_FP16), 3, _SKETCH, _SKETCH, device=self._device)
        self._sketches = self._gradients[0]
        self._random = generators.torch_digest(self._device)

    def _cut(self, module: nn.Module, args: Any, output: Any) -> Any:
        first = output[0] if type(output) in (tuple, list) else output
        if not isinstance(first, Tensor) or not first.is_floating_point() or torch_private.in_backward():
            return None
        has_drawn = generators.torch_digest(self._device) != self._random
        result = first.whole() if isinstance(first, Deferred) else first
        scales = _SCALES_IN_FP16 if _computes_in_fp16(module, result) else _SCALES
        for at, scale in enumerate(scales) if result.requires_grad else ():
            self._sketches = self._gradients[at]
            gradient = self._without_padding(scale * self._signs(result.shape, result.dtype, result.device))
            self._record(0, gradient)
            result.backward(gradient, retain_graph=True)  # A later block may come back here through shared keys.
        if self._plain is None:
            values = kept = result.detach().to("cpu", copy=True)
        else:
            plain = self._plain.segments[len(self.segments)]
            if plain.module is not module or plain.values.shape != result.shape:
                raise ValueError("other blocks run, or give another shape")
            values = plain.values.to(result.device)
            kept = self._errors(result.detach(), values).cpu()
        self.segments.append(Segment(module, kept, self._gradients, has_drawn))
        self._begin_segment()
        following = self.as_input(values).to(result.device)
        return with_first(output, first.holding(following) if isinstance(first, Deferred) else following)

    def _errors(self, got: Tensor, want: Tensor) -> Tensor:
        got, want = (self._without_padding(each).float() for each in (got, want))
        gaps, sizes = (got - want).norm(dim=-1).flatten(), want.norm(dim=-1).flatten()
        return (gaps / sizes).nan_to_num(1.0, 1.0)[sizes.isfinite() & ((sizes != 0) | (gaps != 0))]

    def _without_padding(self, values: Tensor) -> Tensor:
        mask = self._mask
        if mask is not None and values.shape[-3:-1] == mask.shape:
            return values.masked_fill(~mask[..., None], 0)
        if mask is not None and values.ndim == 4 and values.shape[:2] == mask.shape:
            return values.masked_fill(~mask[..., None, None], 0)
        return values

    def _record(self, kind: int, gradient: Tensor) -> None:
        """Sketches are linear, so those of parts add up, within a rank and over a sequence group."""
        if not gradient.is_floating_point() or not gradient.numel():
            return
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            gradient = gradient.to_dense().to(self._device)
            matrix = gradient.reshape(-1, gradient.shape[-1] if gradient.ndim else 1)
            right = self._signs((matrix.shape[1], _SKETCH), matrix.dtype, self._device)
            left = self._signs((_SKETCH, len(matrix)), torch.float32, self._device)
            self._sketches[kind] += left @ (matrix @ right).float()

    def gradients(self) -> Tensor:
        return torch.stack([segment.gradients for segment in self.segments])


def _signs(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Random signs that are the same in both passes and on all ranks."""
    bits = torch.randint(2, shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.int8, device="cpu")
    return (2 * bits - 1).to(device, dtype)


def _computes_in_fp16(module: nn.Module, result: Tensor) -> bool:
    kind = result.device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return torch.float16 in (result.dtype, autocast, *(param.dtype for param in module.parameters()))


def tolerance_for(module: nn.Module) -> Tolerance:
    kind = runtime.world.device.type
    is_tf32 = kind == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    is_narrow = torch.is_autocast_enabled(kind) or any(param.dtype.itemsize < 4 for param in module.parameters())
    return _IN_16_BITS if is_narrow or is_tf32 else _IN_FP32


def difference_of(segment: Segment, got: Tensor, want: Tensor, tolerance: Tolerance) -> Difference | None:
    """Judge a segment of a transformed pass. `got` and `want` are its gradients' sketches, and the plain ones."""
    errors, is_routed = segment.values.sort(descending=True).values, has_experts(segment.module)
    share = tolerance.rerouted if is_routed else tolerance.outliers
    usual = errors[1 + int(share * len(errors)) :] if share else errors
    if (size := float(usual.square().mean().sqrt())) > tolerance.output:
        return Difference("its output", size)
    may_be_rerouted = is_routed and bool((errors > _IN_FP32.output).any())
    norms = (each.double().flatten(2).norm(dim=2).tolist() for each in (want, got - want))
    for (sizes, gaps), (kind, what) in itertools.product(zip(*norms, strict=True), _GRADIENTS.items()):
        is_loose = may_be_rerouted and sizes[kind] < _ADDED * sizes[0]
        limit = _AFTER_REROUTING if is_loose else _IN_16_BITS.gradient if may_be_rerouted else tolerance.gradient
        if sizes[kind] < float("inf") and not gaps[kind] <= limit * sizes[kind]:
            return Difference(what, gaps[kind] / sizes[kind] if sizes[kind] > 0 and gaps[kind] > 0 else 1.0)
    return None
