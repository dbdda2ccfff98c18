"""Counts the micro-batches whose gradients go into one update."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class GradAccumulation:
    # `gradient_accumulation_steps`.
    length: int
    micro_steps: int = 0
    # The micro-step from which windows of the present `length` are counted.
    first_micro_step: int = 0
    # Updates so far, skipped ones included.
    steps: int = 0
    loss_scale: float = 1.0
    # False if the script's every `step` is an update. Nothing then tells which backward pass is a window's last.
    is_managed: bool = True
    # Set by a script that decides for itself which micro-batch is the last.
    forced_boundary: bool | None = None
    no_sync: bool = False
    # Inside `coalesce_grad_reduction`: gradients stay on their rank at every stage.
    is_coalescing: bool = False
    # Until the engine's first update, all weights are fingerprinted, to find code that writes to them unseen.
    is_first_step: bool = True
    # This rank's calls of the engine.
    forward_passes: int = 0
    # This rank's backward passes: so far, when the current micro-batch began, and in the one before.
    passes: int = 0
    passes_at_step: int = 0
    usual_passes: int = 1
    # The `position` at which this rank last got a gradient, in this update.
    last_gradient_at: tuple[int, bool] | None = None
    # After loading a checkpoint that was saved between backward and step: whether that step is a boundary.
    owed_step: bool | None = None
    # Gradients that the script has cleared since. That comes before the owed step only if the script takes it itself.
    postponed_clears: list[Callable[[], None]] = field(default_factory=list)

    def clear_now_or_later(self, clear: Callable[[], None]) -> None:
        if self.owed_step is None:
            clear()
        else:
            self.postponed_clears.append(clear)

    def apply_postponed_clears(self) -> None:
        while self.postponed_clears:
            self.postponed_clears.pop(0)()

    @property
    def pending_passes(self) -> int:
        return self.passes - self.passes_at_step

    @property
    def step_is_next(self) -> bool:
        """Whether this micro-batch has had its backward passes, as far as the one before tells."""
        can_tell = self.is_managed and not self.is_coalescing
        return self.owed_step is not None or (can_tell and self.pending_passes >= self.usual_passes)

    def note_step(self) -> None:
        self.usual_passes = self.pending_passes or self.usual_passes
        self.passes_at_step, self.owed_step = self.passes, None

    @property
    def position(self) -> tuple[int, bool]:
        """Orders an update's micro-batches alike on all ranks. With forced boundaries, their number may differ."""
        return self.micro_steps if self.forced_boundary is None else 0, self.is_boundary

    def is_overtaken_by(self, peer_gradient_at: tuple[int, bool] | None, *, peer_is_here: bool) -> bool:
        """Whether a peer has gradients of a micro-batch that this rank has not come to."""
        own = self.position if peer_is_here else self.last_gradient_at or self.position
        return peer_gradient_at is not None and peer_gradient_at > own

    @property
    def is_boundary(self) -> bool:
        """Whether an update follows the current micro-batch."""
        if self.forced_boundary is None and self.owed_step is not None:
            return self.owed_step
        is_last = (self.micro_steps - self.first_micro_step + 1) % self.length == 0
        return is_last if self.forced_boundary is None else self.forced_boundary
