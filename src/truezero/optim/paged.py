"""bitsandbytes' paged state. It looks like a host tensor, but CUDA moves it by itself, so it must stay as it is."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_PAGED_KEYS = ("state1", "state2")


def is_paged(value: object) -> bool:
    return getattr(value, "is_paged", False) is True


def paged_again(optimizer: Optimizer, key: str, value: Any) -> Any:
    """Move state that was loaded or assigned into paged memory, if the optimizer would have put it there."""
    if not is_paged(optimizer) or key not in _PAGED_KEYS or not isinstance(value, Tensor) or value.is_cpu:
        return value
    buffer = optimizer.get_state_buffer(value, dtype=value.dtype)  # type: ignore[attr-defined]
    return buffer.copy_(value) if is_paged(buffer) else value
