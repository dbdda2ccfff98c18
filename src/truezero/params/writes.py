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
from truezero.params.unsharded import Precision

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def track_alias(info: ParamInfo) -> None:
    """Call this before a script gets an alias of an unsharded parameter."""
    buffer = info.flat.bound_buffer
    if info.index not in buffer.fingerprints:
        with torch_private.unobserved():
            buffer.fingerprints[info.index] = Fingerprint(buffer.views[info.index])


def find_writes(flat: FlatParam) -> set[int]:
    """The indexes of the parameters that this rank has written to since their writes were last committed."""
    flat.undo_moves()
    found = {
        info.index
        for info in flat.infos
        if (param := info.param) is not None and torch_private.version_of(param) != info.writes.committed_version
    }
    if buffer := flat.buffer:
        for index in buffer.fingerprints.keys() - found:
            with torch_private.unobserved():
                unchanged = Fingerprint(buffer.views[index]).digest == buffer.fingerprints[index].digest
            if not unchanged:
                found.add(index)
            elif not flat.open_blocks and not flat.is_aliased(index):
                del buffer.fingerprints[index]
    return found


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
    is_undone = True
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
            is_undone &= source not in writers
        accepted[info] = views[index] if views else torch.empty(info.shape, dtype=flat.dtype, device=flat.device)
        flat.mesh.all_ranks.broadcast(accepted[info], source)()

    for _, master in rewrite([*accepted, *refused], from_buffer=True):
        for info, values in accepted.items():
            _write_changes(master[info.piece.in_shard], values.view(-1)[info.piece.in_tensor].to(master.device))
    if refused:
        kept = "" if is_undone else " No rank had the old values any more, so all now have rank 0's."
        raise UsageError(_refusal(flat, refused) + kept)


def _deciding_rank(flat: FlatParam, modifiers: set[int | None], writers: list[int]) -> int | None:
    """The rank whose values count when the ranks differ."""
    if declared := modifiers - {None}:
        modifier = declared.pop()
        # If only other ranks wrote, taking the modifier's values would silently drop their write.
        return modifier if not declared and (modifier in writers or not writers) else None
    return 0 if flat.placement.in_zero_init and 0 in writers else None


def _write_changes(master: Tensor, values: Tensor) -> None:
    """Elements that the write left alone keep the low bits that only the master has."""
    if master.dtype == values.dtype or values.element_size() not in _BITS:
        master.copy_(values)
    else:
        bits = _BITS[values.element_size()]
        master.copy_(torch.where(master.to(values.dtype).view(bits) == values.view(bits), master, values))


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
