"""What all ways of running the user's optimizer share.

Between updates, the optimizer's groups and state name the model's own parameters.
"""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truezero.core.flat_param import ParamInfo
from truezero.core.runtime import runtime
from truezero.core.storage import StorageTier, StoredTensor, fetch, is_bulky
from truezero.errors import UsageError
from truezero.optim.kinds import state_copies
from truezero.optim.state import ShardedState, is_narrowed, is_paged

# Each parameter's group, as an index into the optimizer's groups.
Members = Mapping[ParamInfo, int]
# In the groups of a `state_dict()` of release 0.1, which held one rank's share.
SHARD_MARK = "truezero_shard"
# For each optimizer whose engine has gone: the share of its state that this rank was left with, by parameter id.
_shares_left: weakref.WeakKeyDictionary[Optimizer, dict[int, slice | None]] = weakref.WeakKeyDictionary()


def _refuse_a_share(optimizer: Optimizer) -> None:
    """A `state_dict` hook. After the engine has gone, the optimizer holds this rank's share."""
    if optimizer in _shares_left and any(optimizer.state.values()):
        raise UsageError(
            "This optimizer's engine is gone, and only this rank's share of its state is left. Keep the engine until "
            "you have saved the state, or use its save_checkpoint."
        )


class Updater:
    """Runs the user's optimizer on sharded masters, and keeps this rank's share of its state."""

    whole_tensors: bool

    def __init__(self, optimizer: Optimizer, *, replicated: bool = False, state: ShardedState | None = None) -> None:
        self.optimizer, self.replicated = optimizer, replicated
        self.state = state or ShardedState(optimizer)
        self.state.divide_by(self.owner_of, replicated=replicated)
        self._members: Members = {}
        self._shares: dict[int, slice | None] = {}

    def update(self, members: Members, with_grads: Members, divisor: float) -> BaseException | None:
        """Apply the reduced gradients, divided by `divisor`.

        It returns an error that only this rank has met, after it has still done its part in every collective.
        """
        raise NotImplementedError

    def owner_of(self, info: ParamInfo) -> int | None:
        """The index in the shard group that has this parameter's state. None if it is cut like the weight."""
        raise NotImplementedError

    def share_of(self, info: ParamInfo) -> slice | None:
        """The elements whose state this rank keeps, or None if it keeps nothing of this parameter."""
        if not self.state.keeps(info):
            return None
        return slice(0, info.shape.numel()) if self.whole_tensors else info.piece.in_tensor

    def publish(self, members: Members, activity: str) -> None:
        """Show the script the state after its shares were changed. All ranks call this."""
        self.state.publish(members, runtime.all_gather_object(activity, self.state.changes(members)))

    def adopt_state(self, members: Members) -> None:
        """Cut down whatever state the optimizer came with to this rank's share."""
        earlier, activity = _shares_left.get(self.optimizer, {}), "sharding the optimizer"
        with runtime.failing_together(activity):
            if any(SHARD_MARK in group for group in self.optimizer.param_groups):
                raise UsageError(
                    "The state that was loaded into the optimizer is only one rank's shard. Load it after "
                    "initialize(), on that rank, or use the engine's save_checkpoint and load_checkpoint."
                )
            for info in members if self.optimizer.state else ():
                if id(info.param) in earlier and earlier[id(info.param)] != self.share_of(info):
                    raise UsageError(
                        f"The optimizer's state of {info.name} was sharded in another way by an earlier initialize(). "
                        "Pass a new optimizer. To carry state over, use save_checkpoint and load_checkpoint."
                    )
        _shares_left.pop(self.optimizer, None)
        for info in members:
            if id(info.param) in earlier:
                self.state.take_share(info)
        self.publish({info: at for info, at in members.items() if id(info.param) in earlier}, activity)
        self.optimizer.register_state_dict_pre_hook(_refuse_a_share)

    def note_members(self, members: Members) -> None:
        if members != self._members:
            self._members, self._shares = members, {id(info.param): self.share_of(info) for info in members}

    def close(self) -> None:
        self.state.hand_back()
        if self._shares:
            _shares_left[self.optimizer] = self._shares

    def room_for_state(self, members: Members) -> Iterator[tuple[StorageTier, int]]:
        """The tier and the bytes of each tensor that the first update will add."""
        copies = [state_copies(self.optimizer, group) for group in self.optimizer.param_groups]
        for info, group in members.items():
            gradient, share = info.flat.grad, self.share_of(info)
            itemsize = info.flat.placement.moment_dtype.itemsize
            if share and info.flat.placement.trainable and not info.state.values:
                yield from [(gradient.tier, (share.stop - share.start) * itemsize)] * copies[group]

    def forget_state(self) -> None:
        self.state.forget()
        self.optimizer.state.clear()
        self._members, self._shares = {}, {}


def for_update(info: ParamInfo, key: str, stored: StoredTensor, device: torch.device) -> Tensor:
    """A tensor of state on `device`. A moment that is kept in 16 bits is widened."""
    if is_paged(stored):
        return fetch(stored)
    return fetch(stored).to(device, info.flat.grad.dtype if is_narrowed(info, key, stored) else stored.dtype)


def written_back(stored: Any, given: Any, new: Any) -> Any:
    """What to keep of state that was `stored`, was `given` to the optimizer, and came back as `new`.

    Offloaded state is copied back into its room, so that a step claims no more disk and locks no more memory.
    """
    if stored is new or not (is_bulky(stored) and is_bulky(new)):
        return new
    if (stored.shape, stored.dtype) != (new.shape, new.dtype):
        return new
    if isinstance(stored, Tensor) and (stored.device == new.device or not stored.is_cpu):
        return new
    if new is not given or not new.is_cpu:  # Otherwise a mapping of the file was changed in place.
        fetch(stored).copy_(new)
    return stored
