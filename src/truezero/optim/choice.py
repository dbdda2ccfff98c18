"""Chooses the `Updater` for an optimizer. All ranks must choose alike, so the most cautious rank decides."""

import enum

from torch.optim import Optimizer

from truezero import log
from truezero.optim.kinds import ELEMENT_WISE, KNOWN_WHOLE, is_patched, is_tensor_wise, steps_like
from truezero.optim.pieces import PieceUpdater
from truezero.optim.updates import Members, Updater
from truezero.optim.whole import WholeUpdater
from truezero.optim.wrapped import family
from truezero.sharding.model import ShardedModel


class Granularity(enum.IntEnum):
    """What one call of an optimizer's `step` must see, from the least to the most."""

    PIECES = 0
    WHOLE_TENSORS = 1
    ALL_PARAMETERS = 2


def granularity_of(optimizer: Optimizer) -> Granularity:
    if steps_like(optimizer, ELEMENT_WISE):
        return Granularity.PIECES
    return Granularity.WHOLE_TENSORS if is_tensor_wise(optimizer) else Granularity.ALL_PARAMETERS


def step_methods(optimizer: Optimizer) -> list[object]:
    """All that a script would replace to change the update. While these stay, so does `granularity_of`."""
    return [(vars(each).get("step"), type(each).step) for each in family(optimizer).values()]


def make_updater(
    optimizer: Optimizer,
    model: ShardedModel,
    members: Members,
    granularity: Granularity,
    earlier: Updater | None = None,
) -> Updater:
    """All ranks call this in step. An `earlier` updater passes on its `state`, which must hold no shares."""
    if granularity is Granularity.PIECES:
        return PieceUpdater(optimizer)
    is_sharded = any(info.flat.shard_group.size > 1 for info in members)
    replicated = granularity is Granularity.ALL_PARAMETERS or not (is_sharded or steps_like(optimizer, KNOWN_WHOLE))
    if replicated and is_sharded:
        _warn_of_memory(optimizer, is_late=earlier is not None)
    for flat in () if replicated else model.flats:
        flat.shard_group.connect_pairs(flat.device)
    return WholeUpdater(optimizer, model.module, replicated=replicated, state=earlier.state if earlier else None)


def _warn_of_memory(optimizer: Optimizer, *, is_late: bool) -> None:
    name = type(optimizer).__name__
    cost = "so every rank runs it on all parameters and keeps all of its state"
    if is_late or is_patched(optimizer):
        log.warn(f"The step of {name} was replaced, {cost}. To save that memory, use register_step_post_hook instead.")
    else:
        log.warn(
            f"{name} may need all parameters at once, {cost}. If it treats each parameter alone, save that memory "
            f"with truezero.utils.declare_tensor_wise({name}) before initialize()."
        )
