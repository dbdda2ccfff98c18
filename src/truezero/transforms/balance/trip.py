"""The backward pass of a decoder's call whose rows have travelled.

The hosted batch's graph is kept apart from the script's, since it has other ranks' rows. It runs only if all ranks have
come to this very call, each for the same kind of gradient. Otherwise a rank drops it, and computes its own batch again.
Zeros in place of a missing rank's gradient would not do: a script skips backward because its loss is NaN.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truezero import log, torch_private
from truezero.core.grad_collector import GradCollector
from truezero.core.runtime import runtime
from truezero.distributed.coordinator import Phase
from truezero.errors import UsageError
from truezero.transforms.balance.computation import Computation
from truezero.transforms.balance.routes import Routes
from truezero.transforms.base.dry_run import gradients_diverted
from truezero.transforms.base.script_hooks import has_gradient_hooks

Gradients = Sequence[Tensor | None]


def meet(activity: str, key: tuple[int, ...], value: Any = None) -> list[Any] | None:
    """Every rank's value, or None if some rank goes another way. Waits for experts, and lower keys, end first."""
    came = runtime.executor.rendezvous(activity, value, key=key, order=(1 << 62, *key))
    return list(came.values()) if len(came) == runtime.world.size else None


@dataclasses.dataclass(eq=False)
class Trip:
    """One rank's side of a pass that has moved rows. The script's graph keeps it alive."""

    # Counts the passes that have moved rows, alike on all ranks.
    number: int
    routes: Routes
    collector: GradCollector
    work: Computation
    # The hosted batch's inputs that need a gradient, and its outputs. Both are empty once backward has come.
    leaves: list[Tensor]
    outputs: list[Tensor]
    # The embedding, if the head has the same weight.
    tied: nn.Module | None

    @property
    def params(self) -> list[nn.Parameter]:
        return self.work.checked.trained

    def brought_back(self) -> Sequence[Tensor]:
        """The outputs of this rank's own rows, which depend on its inputs and on the weights."""
        if not any(each.requires_grad for each in self.outputs):
            return list(map(self.routes.bring_back, self.outputs))
        inputs = self.work.inputs
        return _Return.apply(self, *(inputs.tensors[name] for name in inputs.differentiable), *self.params)

    def backward(self, gradients: Gradients, saved: Callable[[], Sequence[Tensor]]) -> Gradients:
        """The gradients of the inputs and of `params`. Those that are None may have been accumulated instead."""
        with torch_private.subclasses_off():
            fates = [torch_private.fate_of_gradient(each) if each.requires_grad else "unused" for each in self.params]
        accumulates = set(fates) <= {"accumulated"} and not torch.is_grad_enabled()
        accumulates = accumulates and not any(map(has_gradient_hooks, self.params))
        leaves, outputs, self.leaves, self.outputs = self.leaves, self.outputs, [], []
        with runtime.calls.scope(Phase.AFTER_FORWARD, "running a backward pass"):
            # A host scales all its gradients by one factor.
            scaling = None
            if accumulates and outputs and self.collector.flats:
                scaling = self.collector.note_gradient() if self.params else (1.0, False)
            are_given = [each is not None for each in gradients]
            came = meet("sending gradients after their rows", (-self.number,), (scaling, are_given))
            if came and scaling and not scaling[1] and all(theirs == scaling for theirs, _ in came):
                are_given = list(map(any, zip(*(theirs for _, theirs in came), strict=True)))
                return self._together(leaves, outputs, gradients, are_given)
            del leaves, outputs
            log.warn_once(
                "balance_tokens repeats a forward pass, since not all ranks run its backward pass together, once and "
                "for all weights. The numbers are right. If this happens in most steps, turn balance_tokens off.",
                any_rank=True,
            )
            return self._alone(saved(), gradients, [fate != "unused" for fate in fates], accumulates=accumulates)

    def _together(
        self, leaves: list[Tensor], outputs: list[Tensor], own: Gradients, are_given: list[bool]
    ) -> Gradients:
        hosted = []
        for output, gradient, is_given in zip(outputs, own, are_given, strict=True):
            if gradient is None and is_given:
                gradient = output.new_zeros(*self.routes.own_shape, *output.shape[2:])
            hosted.append(None if gradient is None else self.routes.send(gradient))
        of_params = self._accumulate(outputs, hosted)
        if meet("finishing the backward pass of other ranks' rows", ()) is None:
            raise UsageError(
                "Another rank's backward pass has failed, and under balance_tokens it may have had some of this "
                "rank's rows. Call zero_grad() on all ranks before you go on."
            )
        of_leaves = (torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves)
        return [*map(self.routes.bring_back, of_leaves), *of_params]

    def _alone(
        self, inputs: Sequence[Tensor], gradients: Gradients, wanted: list[bool], *, accumulates: bool
    ) -> Gradients:
        if (has_graph := torch.is_grad_enabled()) and inputs:
            raise UsageError(
                "balance_tokens has no second derivatives through inputs_embeds, which create_graph=True asks for. "
                "Turn balance_tokens off."
            )
        leaves = [each.detach().requires_grad_() for each in inputs]
        with self.work.repeated(leaves) as outputs:
            if accumulates and not self.work.conditions.has_thawed(self.work.checked):
                of_params = self._accumulate(outputs, gradients)
                return [*(leaf.grad for leaf in leaves), *of_params]
            targets = [*leaves, *(param for param, is_wanted in zip(self.params, wanted, strict=True) if is_wanted)]
            roots, given = _with_gradients(outputs, gradients)
            if not (roots and targets):
                return [None] * (len(leaves) + len(wanted))
            found = iter(torch.autograd.grad(roots, targets, given, create_graph=has_graph, allow_unused=True))
        return [next(found) if is_wanted else None for is_wanted in [True] * len(leaves) + wanted]

    def _accumulate(self, outputs: list[Tensor], gradients: Gradients) -> Gradients:
        """Returns only a tied weight's gradient. It must join the head's, or the weight would be reduced twice."""
        held: list[Tensor] = []
        with gradients_diverted(self.tied, held.append, ()) if self.tied else contextlib.nullcontext():
            torch.autograd.backward(*_with_gradients(outputs, gradients))
        weight = self.tied.weight if self.tied and held else None
        return [sum(held[1:], held[0]) if param is weight else None for param in self.params]


def _with_gradients(outputs: list[Tensor], gradients: Gradients) -> tuple[list[Tensor], list[Tensor]]:
    both = zip(outputs, gradients, strict=True)
    pairs = [(output, each) for output, each in both if each is not None and output.requires_grad]
    return [output for output, _ in pairs], [each for _, each in pairs]


class _Return(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: Trip, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.trip = trip
        ctx.set_materialize_grads(False)
        # The first is there so that a second backward pass raises, unless the graph was retained.
        ctx.save_for_backward(trip.outputs[0].new_empty(0), *tensors[: len(trip.leaves)])
        results = {trip.routes.bring_back(each): each.requires_grad for each in trip.outputs}
        ctx.mark_non_differentiable(*(result for result, needs_gradient in results.items() if not needs_gradient))
        return tuple(results)

    @staticmethod
    @torch_private.never_compiled
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.trip.backward(gradients, lambda: ctx.saved_tensors[1:])
