"""Finds out which ranks are at the same call of an experts layer, without counting on any to come.

Each rank waits here until no other is still working, or at an earlier call. Ranks that took different paths thus fall
into step again. If rank 1 skips layer 0, it waits at layer 1 and lends its experts until rank 0 has caught up.
"""

from typing import NamedTuple

import torch

from truezero.distributed.coordinator import Phase
from truezero.execution.runtime import runtime
from truezero.parallel.experts.layer import Mode

# In rounds. A rank that waits for its sequence-parallel group is probably on its way, but may be waiting for this one.
_PATIENCE = 8


class Gradients(NamedTuple):
    """What a backward pass wants of the weights."""

    # Positions in `Layer.params`.
    trained: tuple[int, ...]
    # Corrects the scale of this pass's loss.
    factor: float


class Task(NamedTuple):
    """Ranks with equal tasks can share one exchange."""

    layer: int
    mode: Mode
    # Of the hidden states and of the routing weights: the second dimension, and the dtype.
    forms: tuple[tuple[int, torch.dtype], tuple[int, torch.dtype]]
    # True for a recomputation too.
    in_backward: bool
    # None in forward.
    gradients: Gradients | None

    @property
    def order(self) -> tuple[int, bool]:
        return -self.layer if self.in_backward else self.layer, self.gradients is not None


class Meeting(NamedTuple):
    task: Task
    # The most that any rank with this task has.
    chunks: int


def meet(task: Task, chunks: int) -> tuple[Meeting, bool]:
    """Also returns whether all ranks have this task. They are then in step."""
    phase, patience = Phase.IN_BACKWARD if task.in_backward else Phase.IN_FORWARD, _PATIENCE
    while True:
        agreed = runtime.executor.pause(phase, Meeting(task, chunks))
        here = [value for at, value in zip(agreed.phases, agreed.values, strict=True) if at == phase]
        same = [each.chunks for each in here if each.task == task]
        if Phase.IN_SUBGROUP in agreed.phases and patience:
            patience -= 1
        elif task.order == min(each.task.order for each in here):
            return Meeting(task, max(same)), len(same) == len(agreed.values)
