"""Finds out which ranks are at the same call of an experts layer, without counting on any to come.

Each rank waits here until no other is still working, or at an earlier call. Ranks that took different paths thus fall
into step again. If rank 1 skips layer 0, it waits at layer 1 and lends its experts until rank 0 has caught up.
"""

from typing import Any, NamedTuple

import torch

from truezero.distributed.coordinator import Phase
from truezero.execution.launch_queue import Turn
from truezero.execution.runtime import runtime
from truezero.parallel.experts.layer import Mode

# A rank that stays at one collective of a subgroup for this many rounds is taken to be waiting for a rank that is here.
_PATIENCE = 8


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


class Meeting(NamedTuple):
    task: Task
    # The most that any rank with this task has.
    chunks: int
    # The lowest rank with this task.
    first_rank: int
    # Whether all ranks have it. They are then in step.
    is_complete: bool


def meet(task: Task, chunks: int) -> Meeting:
    phase, patience = Phase.IN_BACKWARD if task.in_backward else Phase.IN_FORWARD, _PATIENCE
    in_subgroups: dict[int, Any] = {}
    while True:
        agreed = runtime.executor.pause(phase, (task, chunks))
        here = {rank: agreed.values[rank] for rank, at in enumerate(agreed.phases) if at == phase}
        same = {rank: their_chunks for rank, (theirs, their_chunks) in here.items() if theirs == task}
        before = in_subgroups
        in_subgroups = {rank: agreed.values[rank] for rank, at in enumerate(agreed.phases) if at == Phase.IN_SUBGROUP}
        if in_subgroups != before or _can_go_on(in_subgroups):
            patience = _PATIENCE
        if phase == Phase.IN_FORWARD and Phase.AFTER_BACKWARD in agreed.phases:
            # This rank left the last backward pass before them. They would serve it for a whole micro-batch.
            runtime.executor.pause(Phase.AFTER_BACKWARD, None)
        elif in_subgroups and patience:
            patience -= 1
        elif task.order == min(theirs.order for theirs, _ in here.values()):
            return Meeting(task, max(same.values()), min(same), is_complete=len(same) == len(agreed.phases))


def _can_go_on(calls: dict[int, Turn]) -> bool:
    """Whether all members of some subgroup are at the same collective."""
    return any(all(calls.get(member) == call for member in call.members) for call in set(calls.values()))
