"""Finds what a script has written into unsharded weights, and commits it to the masters or refuses it.

In-place operations show in the parameter's version counter. Writes through an alias, such as `.data`, do not, so a
parameter is fingerprinted when an alias of it leaves the engine.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from truezero import torch_private
from truezero.distributed.watchdog import name_ranks
from truezero.errors import UsageError
from truezero.params.fingerprint import Fingerprint
from truezero.params.flat_param import FlatParam, ParamInfo
from truezero.params.rewrite import rewrite
from truezero.params.undo import undone_by_arithmetic, write_piece
from truezero.params.unsharded import Precision


def track_alias(info: ParamInfo) -> None:
    """Call this before a script gets an alias of a gathered parameter."""
    buffer, info.writes.is_probed = info.flat.buffer, False
    assert buffer is not None
    if info.index not in buffer.fingerprints:
        with torch_private.unobserved():
            buffer.fingerprints[info.index] = Fingerprint(buffer.views[info.index])


def probe_once(info: ParamInfo, method: str) -> None:
    """Fingerprint a weight the first time that a pass lends it out in this way, for a kernel that starts late."""
    if method not in info.writes.lent_by and info.flat.is_unsharded:
        info.writes.lent_by.add(method)
        if info.index not in info.flat.bound_buffer.fingerprints:
            track_alias(info)
            info.writes.is_probed = True


def track_view(info: ParamInfo, storage: int) -> bool:
    """`track_alias` for a view, which may have outlived the unsharding. False if it does not lie in the buffer."""
    buffer = info.flat.buffer
    if buffer is None or not buffer.views or torch_private.storage_id(buffer.views[info.index]) != storage:
        return False
    track_alias(info)
    return True


def find_writes(flat: FlatParam) -> set[int]:
    """The indexes of the parameters that this rank has written to since their writes were last committed."""
    flat.undo_moves()
    found = {
        info.index
        for info in flat.infos
        if (param := info.param) is not None
        if torch_private.version_of(param) != info.writes.committed_version or info.writes.reshaped_to is not None
    }
    if buffer := flat.buffer:
        for index in buffer.fingerprints.keys() - found:
            with torch_private.unobserved():
                unchanged = Fingerprint(buffer.views[index]).matches(buffer.fingerprints[index])
            writes = flat.infos[index].writes
            if not unchanged:
                found.add(index)
                writes.always_watched |= writes.is_probed
            elif not flat.open_blocks and not flat.is_aliased(index) and not _stays_watched(flat.infos[index]):
                del buffer.fingerprints[index]
    return found


def has_write(info: ParamInfo) -> bool:
    """Whether an unsharded parameter has a write that is yet to be committed. It changes nothing."""
    buffer, param = info.flat.bound_buffer, info.param
    if param is None:
        return False
    view, before = buffer.views[info.index], buffer.fingerprints.get(info.index)
    if torch_private.version_of(param) != info.writes.committed_version or not torch_private.views_alike(param, view):
        return True
    return before is not None and not Fingerprint(view).matches(before)


def _stays_watched(info: ParamInfo) -> bool:
    is_first_step = info.flat.takes_grads and info.flat.grad.accumulation.is_first_step
    return info.flat.is_unsharded and (info.writes.always_watched or is_first_step)


def commit_writes(flat: FlatParam, declared: Sequence[int] = ()) -> None:
    """Carry every rank's writes into the masters. All ranks call this in step.

    A write counts if all ranks hold the same new values, or if the modifier rank made it. Any other is undone and
    raises on all ranks. `declared` are the parameters of a `GatheredParameters` block that has a modifier rank.
    """
    world = flat.mesh.world
    flat.wait()
    buffer = flat.current_buffer
    views = buffer.make_views() if buffer and buffer.precision is Precision.EXACT else None
    written = find_writes(flat)
    _refuse_reshaping(flat)
    written |= {info.index for info in flat.infos if info.writes.modifier_rank == world.rank and info.writes.handed_out}
    # For each rank, by index: the modifier rank that it declares, and whether it may have written.
    claims = world.coordinator.all_gather_in_step(
        {index: (flat.infos[index].writes.modifier_rank, index in written) for index in written | set(declared)}
    )
    indexes = sorted({index for claim in claims for index in claim})
    digests = world.coordinator.all_gather_in_step(
        {at: Fingerprint(views[at]).digest for at in indexes} if views else {}
    )

    accepted: dict[ParamInfo, Tensor] = {}
    refused: dict[ParamInfo, list[int]] = {}
    could_roll_back = True
    for index in indexes:
        info, reports = flat.infos[index], {rank: claim[index] for rank, claim in enumerate(claims) if index in claim}
        writers = [rank for rank, (_, wrote) in reports.items() if wrote]
        if views and all(found.get(index) == digests[world.rank][index] for found in digests):
            if writers:  # A block that only read leaves the caches valid.
                accepted[info] = views[index]
            continue
        source = _deciding_rank(flat, {modifier for modifier, _ in reports.values()}, writers)
        if source is None or index not in digests[source]:
            refused[info] = writers or list(reports)
            if not flat.master.is_view:
                continue
            # The write went into the master itself, so the old values can only come from a rank that made none.
            source = next((rank for rank in range(world.size) if rank not in writers), 0)
            could_roll_back &= source not in writers
        accepted[info] = views[index] if views else torch.empty(info.shape, dtype=flat.dtype, device=flat.device)
        flat.mesh.all_ranks.broadcast(accepted[info], source)()

    pieces = {info: values.view(-1)[info.piece.in_tensor] for info, values in accepted.items()}
    votes = world.coordinator.all_gather_in_step([undone_by_arithmetic(*each) for each in pieces.items()])
    for _, master in rewrite([*accepted, *refused], from_buffer=True):
        for (info, piece), *undone in zip(pieces.items(), *votes, strict=True):
            write_piece(info, master[info.piece.in_shard], piece, undone=True in undone and False not in undone)
    if refused:
        kept = "" if could_roll_back else " No rank had the old values any more, so all now have rank 0's."
        raise UsageError(_refusal(flat, refused) + kept)


def _deciding_rank(flat: FlatParam, modifiers: set[int | None], writers: list[int]) -> int | None:
    """The rank whose values count when the ranks differ."""
    if declared := modifiers - {None}:
        modifier = declared.pop()
        # If only other ranks wrote, taking the modifier's values would silently drop their write.
        return modifier if not declared and (modifier in writers or not writers) else None
    return 0 if flat.placement.in_zero_init and 0 in writers else None


def _refuse_reshaping(flat: FlatParam) -> None:
    mine = {info.name: list(shape) for info in flat.infos if (shape := info.writes.reshaped_to) is not None}
    for info in flat.infos:
        info.writes.reshaped_to = None
    for name, shape in (
        pair for found in flat.mesh.world.coordinator.all_gather_in_step(mine) for pair in found.items()
    ):
        raise UsageError(
            f"An in-place operation gave {name} the shape {shape} with a new layout, which was refused: a sharded "
            "parameter keeps its shape and layout. Change it before initialize()."
        )


def _refusal(flat: FlatParam, refused: dict[ParamInfo, list[int]]) -> str:
    names = ", ".join(info.name for info in refused)
    writers = name_ranks(sorted({rank for ranks in refused.values() for rank in ranks}))
    cause = "the ranks do not hold the same new values"
    if flat.placement.quantized:
        cause += ", or it was made during a pass that computes with quantised weights"
    return (
        f"A write to {names} on {writers} was refused, because {cause}. Make the same edit on every rank, or make it "
        "on rank r inside zero.GatheredParameters(params, modifier_rank=r), with the same r on every rank."
    )
