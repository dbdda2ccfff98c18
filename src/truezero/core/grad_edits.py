"""What a script does to `.grad`: reading, clearing, assigning and editing in place."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from truezero import torch_private
from truezero.core.backward import BackwardTracker
from truezero.core.flat_param import FlatParam, ParamInfo

# Changes whenever one process would have another tensor as a parameter's `.grad`.
Generation = tuple[int, int]


class EditSummary(NamedTuple):
    """Each rank edits only its own shard, so the step compares these to check that all made the same edits."""

    # Grows with each edit, and by more the later it came.
    weight: int
    # The sums of the values that were written in place, and of their squares.
    total: float
    squares: float


def checksum(values: Tensor) -> Tensor:
    """What goes into an `EditSummary`. The first sum is weighted by position, so that a moved value shows."""
    real = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
    real = real.to(torch.promote_types(real.dtype, torch.float32)).nan_to_num(1.0, 2.0, 3.0)
    weighted = real * torch.linspace(0.5, 1.5, len(real), device=real.device)
    return torch.stack([weighted.sum(dtype=torch.float64), torch.linalg.vector_norm(real, dtype=torch.float64) ** 2])


class GradEdits:
    """Applies a script's changes to one flat's `GradShard`, and remembers enough to check them at the step."""

    def __init__(self, flat: FlatParam, backward: BackwardTracker) -> None:
        self._flat, self._grad, self._backward = flat, flat.grad, backward
        # How often the script has dropped each parameter's gradient, and under None, all of them.
        self._drops: Counter[int | None] = Counter()
        # Whether the script has ever clipped, rescaled or overwritten one of these gradients.
        self.was_rescaled = False
        # The parameters whose gradients a step has dropped unused, and which one process would still have.
        self.lost: set[int] = set()
        self.clear()

    def clear(self) -> None:
        self._grad.clear()
        # The `EditSummary`'s weight. 0 while there is no edit.
        self.weight = 0
        self._written_sums: list[Tensor] = []
        # The parameters whose gradients came from a backward pass with `create_graph`.
        self.had_graph: set[int] = set()
        self._passes_at_clear = self._backward.passes

    def mark_caught_up(self) -> None:
        """This rank has reached the point that the others are at, though it may have run no backward pass."""
        self._passes_at_clear = -1

    @property
    def _is_behind(self) -> bool:
        """Whether all that is reduced comes from ranks that are further on. This rank's script must not see it yet."""
        return self._passes_at_clear == self._backward.passes

    def _is_reduced(self, info: ParamInfo) -> bool:
        return info.index in self._grad.present and not self._is_behind

    def has(self, info: ParamInfo) -> bool:
        """Whether `.grad` is not None."""
        return (
            info.index in self._grad.unreduced_grads or info.index in self._grad.provisional or self._is_reduced(info)
        )

    def generation(self, info: ParamInfo) -> Generation:
        return self._grad.step_state.steps, self._drops[None] + self._drops[info.index]

    def summary(self) -> EditSummary:
        sums = torch.stack(self._written_sums).sum(0).tolist() if self._written_sums else (0.0, 0.0)
        return EditSummary(self.weight, *sums)

    def discard_all(self) -> None:
        """`zero_grad(set_to_none=True)`."""
        for observer in self._flat.observers:
            observer.gradients_dropped(self._flat.infos)
        self._drops[None] += 1
        if self._is_behind:
            self._grad.unreduced_grads.clear()
            self._grad.provisional.clear()
        else:
            weight = self.weight + (1 + self._grad.reductions) * bool(self._grad.present)
            self.clear()
            self.weight = weight

    def discard(self, info: ParamInfo) -> None:
        self._drops[info.index] += 1
        self.lost.discard(info.index)
        self._grad.provisional.pop(info.index, None)
        self._grad.unreduced_grads.pop(info.index, None)
        self.had_graph.discard(info.index)
        if self._is_reduced(info):
            self._grad.remove_piece(info.index)
            self._count_edit()

    def zero(self, info: ParamInfo) -> None:
        for observer in self._flat.observers:
            observer.gradients_dropped([info])
        self.lost.discard(info.index)
        self._grad.adopt_provisional()
        if (unreduced := self._grad.unreduced_grads.get(info.index)) is not None:
            self._grad.unreduced_grads[info.index] = torch.zeros_like(unreduced)
        if self._is_reduced(info):
            self._replace_piece(info, 0.0)

    def assign(self, info: ParamInfo, values: Tensor | None) -> None:
        """`param.grad = values`, which counts as this rank's own gradient."""
        values = None if values is None else values.detach().clone().to(self._flat.device, self._grad.dtype)
        for observer in self._flat.observers:
            observer.gradient_assigned(info, values)
        self.was_rescaled |= values is not None and self._is_reduced(info)
        self.discard(info)
        if values is not None:
            self._grad.accumulate(info.index, values, self._grad.step_state.loss_scale)

    def set_whole(self, info: ParamInfo, values: Tensor) -> None:
        """Store the result of an in-place edit, which every rank has made on its own."""
        self._written_sums.append(checksum(values))
        self.set_piece(info, values.view(-1)[info.piece.in_tensor])

    def set_piece(self, info: ParamInfo, values: Tensor) -> None:
        """Make `values` this rank's piece of the gradient that one process would have."""
        for observer in self._flat.observers:
            observer.gradient_piece_set(info, values)
        self._grad.unreduced_grads.pop(info.index, None)
        self._grad.provisional.pop(info.index, None)
        with torch_private.unobserved():
            self._replace_piece(info, values.to(self._grad.tier.device, self._grad.dtype) * self._grad.divisor)

    def scale_piece(self, info: ParamInfo, factor: Tensor) -> None:
        """Multiply a gradient that is wholly reduced, by a factor that all ranks have."""
        self.set_piece(info, self._grad.piece(info.index) * (factor / self._grad.divisor))

    def load_piece(self, info: ParamInfo, summed: Tensor) -> None:
        """Restore a checkpoint's sum, bit for bit."""
        for observer in self._flat.observers:
            observer.gradient_piece_set(info, summed.double() / self._grad.divisor)
        self._replace_piece(info, summed)

    def _replace_piece(self, info: ParamInfo, summed: Tensor | float) -> None:
        self._grad.replace_piece(info.index, summed)
        self._count_edit()

    def _count_edit(self) -> None:
        self.weight += 1 + self._grad.reductions
        self.mark_caught_up()
