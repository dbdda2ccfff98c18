"""What `param.grad` is while the gradient is spread over the ranks."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truezero.core.flat_param import ParamInfo
from truezero.core.grad_edits import Generation, GradEdits
from truezero.core.reads import Read
from truezero.core.runtime import runtime
from truezero.errors import UsageError
from truezero.semantics.proxy import Proxy, Source, fetch_whole


def has_grad(info: ParamInfo) -> bool:
    """Whether this rank's script sees a `.grad`."""
    edits = runtime.grad_edits.get(info.flat)
    if edits is None:
        return False
    runtime.executor.catch_up()
    return edits.has(info)


def grad_of(info: ParamInfo) -> Tensor | None:
    """The parameter's `.grad`."""
    if not has_grad(info):
        return None
    edits = runtime.grad_edits[info.flat]
    source = GradSource(info, edits.generation(info))
    if info.index in edits.had_graph:
        return _GraphLost.apply(torch.empty(0, requires_grad=True), source)
    return Proxy(source)


def whole_grad(info: ParamInfo) -> Tensor:
    """The gradient that one process would have, in fp32. The other ranks must be serving, or ask too."""
    info.flat.grad.adopt_provisional()
    whole = fetch_whole(info, Read(info.index, "grad"), f"the gradient of {info.name}")
    runtime.grad_edits[info.flat].mark_caught_up()
    return whole


@dataclass(frozen=True)
class GradSource(Source):
    info: ParamInfo
    generation: Generation

    @property
    def name(self) -> str:
        return f"the gradient of {self.info.name}"

    def metadata(self) -> tuple[torch.Size, torch.dtype, torch.device]:
        flat = self.info.flat
        # Without the loss scale, small gradients would be zero in fp16.
        return self.info.shape, torch.float32 if flat.dtype == torch.float16 else flat.dtype, flat.device

    def edits(self) -> GradEdits:
        """Where changes to this gradient go."""
        edits = runtime.grad_edits.get(self.info.flat)
        if edits is None or edits.generation(self.info) != self.generation:
            raise UsageError(
                f"This gradient of {self.info.name} is gone: a step has consumed it, or it was cleared or replaced. "
                "To keep a gradient, clone it first."
            )
        return edits

    def read(self) -> Tensor:
        self.edits()
        return whole_grad(self.info)

    def write(self, values: Tensor) -> None:
        self.edits().set_whole(self.info, values)

    def before_edit(self, operator: str, operands: Sequence[Any], values: Tensor) -> None:
        """Notice a script that clips, in whatever way: it clamps, overwrites, or multiplies by one number."""
        is_clamp = "clamp" in operator or "clip" in operator
        by_number = not any(isinstance(each, list) or getattr(each, "ndim", 0) for each in operands)
        operator = operator.removeprefix("_foreach_")
        if is_clamp or operator == "copy_" or (by_number and operator in ("mul_", "div_")):
            self.edits().was_rescaled = True
        if is_clamp and self.info.flat.grad.step_state.loss_scale != 1:
            values.masked_fill_(values.isinf(), torch.nan)  # The step must still see that fp16 has overflowed.

    def zero(self) -> None:
        self.info.flat.grad.step_state.clear_now_or_later(functools.partial(self.edits().zero, self.info))


class _GraphLost(torch.autograd.Function):
    """Stands where the graph of a gradient was, which would otherwise silently count as a constant."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, source: GradSource) -> Tensor:
        ctx.parameter_name = source.info.name
        return Proxy(source)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise UsageError(
            f"The .grad of {ctx.parameter_name} is a sum over ranks and cannot be differentiated. "
            "Use torch.autograd.grad(loss, params, create_graph=True), which gives this rank's gradients."
        )
