"""Counts the micro-batches whose gradients go into one update."""

from dataclasses import dataclass


@dataclass
class GradAccumulation:
    # `gradient_accumulation_steps`.
    length: int
    micro_steps: int = 0
    # Updates so far, skipped ones included.
    steps: int = 0
    loss_scale: float = 1.0
    # Set by a script that decides for itself which micro-batch is the last.
    forced_boundary: bool | None = None
    no_sync: bool = False

    @property
    def is_boundary(self) -> bool:
        """Whether an update follows the current micro-batch."""
        return (self.micro_steps + 1) % self.length == 0 if self.forced_boundary is None else self.forced_boundary
