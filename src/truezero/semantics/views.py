"""`.data` and the exports of plain tensors, which may be views of a weight.

A write through `weight[i].data` or `weight.detach().numpy()` does not count in the parameter's version. The view is a
plain `Tensor`, so these are patched onto that class. For any other tensor they do what torch's own do.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from truezero import torch_private
from truezero.core.runtime import runtime
from truezero.core.sharded_parameter import ShardedParameter, raw_data
from truezero.errors import UsageError
from truezero.semantics.proxy import Proxy, raw_storage
from truezero.semantics.writes import writes_of


def _track(tensor: Tensor) -> bool:
    """Fingerprint the weight that `tensor` views, if any. False if that weight has since left this memory."""
    if type(tensor) is not Tensor:
        return True
    with torch_private.subclasses_off():
        storage, registry = torch_private.storage_id(tensor), runtime.registry
        info = registry.bound_views.get(storage) or registry.owner_of(tensor)
        return info is None or writes_of(info.flat).track_view(info, storage)


@torch_private.starts_no_graph
def _get_data(tensor: Tensor) -> Tensor:
    # `detach` shares the version counter, so a write to memory that the weight has left is found, and refused.
    return raw_data.__get__(tensor) if _track(tensor) else tensor.detach()


def _lent(tensor: Tensor) -> Tensor:
    """The tensor to pass to a call that shares its memory and bypasses `__torch_function__`.

    Such a call would otherwise take a sharded parameter's placeholder for its values.
    """
    if isinstance(tensor, Proxy):
        raise UsageError(f"Cannot share the memory of {tensor.source.name}, which is partitioned. Pass a clone of it.")
    if runtime.registry.get(tensor) or isinstance(tensor, ShardedParameter):
        return tensor.data
    _track(tensor)
    return tensor


@torch_private.starts_no_graph
def set_data(tensor: Tensor, values: Tensor) -> None:
    """`tensor.data = values` for a tensor that no flat manages."""
    raw_data.__set__(tensor, _lent(values))


@torch_private.starts_no_graph
def _to_dlpack(data: Tensor, **options: Any) -> Any:
    return to_dlpack(_lent(data), **options)


def _tracking(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    @torch_private.starts_no_graph
    def track_and_call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        _track(tensor)
        return method(tensor, *args, **kwargs)

    return track_and_call


@functools.wraps(raw_storage)
@torch_private.starts_no_graph
def _untyped_storage(tensor: Tensor) -> Any:
    """`Tensor.untyped_storage(proxy)` would pass by the proxy's own method, which refuses."""
    return tensor.untyped_storage() if isinstance(tensor, Proxy) else raw_storage(tensor)


class _Data(property):
    """A property with a `__name__`, by which a `__torch_function__` tells which attribute is read."""

    __name__ = "data"


VIEW_PATCHES: dict[tuple[Any, str], Any] = {
    (Tensor, "data"): _Data(_get_data, set_data),
    (Tensor, "untyped_storage"): _untyped_storage,
    **{(Tensor, name): _tracking(getattr(Tensor, name)) for name in ("numpy", "__dlpack__")},
    **{(module, "to_dlpack"): _to_dlpack for module in (torch, torch.utils.dlpack)},
}
