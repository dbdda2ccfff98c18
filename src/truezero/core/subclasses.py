"""Tensors that keep their values in other tensors, as the quantised ones of torchao and bitsandbytes do."""

from typing import Any

import torch
from torch import Tensor


def is_wrapper(value: object) -> bool:
    """Whether `value` is a tensor whose own memory must not be read, since its class carries out every operator."""
    return isinstance(value, Tensor) and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The plain tensors that make up `tensor`, by their attribute paths. A plain tensor's own path is empty."""
    if not is_wrapper(tensor):
        return {"": tensor.data} | _below(getattr(tensor, "quant_state", None), ".quant_state")
    if not hasattr(tensor, "__tensor_flatten__"):
        return _below(tensor, "")
    parts = {name: inner_tensors(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]}
    return {f".{name}{path}": inner for name, found in parts.items() for path, inner in found.items()}


def _below(holder: Any, prefix: str) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, Tensor):
            found |= {f"{prefix}.{name}{path}": inner for path, inner in inner_tensors(value).items()}
        elif type(value) is type(holder):  # bitsandbytes quantises the scales again.
            found |= _below(value, f"{prefix}.{name}")
    return found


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
