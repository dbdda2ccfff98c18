"""What both ways of running the user's optimizer share: where its state is kept, and which part of it.

Between updates, the optimizer's groups and state name the model's own parameters.
"""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from truezero.errors import UsageError
from truezero.optim.kinds import COUNTERS, state_copies
from truezero.sharding.places import Place, copy_to, fetch, is_bulky, move_to
from truezero.sharding.registry import Slot
from truezero.sharding.totals import FlatGradient
from truezero.transport.world import get_world

# For each optimizer that has been sharded, the part of each parameter that its state covers.
_covered: weakref.WeakKeyDictionary[Optimizer, dict[int, object]] = weakref.WeakKeyDictionary()
# Each slot's group, as an index into the optimizer's groups.
Members = Mapping[Slot, int]
# In the groups of a saved state, since torch carries those into the optimizer that loads it.
SHARD_MARK = "truezero_shard"


def _mark_as_shard(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    """Also after the engine is gone, for as long as the state is divided."""
    for group in packed["param_groups"] if optimizer in _covered else ():
        group[SHARD_MARK] = True


def gradient_of(slot: Slot) -> FlatGradient:
    assert slot.flat.gradient is not None
    return slot.flat.gradient


class Updater:
    whole_tensors: bool

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def update(self, members: Members, divisor: float) -> None:
        """Apply the totals of `members`, divided by `divisor`."""
        raise NotImplementedError

    def share_of(self, slot: Slot) -> slice | None:
        """The elements whose state this rank keeps, or None if it keeps nothing of this parameter."""
        raise NotImplementedError

    def fit_state(self, members: Members) -> str | None:
        """Cut down whole tensors that the script has put into the state, and name one that cannot be made to fit."""
        return None

    def state_of(self, slot: Slot) -> dict[str, Any]:
        """This rank's state. Tensors in it may be offloaded: `fetch` them."""
        return self.optimizer.state.get(slot.param, {})  # type: ignore[arg-type]

    def set_state(self, slot: Slot, state: Mapping[str, Any], place: Place | None = None) -> None:
        """Keep this rank's state in `place`, by default where the master is. Counters stay as they are."""
        param, place = slot.param, place or gradient_of(slot).place
        assert param is not None
        self.optimizer.state.pop(param, None)
        if state:
            self.optimizer.state[param] = {
                name: move_to(place, value) if is_bulky(value) else value for name, value in state.items()
            }

    def adopt_state(self, members: Members) -> None:
        """Cut down whatever state the optimizer came with to this rank's share."""
        earlier = _covered.get(self.optimizer, {})
        shares = {slot: self.share_of(slot) for slot in members}
        with get_world().failing_together("sharding the optimizer"):
            if any(SHARD_MARK in group for group in self.optimizer.param_groups):
                raise UsageError(
                    "The state that was loaded into the optimizer is only one rank's shard. Load it after "
                    "initialize(), on that rank, or use the engine's save_checkpoint and load_checkpoint."
                )
            for slot, share in shares.items():
                if id(slot.param) in earlier and self.optimizer.state and earlier[id(slot.param)] != share:
                    raise UsageError(
                        f"The optimizer's state of {slot.name} was sharded in another way by an earlier initialize(). "
                        "Pass a new optimizer. To carry state over, use save_checkpoint and load_checkpoint."
                    )
        for slot, share in shares.items():
            if id(slot.param) not in earlier:
                state = self.state_of(slot).items() if share else ()
                self.set_state(slot, {name: self._own_part(slot, name, value) for name, value in state})
        if not earlier and any(slot.flat.group.size > 1 for slot in members):
            self.optimizer.register_state_dict_post_hook(_mark_as_shard)
        _covered[self.optimizer] = {id(slot.param): share for slot, share in shares.items()}

    def room_for_state(self, members: Members) -> Iterator[tuple[Place, int]]:
        """The place and the bytes of each tensor that the first update will add."""
        copies = [state_copies(self.optimizer, group) for group in self.optimizer.param_groups]
        for slot, group in members.items():
            gradient, share = gradient_of(slot), self.share_of(slot)
            if share and slot.flat.trainable and not self.state_of(slot):
                yield from [(gradient.place, (share.stop - share.start) * gradient.dtype.itemsize)] * copies[group]

    def forget_state(self) -> None:
        self.optimizer.state.clear()
        _covered.pop(self.optimizer, None)

    def _own_part(self, slot: Slot, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point() or name in COUNTERS:
            return value
        gradient = gradient_of(slot)
        if value.shape != slot.shape or (value.ndim == 0 and self.whole_tensors):
            return value.to(gradient.dtype) if value.ndim else value
        part = value if self.whole_tensors else value.reshape(-1)[slot.piece.in_tensor]
        return copy_to(gradient.place, part.detach(), gradient.dtype)


def written_back(kept: Any, lent: Any, new: Any) -> Any:
    """Offloaded state keeps its room, so that a step claims no more disk and locks no more memory."""
    if kept is new or not (is_bulky(kept) and is_bulky(new)) or (kept.shape, kept.dtype) != (new.shape, new.dtype):
        return new
    if isinstance(kept, Tensor) and (kept.device == new.device or not kept.is_cpu):
        return new
    if new is not lent or not new.is_cpu:  # Otherwise a mapping of the file was changed in place.
        fetch(kept).copy_(new)
    return kept
