"""Finds and unpacks bitsandbytes' weights, which a `state_dict()` lists as packed bytes with scales beside them."""

import json
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from truezero.checkpoint.contents import TensorInfo
from truezero.errors import CheckpointError

_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_TABLES = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


def scales_of(name: str, names: Collection[str]) -> list[str]:
    """The names that describe the packed weight `name`, its 4-bit state or 8-bit scales first. Empty if it is plain."""
    stem = name.removesuffix("weight")
    wanted = [name + suffix for suffix in _STATES + _TABLES] + [stem + "SCB", stem + "weight_format"]
    found = [each for each in wanted if each in names] if stem != name else []
    return found if found and found[0].endswith((*_STATES, "SCB")) else []


def unpacked_info(
    stored: TensorInfo, scales: list[str], read: Callable[[str], Tensor], dtype: torch.dtype
) -> TensorInfo:
    """The shape and dtype before quantisation. An 8-bit weight does not record its dtype, and gets `dtype`."""
    if scales[0].endswith("SCB"):
        return TensorInfo(stored.shape, dtype)
    state = json.loads(read(scales[0]).numpy().tobytes())
    return TensorInfo(tuple(state["shape"]), getattr(torch, state["dtype"]))


def unpack(name: str, scales: list[str], read: Callable[[str], Tensor]) -> Tensor:
    if scales[0].endswith("SCB"):
        return read(name) * (read(scales[0]).view(-1, 1) / 127)
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise CheckpointError(f"{name} has 4 bits. Install bitsandbytes, or give an unquantised --base.") from error

    state = functional.QuantState.from_dict({each: read(each) for each in scales}, torch.device("cpu"))
    return functional.dequantize_4bit(read(name).flatten().view(torch.uint8).view(-1, 1), state)
