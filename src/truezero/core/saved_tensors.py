"""What autograd saves while a unit runs. In place of a weight it gets a handle, so that the buffer can be dropped."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.flat_param import ParamInfo
from truezero.core.gather_scheduler import Needs
from truezero.core.registry import Registry
from truezero.core.sharded_parameter import ShardedParameter
from truezero.core.subclasses import is_wrapper
from truezero.core.unsharded import Precision


class SavedActivation(NamedTuple):
    tensor: Tensor
    version: int

    @classmethod
    def of(cls, tensor: Tensor) -> "SavedActivation":
        # An alias of a quantised weight would keep its parts gathered.
        is_weight = is_wrapper(tensor) and isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        return cls(tensor if is_weight else tensor.detach(), torch_private.version_of(tensor))

    def restore(self) -> Tensor:
        if torch_private.version_of(self.tensor) != self.version:
            raise _modified(f"a tensor of shape {list(self.tensor.shape)}")
        return self.tensor


class WeightHandle(NamedTuple):
    """Says which view of which weight was saved. `restore` takes the same view of whatever buffer the flat has then."""

    info: ParamInfo
    param: Tensor
    version: int
    # What forward computed with.
    precision: Precision
    # dtype, shape, strides and offset of the saved view; None for the parameter itself.
    view: tuple[torch.dtype, torch.Size, tuple[int, ...], int] | None

    @classmethod
    def of(cls, info: ParamInfo, tensor: Tensor | None) -> "WeightHandle":
        param, buffer = info.param, info.flat.buffer
        assert param is not None
        if tensor is None or buffer is None:
            return cls(info, param, torch_private.version_of(param), Precision.EXACT, None)
        view = tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return cls(info, param, torch_private.version_of(param), buffer.precision, view)

    def restore(self) -> Tensor:
        if torch_private.version_of(self.param) != self.version:
            raise _modified(self.info.name)
        buffer = self.info.flat.bound_buffer
        values = buffer.views[self.info.index]
        if buffer.precision > self.precision:  # The script has since asked for the exact weights.
            with torch_private.unobserved():
                values = buffer.as_quantized(self.info.index)
        if self.view is None:
            return values
        with torch_private.unobserved():
            return values.to(self.view[0]).as_strided(*self.view[1:])


def _modified(name: str) -> RuntimeError:
    """Saved-tensor hooks switch off autograd's own check."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"{name} has changed since the forward pass. Run backward before the step or edit that changes it."
    )


def handle_for(tensor: Tensor, in_use: Needs, registry: Registry) -> WeightHandle | None:
    """A handle if `tensor` is a weight, a view of one, or autocast's cast of one that is `in_use`."""
    if isinstance(tensor, ShardedParameter):
        info = registry.get(tensor)
        return WeightHandle.of(info, None) if info else None
    info = registry.bound_views.get(torch_private.storage_id(tensor)) or _resharded_base(tensor, registry)
    if info is not None and not info.flat.placement.persistent:
        return WeightHandle.of(info, tensor) if tensor.dtype == info.flat.dtype and not tensor.is_conj() else None
    if (info := registry.get(tensor)) and not info.flat.placement.persistent and tensor.dtype == info.flat.dtype:
        # Its `.data` is rebound just now. As in torch, backward gets whatever the parameter holds then.
        return WeightHandle.of(info, None)
    info = None
    if tensor.dtype.itemsize == 2 and in_use and torch_private.inside_autocast():
        info = _cast_from(torch_private.view_base(tensor), in_use, registry)
    return WeightHandle.of(info, tensor) if info else None


def _resharded_base(tensor: Tensor, registry: Registry) -> ParamInfo | None:
    """For a view, such as `other.weight.T`, whose parameter has been resharded since it was taken."""
    base = torch_private.view_base(tensor)
    info = registry.get(base) if isinstance(base, ShardedParameter) else None
    if info is None or (buffer := info.flat.current_buffer) is None or not buffer.views:
        return None
    return info if torch_private.storage_id(buffer.views[info.index]) == torch_private.storage_id(tensor) else None


def _cast_from(tensor: Tensor, needs: Needs, registry: Registry) -> ParamInfo | None:
    """The weight of which autocast made `tensor`. Saved whole, such casts would add up to the whole model."""
    if tensor.dtype != torch.get_autocast_dtype(tensor.device.type) or tensor.layout != torch.strided:
        return None
    if torch_private.version_of(tensor):
        return None
    if (node := tensor.grad_fn) is not None:
        source = node.next_functions[0][0] if node.name() == "ToCopyBackward0" else None
        info = registry.get(getattr(source, "variable", None))
        return info if info and info.flat in needs and tensor.is_contiguous() else None
    return _frozen_source(tensor, needs, registry) if tensor.is_contiguous() else None


def _frozen_source(tensor: Tensor, needs: Needs, registry: Registry) -> ParamInfo | None:
    """The cast of a frozen weight leaves no trace in the graph."""
    frozen = [info for flat in needs for info in flat.infos if info.shape == tensor.shape]
    frozen = [info for info in frozen if info.param is not None and not info.param.requires_grad]
    if not frozen:
        return None
    # A linear layer saves its input if its weight trains, and else only its weight.
    if (weight := torch_private.weight_of_calling_linear()) is not None:
        return info if (info := registry.get(weight)) in frozen else None
    with torch_private.unobserved():  # Elsewhere only the values tell, at the cost of one wait for the device.
        matches = torch.stack([(tensor == info.param.to(tensor.dtype)).all() for info in frozen]).tolist()  # type: ignore[union-attr]
    return next((info for info, is_match in zip(frozen, matches, strict=True) if is_match), None)
