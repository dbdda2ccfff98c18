"""Finds out which ranks are at the same call of an experts layer, without counting on any to come.

Each rank waits here until no other is still working, or at an earlier call. Ranks that took different paths thus fall
into step again. If rank 1 skips layer 0, it waits at layer 1 and lends its experts until rank 0 has caught up.
"""

from typing import NamedTuple

import torch

from truezero.core.runtime import runtime
from truezero.transforms.experts.layer import Mode


class GradientRequest(NamedTuple):
    # Positions in `Layer.params`.
    trained: tuple[int, ...]
    # Corrects the scale of this pass's loss.
    factor: float


class Task(NamedTuple):
    """Ranks with equal tasks can share one exchange."""

    # The number of the model's first flat of experts, which tells it from other engines' models.
    model: int
    layer: int
    mode: Mode
    # Digests of the adapters and other dense weights that the script has changed since the last update.
    edits: tuple[tuple[str, int], ...]
    width: int
    dtype: torch.dtype
    top_k: int
    routing_dtype: torch.dtype
    # True for a recomputation too.
    in_backward: bool
    # None in forward.
    gradients: GradientRequest | None

    @property
    def order(self) -> tuple[int, int, bool]:
        """The lowest goes first. Backward takes the layers from the last, each after its recomputation."""
        return self.model, -self.layer if self.in_backward else self.layer, self.gradients is not None

    @property
    def next_layer(self) -> int:
        if self.gradients:
            return self.layer - 1
        return self.layer if self.in_backward else self.layer + 1


class SharedTask(NamedTuple):
    """A task, and what the ranks that have come with it need to know of each other."""

    task: Task
    # The most that any rank with this task has.
    chunks: int
    # The lowest rank with this task.
    first_rank: int
    # Whether all ranks have it. They are then in step.
    is_complete: bool


def share(task: Task, chunks: int) -> SharedTask:
    came = runtime.executor.rendezvous("sending tokens to their experts", chunks, key=task, order=task.order)
    return SharedTask(task, max(came.values()), min(came), is_complete=len(came) == runtime.world.size)
