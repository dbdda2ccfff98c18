"""The norm of the summed gradient. All ranks call these functions in step, and get the same result."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from truezero.core.flat_param import FlatParam, ParamInfo
from truezero.core.runtime import runtime
from truezero.sharding.model import ShardedModel


def measure_on_host(model: ShardedModel, used: Iterable[ParamInfo], activity: str) -> tuple[float, str]:
    """The squared norm, and a parameter whose gradient is not finite. It waits for the device."""
    squares, culprit = model.grads.squares(), None
    if not math.isfinite(squares):
        pieces = ((info.name, info.flat.grad.piece(info.index)) for info in used)
        culprit = next((name for name, piece in pieces if not piece.norm().isfinite()), None)
    reports = runtime.executor.all_gather_object(activity, (squares, culprit))
    return sum(squares for squares, _ in reports), next((name for _, name in reports if name), "the model")


def measure_on_device(model: ShardedModel, flats: Sequence[FlatParam]) -> Tensor:
    """The squared norm of each flat's gradient, in float64."""
    own = [flat.grad.squares().to(flat.device) for flat in flats]
    # Replicas have the same shard, which counts once.
    own = [torch.zeros_like(each) if flat.replica_group.index else each for flat, each in zip(flats, own, strict=True)]
    squares = torch.stack(own)
    model.mesh.all_ranks.all_reduce(squares)()
    return squares


class DeviceScaling(NamedTuple):
    """What torch's fused optimizers take from a `GradScaler`: they divide by the first, and skip if the second is 1."""

    grad_scale: Tensor
    found_inf: Tensor

    @classmethod
    def of(cls, squares: Tensor, divisor: float, clipping: float) -> Self:
        norm = squares.sqrt() / divisor
        shrinking = ((norm + 1e-6) / clipping).clamp(min=1) if clipping else torch.ones_like(norm)
        return cls((divisor * shrinking).float(), squares.isfinite().logical_not().float())
