"""What autograd saves while a unit runs. In place of a weight it is a handle, so that the buffer can be dropped."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from truezero import torch_private
from truezero.sharding.flat import shown_slots
from truezero.sharding.gatherer import Needs
from truezero.sharding.hidden import Hidden
from truezero.sharding.registry import Slot, slot_of


class Saved(NamedTuple):
    tensor: Tensor
    version: int

    def restore(self) -> Tensor:
        _check_unchanged(self.tensor, self.version, f"a tensor of shape {list(self.tensor.shape)}")
        return self.tensor


class Handle(NamedTuple):
    slot: Slot
    param: Tensor
    version: int
    # False if forward computed with quantised values.
    exact: bool
    # dtype, shape, strides and offset of the saved view; None for the parameter itself.
    view: tuple[torch.dtype, torch.Size, tuple[int, ...], int] | None

    @classmethod
    def of(cls, slot: Slot, tensor: Tensor | None) -> Handle:
        param = slot.param
        assert param is not None
        view = None if tensor is None else (tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        copy = slot.flat.shown if tensor is None else slot.flat.copy
        return cls(slot, param, torch_private.version_of(param), not copy or copy.exact, view)

    def restore(self) -> Tensor:
        _check_unchanged(self.param, self.version, self.slot.name)
        assert self.slot.flat.shown is not None
        values = self.slot.flat.shown.views[self.slot.index]
        if self.slot.flat.shown.exact and not self.exact:  # The script has since asked for the exact ones.
            with torch_private.unobserved():
                values = self.slot.flat.as_quantized(self.slot.index)
        if self.view is None:
            return values
        with torch_private.unobserved():
            return values.to(self.view[0]).as_strided(*self.view[1:])


def _check_unchanged(tensor: Tensor, version: int, name: str) -> None:
    """Saved-tensor hooks switch off autograd's own check."""
    if torch_private.version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"{name} has changed since the forward pass. Run backward before the step or edit that changes it."
        )


def _viewed_slot(tensor: Tensor) -> Slot | None:
    """For a view, such as `other.weight.T`, whose parameter has been hidden again since it was taken."""
    base = torch_private.view_base(tensor)
    slot = slot_of(base) if isinstance(base, Hidden) else None
    if slot is None or (copy := slot.flat.current_copy()) is None or not copy.views:
        return None
    return slot if torch_private.storage_id(copy.views[slot.index]) == torch_private.storage_id(tensor) else None


def handle_for(tensor: Tensor, in_use: Needs) -> Handle | None:
    """A handle if `tensor` is a weight, a view of one, or autocast's cast of one that is `in_use`."""
    if isinstance(tensor, Hidden):
        slot = slot_of(tensor)
        return Handle.of(slot, None) if slot else None
    slot = shown_slots.get(torch_private.storage_id(tensor)) or _viewed_slot(tensor)
    if slot is not None:
        return Handle.of(slot, tensor) if tensor.dtype == slot.flat.dtype and not tensor.is_conj() else None
    if tensor.dtype.itemsize == 2 and in_use and torch_private.inside_autocast():
        slot = _cast_from(torch_private.view_base(tensor), in_use)
    return Handle.of(slot, tensor) if slot else None


def _cast_from(tensor: Tensor, needs: Needs) -> Slot | None:
    """The weight of which autocast made `tensor`. Saved whole, such casts would add up to the whole model."""
    if tensor.dtype != torch.get_autocast_dtype(tensor.device.type) or tensor.layout != torch.strided:
        return None
    if torch_private.version_of(tensor):
        return None
    if (node := tensor.grad_fn) is not None:
        source = node.next_functions[0][0] if node.name() == "ToCopyBackward0" else None
        slot = slot_of(getattr(source, "variable", None))
        return slot if slot and slot.flat in needs and tensor.is_contiguous() else None
    # The cast of a frozen weight leaves no trace in the graph, and can only be known by its values.
    for slot in (slot for flat in needs for slot in flat.slots if slot.shape == tensor.shape):
        if (param := slot.param) is not None and not param.requires_grad and tensor.is_contiguous():
            with torch_private.unobserved():
                if torch.equal(tensor, param.to(tensor.dtype)):
                    return slot
    return None
