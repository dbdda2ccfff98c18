"""What the audit is told. While it is off, every flat's `observer` is None."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from truezero.sharding.registry import Slot


class Observer(Protocol):
    def weights_in_use(self, slots: Iterable[Slot]) -> None:
        """The parameters have just become whole, or are about to be hidden."""

    def weights_rewritten(self, slots: Sequence[Slot], *, from_copy: bool) -> None:
        """The masters have new values. `from_copy` says that a script wrote them into the whole weights first."""

    def gradient_arrived(self, slot: Slot, values: Tensor | None) -> None:
        """The engine has taken this from the parameter's `.grad`."""

    def gradients_dropped(self, slots: Iterable[Slot]) -> None:
        """The script clears or zeroes these gradients."""

    def gradient_assigned(self, slot: Slot, values: Tensor | None) -> None:
        """The script is about to set `.grad`."""

    def gradient_piece_set(self, slot: Slot, piece: Tensor) -> None:
        """The script is about to replace this rank's piece of a total."""

    def gradient_handed_over(self, slot: Slot, values: Tensor, divisor: Tensor | None) -> None:
        """The optimizer gets this rank's piece or the whole, and may divide it itself."""
