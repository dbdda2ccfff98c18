"""The hooks of an `Extension` that follow single weights and gradients."""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from torch import Tensor

# Always `ParamInfo`, whose file imports this one.
Info = TypeVar("Info")


class Observer(Generic[Info]):
    """The base of `Extension`, in a layer that flats can import. These hooks must not communicate."""

    def weights_in_use(self, infos: Iterable[Info]) -> None:
        """The parameters have just been unsharded, or are about to be resharded."""

    def weights_rewritten(self, infos: Sequence[Info], *, from_buffer: bool) -> None:
        """The masters have new values. `from_buffer` says that a script wrote them into the unsharded weights first."""

    def gradient_arrived(self, info: Info, values: Tensor | None) -> None:
        """The engine has taken this from the parameter's `.grad`."""

    def expert_shard_in_use(self, info: Info, values: Tensor) -> None:
        """This rank computes with its own expert shard of a parameter."""

    def expert_shard_gradient_produced(self, info: Info, values: Tensor) -> None:
        """Autograd has made the gradient of this rank's expert shard, which goes past the parameter's hooks."""

    def backward_ending(self) -> None:
        """A backward pass that has reached the engine is over, and its remaining gradients are about to be reduced."""

    def gradients_dropped(self, infos: Iterable[Info]) -> None:
        """These gradients are cleared or zeroed."""

    def gradient_assigned(self, info: Info, values: Tensor | None) -> None:
        """The script is about to set `.grad`."""

    def gradient_piece_set(self, info: Info, piece: Tensor) -> None:
        """The script is about to replace this rank's piece of a reduced gradient."""

    def gradient_handed_over(self, info: Info, values: Tensor, divisor: Tensor | None) -> None:
        """The optimizer gets this rank's piece or the whole gradient, and may divide it by `divisor` itself."""
