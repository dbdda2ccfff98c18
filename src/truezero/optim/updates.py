"""What both ways of running the user's optimizer share: where its state is kept, and which part of it.

Between updates, the optimizer's groups and state name the model's own parameters.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from truezero.errors import UsageError
from truezero.execution.runtime import runtime
from truezero.optim.kinds import COUNTERS, state_copies
from truezero.params.flat_param import ParamInfo
from truezero.params.storage import StorageTier, copy_to, fetch, is_bulky, move_to

# Each parameter's group, as an index into the optimizer's groups.
Members = Mapping[ParamInfo, int]
# In the groups of a saved state, since torch carries those into the optimizer that loads it.
SHARD_MARK = "truezero_shard"


def _mark_as_shard(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    """Also after the engine is gone, for as long as the state is divided."""
    for group in packed["param_groups"] if optimizer in runtime.state_shares else ():
        group[SHARD_MARK] = True


class Updater:
    """Runs the user's optimizer on sharded masters, and keeps this rank's share of its state."""

    whole_tensors: bool

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def update(self, members: Members, divisor: float) -> None:
        """Apply the reduced gradients of `members`, divided by `divisor`."""
        raise NotImplementedError

    def share_of(self, info: ParamInfo) -> slice | None:
        """The elements whose state this rank keeps, or None if it keeps nothing of this parameter."""
        raise NotImplementedError

    def fit_state(self, members: Members) -> str | None:
        """Cut down whole tensors that the script has put into the state, and name one that cannot be made to fit."""
        return None

    def state_of(self, info: ParamInfo) -> dict[str, Any]:
        """This rank's state. Tensors in it may be offloaded: `fetch` them."""
        return self.optimizer.state.get(info.param, {})  # type: ignore[arg-type]

    def set_state(self, info: ParamInfo, state: Mapping[str, Any], tier: StorageTier | None = None) -> None:
        """Keep this rank's state in `tier`, by default where the gradient shard is. Counters stay as they are."""
        param, tier = info.param, tier or info.flat.grad.tier
        assert param is not None
        self.optimizer.state.pop(param, None)
        if state:
            self.optimizer.state[param] = {
                name: move_to(tier, value) if is_bulky(value) else value for name, value in state.items()
            }

    def adopt_state(self, members: Members) -> None:
        """Cut down whatever state the optimizer came with to this rank's share."""
        earlier = runtime.state_shares.get(self.optimizer, {})
        shares = {info: self.share_of(info) for info in members}
        with runtime.failing_together("sharding the optimizer"):
            if any(SHARD_MARK in group for group in self.optimizer.param_groups):
                raise UsageError(
                    "The state that was loaded into the optimizer is only one rank's shard. Load it after "
                    "initialize(), on that rank, or use the engine's save_checkpoint and load_checkpoint."
                )
            for info, share in shares.items():
                if id(info.param) in earlier and self.optimizer.state and earlier[id(info.param)] != share:
                    raise UsageError(
                        f"The optimizer's state of {info.name} was sharded in another way by an earlier initialize(). "
                        "Pass a new optimizer. To carry state over, use save_checkpoint and load_checkpoint."
                    )
        for info, share in shares.items():
            if id(info.param) not in earlier:
                state = self.state_of(info).items() if share else ()
                self.set_state(info, {name: self._own_part(info, name, value) for name, value in state})
        if not earlier and any(info.flat.shard_group.size > 1 for info in members):
            self.optimizer.register_state_dict_post_hook(_mark_as_shard)
        runtime.state_shares[self.optimizer] = {id(info.param): share for info, share in shares.items()}

    def room_for_state(self, members: Members) -> Iterator[tuple[StorageTier, int]]:
        """The tier and the bytes of each tensor that the first update will add."""
        copies = [state_copies(self.optimizer, group) for group in self.optimizer.param_groups]
        for info, group in members.items():
            gradient, share = info.flat.grad, self.share_of(info)
            if share and info.flat.placement.trainable and not self.state_of(info):
                yield from [(gradient.tier, (share.stop - share.start) * gradient.dtype.itemsize)] * copies[group]

    def forget_state(self) -> None:
        self.optimizer.state.clear()
        runtime.state_shares.pop(self.optimizer, None)

    def _own_part(self, info: ParamInfo, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point() or name in COUNTERS:
            return value
        gradient = info.flat.grad
        if value.shape != info.shape or (value.ndim == 0 and self.whole_tensors):
            return value.to(gradient.dtype) if value.ndim else value
        part = value if self.whole_tensors else value.reshape(-1)[info.piece.in_tensor]
        return copy_to(gradient.tier, part.detach(), gradient.dtype)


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
