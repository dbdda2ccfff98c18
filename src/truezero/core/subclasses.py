"""Tensors that keep their values in other tensors, as the quantised ones of torchao and bitsandbytes do."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def is_wrapper(value: object) -> bool:
    """Whether `value` is a tensor whose own memory must not be read, since its class carries out every operator."""
    return isinstance(value, Tensor) and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__


def inner_places(tensor: Tensor) -> dict[str, tuple[Any, str]]:
    """Where `tensor` keeps plain tensors: by each one's attribute path, the object that holds it and the name there."""
    if not is_wrapper(tensor):
        own = vars(tensor)
        scales = {".SCB": (tensor, "SCB")} if isinstance(own.get("SCB"), Tensor) else {}
        return scales | _places_in(own.get("quant_state"), ".quant_state")
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else None
    return _places_in(tensor, "", names)


def _places_in(holder: Any, prefix: str, names: Iterable[str] | None = None) -> dict[str, tuple[Any, str]]:
    found: dict[str, tuple[Any, str]] = {}
    for name in getattr(holder, "__dict__", ()) if names is None else names:
        value, path = getattr(holder, name), f"{prefix}.{name}"
        if isinstance(value, Tensor):
            found |= {} if is_wrapper(value) else {path: (holder, name)}
            found |= {path + below: place for below, place in inner_places(value).items()}
        elif type(value) is type(holder):  # bitsandbytes quantises the scales again.
            found |= _places_in(value, path)
    return found


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The plain tensors that make up `tensor`, by their attribute paths. A plain tensor's own path is empty."""
    inner = {path: getattr(*place) for path, place in inner_places(tensor).items()}
    return inner if is_wrapper(tensor) else {"": tensor} | inner


def dense(tensor: Tensor) -> Tensor:
    """The values that `tensor` stands for, in a plain strided tensor of its shape and dtype."""
    if not is_wrapper(tensor):
        return tensor.data if tensor.layout == torch.strided else tensor.to_dense()
    if any("dequantize" in vars(kind) for kind in type(tensor).__mro__ if kind not in Tensor.__mro__):
        return tensor.dequantize().detach().to(tensor.dtype)
    with torch.no_grad():
        values = tensor * 1
        if is_wrapper(values):  # It wraps its results again.
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            values.copy_(tensor)
    return values
