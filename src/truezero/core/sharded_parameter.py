"""What a parameter is while its values are spread over the ranks.

It keeps its identity, shape and dtype. Its data is one NaN stretched to that shape, and its class is a subclass that
gathers it on use. While unsharded it has its own class again, so eager code pays nothing and the compiler sees nothing.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private

# Torch's own descriptors, beneath those that `semantics.accessors` puts on nn.Parameter.
raw_data: Any = Tensor.data
raw_grad: Any = Tensor.grad


class ShardedParameter:
    """Marks the class of a sharded parameter. Its subclass `semantics.gather_on_use.GatherOnUse` has the behaviour."""

    __slots__ = ()


@functools.cache
def sharded_class(mixin: type[ShardedParameter], plain: type[nn.Parameter]) -> type:
    # The name stays, since libraries tell kinds of parameters apart by it.
    return type(plain)(plain.__name__, (mixin, plain), {"__slots__": ()})  # type: ignore[misc]


def plain_class(param: nn.Parameter) -> type[nn.Parameter]:
    return type(param).__bases__[1] if isinstance(param, ShardedParameter) else type(param)


def new_placeholder(name: str, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    filler = float("nan") if dtype.is_floating_point or dtype.is_complex else 0
    with torch_private.unobserved():
        placeholder = torch.full((), filler, dtype=dtype, device=device).expand(shape)
    torch_private.forbid_access(
        placeholder,
        f"{name} is partitioned over the ranks, and was read in a way that cannot gather it, such as torch.tensor(p), "
        "TorchScript or a C++ extension. Pass p.data, or use it inside zero.GatheredParameters.",
    )
    return placeholder


def bind(param: nn.Parameter, values: Tensor) -> None:
    """Make `param` an ordinary parameter whose data is `values`."""
    param.__class__ = plain_class(param)
    raw_data.__set__(param, values)


def unbind(param: nn.Parameter, placeholder: Tensor, mixin: type[ShardedParameter]) -> None:
    bind(param, placeholder)
    param.__class__ = sharded_class(mixin, type(param))  # type: ignore[arg-type]
