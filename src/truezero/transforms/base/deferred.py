"""A tensor of the true shape whose values are computed or gathered only if something needs them.

Code that knows the subclass, such as the chunked loss, takes a cheaper way. Any other operation gets the whole tensor,
so the model's code and the script's see the values of one process.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from truezero import torch_private

_METADATA = frozenset(
    {
        *("device", "dtype", "grad_fn", "is_cpu", "is_cuda", "is_leaf", "is_meta", "is_nested", "is_sparse", "layout"),
        *("ndim", "requires_grad", "shape", "__hash__", "__len__", "dim", "is_floating_point", "numel", "size"),
    }
)
# With numbers as their other arguments, these treat each element alone: scales, soft caps and casts.
_POINTWISE = frozenset(
    {
        *("__mul__", "__rmul__", "__truediv__", "mul", "div", "__add__", "add", "tanh", "sigmoid", "clamp"),
        *("bfloat16", "contiguous", "float", "half", "to"),
    }
)

# These ask for the tensor's gradient.
_WATCHING = ("register_hook", "retain_grad")

Operation = Callable[[Tensor], Tensor]


class Deferred(Tensor):
    """Make one in an `autograd.Function` whose backward takes the whole gradient: custom functions bypass
    `__torch_function__`, and link to that node directly."""

    _computed: Tensor | None
    # Once this is set, it stands in for the deferred tensor, since the script may have changed it in place.
    _whole: Tensor | None

    @classmethod
    def like(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        with torch_private.unobserved():
            made = torch_private.hollow_tensor(cls, torch.empty(shape, dtype=dtype, device="meta"), device)
        made._computed = made._whole = None
        return made

    def compute(self) -> Tensor:
        """The values, with no graph."""
        raise NotImplementedError

    def then(self, operation: Operation) -> Tensor | None:
        """The result of a pointwise operation, if that can be deferred too."""
        raise NotImplementedError

    def holding(self, values: Tensor) -> Tensor:
        """A tensor with other `values`, which the next module treats as it would treat this one."""
        return values

    def watch_gradient(self) -> bool:
        """The script wants this tensor's gradient. True if all of it will now reach this tensor's own node.

        Otherwise the script gets that of `whole()`, which every later use of this tensor must then go through.
        """
        return False

    @property
    def is_untouched(self) -> bool:
        return self._whole is None

    def plain_values(self) -> Tensor:
        if self._computed is None:
            with torch.inference_mode(False), torch.no_grad():
                self._computed = self.compute().data  # At version 0, as this tensor is if a hook has saved it.
        return self._computed

    def whole(self) -> Tensor:
        if self._whole is None:
            with torch.inference_mode(False), torch.enable_grad():  # The first reader may be one that only logs.
                self._whole = _Fill.apply(self)
        return self._whole

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is torch.autograd.grad:
            args = (args[0], torch_private.map_instances(Deferred, _as_target, args[1]), *args[2:])
        if args and isinstance(first := args[0], Deferred):
            if first._answers_itself(func.__self__.__name__ if name == "__get__" else name):
                with torch_private.subclasses_off():
                    return func(*args, **kwargs)
            if name == "__getitem__" and _selects_all(args[1]):
                return first
            rest = args[1:]
            if (
                name in _POINTWISE
                and first.is_untouched
                and all(_is_constant(each, first) for each in (*rest, *kwargs.values()))
            ):
                result = first.then(lambda values: func(values, *rest, **kwargs))
                if result is not None:
                    return result
        args, kwargs = torch_private.map_instances(Deferred, Deferred.whole, (args, kwargs))
        return func(*args, **kwargs)

    def _answers_itself(self, name: str) -> bool:
        """Whether an attribute or a method needs no values."""
        if name in ("grad", "retains_grad"):
            with torch_private.subclasses_off():
                return self.retains_grad
        if name in _WATCHING:  # After a write, the script means the gradient of the new values.
            return (self._whole is None or not torch_private.version_of(self._whole)) and self.watch_gradient()
        return name in _METADATA and self._whole is None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = torch_private.map_instances(Deferred, Deferred.plain_values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.whole().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deferred: Deferred) -> Tensor:
        return deferred.plain_values().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _as_target(deferred: Deferred) -> Any:
    """What `autograd.grad` is to differentiate by, in place of `deferred`."""
    if not deferred._answers_itself("retain_grad"):
        return deferred
    with torch_private.subclasses_off():
        return torch.autograd.graph.get_gradient_edge(deferred)


def _selects_all(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is ... or (isinstance(part, slice) and part in (slice(None), slice(0, None))) for part in parts)


def _is_constant(value: Any, beside: Tensor) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.requires_grad
    return value is None or isinstance(value, int | float | torch.dtype) or value == beside.device
