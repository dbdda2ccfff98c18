"""The accumulation window: the micro-batches whose gradients go into one update."""

from dataclasses import dataclass


@dataclass
class Window:
    length: int
    micro_steps: int = 0
    # Updates so far, skipped ones included.
    steps: int = 0
    loss_scale: float = 1.0
    # Set by a script that decides for itself when the window closes.
    forced: bool | None = None
    # Inside `no_sync()`.
    muted: bool = False

    @property
    def closes(self) -> bool:
        """Whether the current micro-batch is the last."""
        return (self.micro_steps + 1) % self.length == 0 if self.forced is None else self.forced
