"""One autograd node for a computation that saves only its inputs, and runs again in backward: tiles, or experts."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.runtime import info_of
from truezero.errors import UsageError
from truezero.semantics.gather_on_use import unsharded


class Recomputable(Protocol):
    """Work that `apply` runs without a graph, and that computes its own gradients from its inputs."""

    module: nn.Module
    # The module's trainable parameters.
    params: list[nn.Parameter]
    # The tensors that must not change between forward and backward.
    watched: list[Any]

    def compute(self, inputs: Sequence[Tensor]) -> Tensor:
        """The result, with no graph."""

    def gradients(self, inputs: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor) -> list[Tensor | None]:
        """For each input and then each of `params`."""


def weights_of(module: nn.Module, *, experts_too: bool = False) -> contextlib.AbstractContextManager[None]:
    """Keeps the module's weights unsharded in the block. Experts stay on their owners, unless `experts_too`."""
    infos = (info for param in module.parameters() if (info := info_of(param)))
    return unsharded([info for info in infos if experts_too or not info.flat.placement.is_expert_parallel])


@contextlib.contextmanager
def plain_graph() -> Iterator[None]:
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        yield


@torch_private.never_compiled
def apply(work: Recomputable, inputs: Sequence[Tensor]) -> Tensor:
    if not torch.is_grad_enabled() or not (work.params or any(each.requires_grad for each in inputs)):
        return work.compute(inputs)
    anchor = torch.empty(0, device=inputs[0].device, requires_grad=True)
    return _Recompute.apply(work, _Save.apply(anchor, *(each.detach() for each in inputs)), *inputs, *work.params)


class _Save(torch.autograd.Function):
    """Saves the inputs before the work runs. An outer checkpoint's recomputation stops at the last saved tensor, so
    it need not run a block's MLP, which is then computed twice and not three times."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Recomputable, saver: Tensor, *tensors: Tensor) -> Tensor:
        ctx.work, ctx.saver, ctx.versions = work, saver.grad_fn, _versions(work)
        return work.compute(tensors[: len(tensors) - len(work.params)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saver.saved_tensors
        if ctx.versions != _versions(ctx.work):
            raise UsageError(
                f"The weights or buffers of a {type(ctx.work.module).__name__} have been modified by an inplace "
                "operation since the forward pass. Run backward before the step or edit that changes them."
            )
        return None, None, *ctx.work.gradients(inputs, ctx.needs_input_grad[2 : 2 + len(inputs)], gradient)


def _versions(work: Recomputable) -> list[int]:
    return [torch_private.version_of(param) for param in work.watched]
