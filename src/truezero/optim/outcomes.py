"""How each step went: its gradient norm, and whether it was skipped. The host may learn that after the step."""

import math
import threading
from collections import deque
from typing import NamedTuple, Self

import torch
from torch import Tensor

from truezero.distributed.streams import start_download
from truezero.optim.scaler import LossScaler


class _PendingNorm(NamedTuple):
    step: int
    # For each flat, its unit's name and the squared norm of its summed gradient. `arrival` follows the download.
    units: list[str]
    squares: Tensor
    arrival: torch.Event
    divisor: float


class StepOutcomes:
    """Read the fields through `read_back`."""

    def __init__(self, scaler: LossScaler) -> None:
        self.scaler = scaler
        self.overflow = False
        self.skipped_steps = 0
        # The last step's gradient norm, before clipping.
        self.grad_norm: float | None = None
        self._pending: deque[_PendingNorm] = deque()
        self._lock = threading.RLock()

    def note_norm(self, squares: float, divisor: float) -> None:
        self.overflow = not math.isfinite(squares)
        # Not NaN, which would fail a script's `norm > limit`.
        self.grad_norm = math.inf if self.overflow else math.sqrt(squares) / divisor

    def conclude(self, step: int, culprit: str) -> None:
        """Count the step whose norm was last noted. `culprit` names a gradient that is not finite, if there is one."""
        if self.overflow:
            self.skipped_steps += 1
            self.scaler.after_skipped_step(step, culprit)
        else:
            self.scaler.after_good_step()

    def conclude_later(self, step: int, units: list[str], squares: Tensor, divisor: float) -> None:
        on_host, arrival = start_download(squares)
        self._pending.append(_PendingNorm(step, units, on_host, arrival, divisor))

    @property
    def may_conclude_later(self) -> bool:
        """Not if the next step may change the loss scale or end the run, whatever is still on its way."""
        self.read_back(wait=False)
        return self.scaler.can_ignore_steps(len(self._pending) + 1)

    def read_back(self, *, wait: bool = True) -> Self:
        """Take in the norms that the device has sent. With `wait`, take in all."""
        with self._lock:
            while self._pending and (wait or self._pending[0].arrival.query()):
                if wait:
                    self._pending[0].arrival.synchronize()
                step, units, squares, _, divisor = self._pending.popleft()
                values = squares.tolist()
                culprits = (unit for unit, value in zip(units, values, strict=True) if not math.isfinite(value))
                self.note_norm(sum(values), divisor)
                self.conclude(step, f"a weight in {next(culprits, 'the model')}")
        return self
