"""One parameter's optimizer state, as this rank keeps it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class TensorSpec(NamedTuple):
    """A tensor of state as one process would have it, and where it lies. All ranks know this."""

    shape: torch.Size
    dtype: torch.dtype
    # Cut like the weight. If not, it is whole at the index `holder` of the shard group.
    is_cut: bool
    holder: int
    # A step counter stays on the host.
    on_host: bool
    # Rises when the optimizer replaces the tensor, and not when it changes it in place.
    serial: int


@dataclass
class OptimizerState:
    # This rank's share. Tensors in it may be offloaded: `fetch` them.
    values: dict[str, Any] = field(default_factory=dict)
    specs: dict[str, TensorSpec] = field(default_factory=dict)
