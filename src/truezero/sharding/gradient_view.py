"""What `param.grad` is while the gradient is spread over the ranks: a tensor that fetches its values when used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truezero import torch_private
from truezero.errors import UsageError
from truezero.sharding import calls
from truezero.sharding.registry import Slot
from truezero.sharding.store import assemble
from truezero.sharding.totals import FlatGradient
from truezero.transport.agreement import Stance, Verb, serves
from truezero.transport.world import get_world

Generation = tuple[int, int]
# What this rank has asked to read, until it is delivered.
_deliveries: dict[Slot, Tensor | None] = {}


def whole_gradient(slot: Slot) -> Tensor:
    """The gradient that one process would have, in fp32. The other ranks must be inside the engine, or ask too."""
    agreement, gradient = get_world().agreement, slot.flat.gradient
    assert gradient is not None
    _deliveries[slot] = None
    doing = f"reading the gradient of {slot.name}"
    agreement.await_others(doing)
    with calls.scope(Stance.AFTER_USE, doing):
        agreement.ask(Verb.READ_GRADIENT, gradient.number, slot.index)
        agreement.insist()
    gradient.reach()
    whole = _deliveries.pop(slot)
    assert whole is not None
    return whole


@serves(Verb.READ_GRADIENT)
def _serve_read(gradient: FlatGradient, indexes: list[int]) -> None:
    agreement = get_world().agreement
    if requests := [request for request in agreement.share(gradient.request()) if request[0]]:
        gradient.reduce(requests)
    agreement.finish_transfers()
    for slot in (gradient.flat.slots[index] for index in sorted(set(indexes))):
        whole = assemble(slot, gradient.piece(slot))
        if slot in _deliveries and whole is not None:
            _deliveries[slot] = whole.div_(gradient.divisor)


def gradient_of(slot: Slot) -> Tensor | None:
    """What the parameter's `.grad` is."""
    gradient = slot.flat.gradient
    if gradient is None or not gradient.has(slot):
        return None
    if slot.index in gradient.had_graph:
        return _GraphLost.apply(torch.empty(0, requires_grad=True), slot, gradient.generation(slot))
    return GradientView(slot, gradient.generation(slot))


class _GraphLost(torch.autograd.Function):
    """Stands where the graph of a gradient was, which would otherwise silently count as a constant."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, slot: Slot, generation: Generation) -> Tensor:
        ctx.parameter_name = slot.name
        return GradientView(slot, generation)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise UsageError(
            f"The .grad of {ctx.parameter_name} is a sum over ranks and cannot be differentiated. "
            "Use torch.autograd.grad(loss, params, create_graph=True), which gives this rank's gradients."
        )


class GradientView(Tensor):
    """A parameter's gradient, or a view of it. In-place operations reach the totals."""

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]
    slot: Slot
    generation: Generation
    # Takes the whole gradient to this view of it; None if this is the whole.
    selection: Callable[[Tensor], Tensor] | None

    @staticmethod
    def __new__(
        cls: Any, slot: Slot, generation: Generation, selection: Callable[[Tensor], Tensor] | None = None
    ) -> Any:
        like = torch.empty(slot.shape, dtype=slot.flat.dtype, device="meta")
        view = torch_private.hollow_tensor(cls, selection(like) if selection else like, slot.flat.device)
        view.slot, view.generation, view.selection = slot, generation, selection
        return view

    def source(self) -> FlatGradient:
        gradient = self.slot.flat.gradient
        if gradient is None or gradient.generation(self.slot) != self.generation:
            raise UsageError(
                f"This gradient of {self.slot.name} is gone: a step has consumed it, or it was cleared or replaced. "
                "To keep a gradient, clone it first."
            )
        return gradient

    def _of(self, whole: Tensor) -> Tensor:
        return self.selection(whole) if self.selection else whole

    def _viewed(self, action: Callable[[Tensor], Any]) -> Any:
        parts = action(self._of(torch.empty(self.slot.shape, dtype=self.slot.flat.dtype, device="meta")))
        if isinstance(parts, Tensor):
            return GradientView(self.slot, self.generation, lambda whole: action(self._of(whole)))
        return [self._viewed(lambda tensor, at=at: action(tensor)[at]) for at in range(len(parts))]  # type: ignore[misc]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return GradientView(first.slot, first.generation, first.selection)
        if func.is_view and isinstance(first, GradientView):
            return first._viewed(lambda tensor: func(tensor, *args[1:], **kwargs))
        if func is torch.ops.aten.zero_.default and first.selection is None:
            first.source().zero(first.slot)
            return first

        written: dict[Slot, Tensor | None] = {}
        torch_private.map_instances(
            GradientView,
            lambda view: written.setdefault(view.slot),
            torch_private.written_arguments(func, args, kwargs),
        )

        def values(view: GradientView) -> Tensor:
            view.source()
            if view.slot not in written:
                return view._of(whole_gradient(view.slot).to(view.slot.flat.dtype))
            whole = written[view.slot]
            written[view.slot] = whole = whole_gradient(view.slot) if whole is None else whole
            return view._of(whole)

        real_args, real_kwargs = torch_private.map_instances(GradientView, values, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        for slot, whole in written.items():
            assert whole is not None and slot.flat.gradient is not None
            slot.flat.gradient.set_whole(slot, whole)
        return first if isinstance(first, GradientView) and result is real_args[0] else result

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, GradientView) or vars(values) != vars(self):
            self.copy_(values)

    def numpy(self, *, force: bool = False) -> Any:
        values = self.clone().numpy(force=force)
        values.flags.writeable = False  # A write would be lost.
        return values

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)
