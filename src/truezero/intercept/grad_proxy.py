"""What `param.grad` is while the gradient is spread over the ranks: a tensor that fetches its values when used."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truezero import torch_private
from truezero.distributed.coordinator import Phase
from truezero.errors import UsageError
from truezero.execution.grad_edits import Generation, GradEdits
from truezero.execution.runtime import runtime
from truezero.params.flat_param import ParamInfo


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
    if info.index in edits.had_graph:
        return _GraphLost.apply(torch.empty(0, requires_grad=True), info, edits.generation(info))
    return GradProxy(info, edits.generation(info))


def whole_grad(info: ParamInfo) -> Tensor:
    """The gradient that one process would have, in fp32. The other ranks must be inside the engine, or ask too."""
    doing = f"reading the gradient of {info.name}"
    runtime.executor.wait_for_peers(doing)
    with runtime.calls.scope(Phase.AFTER_USE, doing):
        whole = runtime.executor.read_grad(info)
    runtime.grad_edits[info.flat].mark_caught_up()
    return whole


class _GraphLost(torch.autograd.Function):
    """Stands where the graph of a gradient was, which would otherwise silently count as a constant."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, info: ParamInfo, generation: Generation) -> Tensor:
        ctx.parameter_name = info.name
        return GradProxy(info, generation)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise UsageError(
            f"The .grad of {ctx.parameter_name} is a sum over ranks and cannot be differentiated. "
            "Use torch.autograd.grad(loss, params, create_graph=True), which gives this rank's gradients."
        )


class GradProxy(Tensor):
    """A parameter's gradient, or a view of it. In-place operations reach the gradient shards."""

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]
    info: ParamInfo
    generation: Generation
    # Takes the whole gradient to this view of it; None if this is the whole.
    selection: Callable[[Tensor], Tensor] | None

    @staticmethod
    def __new__(
        cls: Any, info: ParamInfo, generation: Generation, selection: Callable[[Tensor], Tensor] | None = None
    ) -> Any:
        like = torch.empty(info.shape, dtype=info.flat.dtype, device="meta")
        view = torch_private.hollow_tensor(cls, selection(like) if selection else like, info.flat.device)
        view.info, view.generation, view.selection = info, generation, selection
        return view

    def edits(self) -> GradEdits:
        """Where changes to this gradient go."""
        edits = runtime.grad_edits.get(self.info.flat)
        if edits is None or edits.generation(self.info) != self.generation:
            raise UsageError(
                f"This gradient of {self.info.name} is gone: a step has consumed it, or it was cleared or replaced. "
                "To keep a gradient, clone it first."
            )
        return edits

    def _of(self, whole: Tensor) -> Tensor:
        return self.selection(whole) if self.selection else whole

    def _viewed(self, action: Callable[[Tensor], Any]) -> Any:
        parts = action(self._of(torch.empty(self.info.shape, dtype=self.info.flat.dtype, device="meta")))
        if isinstance(parts, Tensor):
            return GradProxy(self.info, self.generation, lambda whole: action(self._of(whole)))
        return [self._viewed(lambda tensor, at=at: action(tensor)[at]) for at in range(len(parts))]  # type: ignore[misc]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return GradProxy(first.info, first.generation, first.selection)
        if func.is_view and isinstance(first, GradProxy):
            return first._viewed(lambda tensor: func(tensor, *args[1:], **kwargs))
        if func is torch.ops.aten.zero_.default and first.selection is None:
            first.edits().zero(first.info)
            return first

        written: dict[ParamInfo, Tensor | None] = {}
        torch_private.map_instances(
            GradProxy,
            lambda view: written.setdefault(view.info),
            torch_private.written_arguments(func, args, kwargs),
        )

        def values(view: GradProxy) -> Tensor:
            view.edits()
            if view.info not in written:
                return view._of(whole_grad(view.info).to(view.info.flat.dtype))
            whole = written[view.info]
            written[view.info] = whole = whole_grad(view.info) if whole is None else whole
            return view._of(whole)

        real_args, real_kwargs = torch_private.map_instances(GradProxy, values, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        for info, whole in written.items():
            assert whole is not None
            runtime.grad_edits[info.flat].set_whole(info, whole)
        return first if isinstance(first, GradProxy) and result is real_args[0] else result

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, GradProxy) or vars(values) != vars(self):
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
