"""What a parameter is while its values are spread over the ranks.

It keeps its identity, shape and dtype. Its data is one NaN stretched to that shape, and its class is a subclass that
hands every use to `on_use`. When gathered it is of its own class again, so eager code pays nothing and the compiler
sees nothing.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from truezero import torch_private

# Torch's own descriptors, beneath those that `accessors` puts on nn.Parameter.
raw_data: Any = Tensor.data
raw_grad: Any = Tensor.grad


class Hidden:
    """Mixed into the class of a hidden parameter."""

    __slots__ = ()
    # Set by `guard`, which lies above this module since it gathers.
    on_use: ClassVar[Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]]

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Hidden.on_use(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return Hidden.on_use(lambda gathered: gathered.__deepcopy__(memo), (self,), {})

    def as_subclass(self, cls: type) -> Any:
        return Hidden.on_use(lambda gathered: gathered.as_subclass(cls), (self,), {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Hidden.on_use(lambda gathered: gathered.__reduce_ex__(protocol), (self,), {})


@functools.cache
def _hidden_class(plain: type[nn.Parameter]) -> type:
    # The name stays, since libraries tell kinds of parameters apart by it.
    return type(plain)(plain.__name__, (Hidden, plain), {"__slots__": ()})  # type: ignore[misc]


def new_placeholder(name: str, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    filler = float("nan") if dtype.is_floating_point or dtype.is_complex else 0
    with torch_private.unobserved():
        placeholder = torch.full((), filler, dtype=dtype, device=device).expand(shape)
    torch_private.forbid_access(
        placeholder,
        f"{name} is partitioned over the ranks, and was read in a way that cannot gather it, such as torch.tensor(p), "
        "DLPack, TorchScript or a C++ extension. Pass p.data, or use it inside zero.GatheredParameters.",
    )
    return placeholder


def point_at(param: nn.Parameter, values: Tensor, plain: type[nn.Parameter]) -> None:
    param.__class__ = plain
    raw_data.__set__(param, values)


def hide(param: nn.Parameter, placeholder: Tensor, plain: type[nn.Parameter]) -> None:
    point_at(param, placeholder, plain)
    param.__class__ = _hidden_class(plain)
