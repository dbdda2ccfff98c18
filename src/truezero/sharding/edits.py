"""Finds what a script has written into whole weights, and carries it into the masters or refuses it.

In-place operations show in the parameter's version. Writes through an alias, such as `.data`, do not, so a parameter is
fingerprinted when an alias of it leaves the engine. In shared memory the kernel knows which pages were written.
"""

import bisect
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from truezero import torch_private
from truezero.errors import UsageError
from truezero.sharding.fingerprint import Fingerprint
from truezero.sharding.flat import Flat
from truezero.sharding.registry import Slot
from truezero.sharding.store import is_aliased, rewrite
from truezero.transport.agreement import Verb, serves
from truezero.transport.shared import PAGE_BYTES
from truezero.transport.watch import name_ranks
from truezero.transport.world import get_world

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def lend(slot: Slot) -> None:
    """Note that the script is about to get an alias of a gathered parameter."""
    copy = slot.flat.shown
    assert copy is not None
    if slot.index not in copy.lent and not slot.flat.region:
        with torch_private.unobserved():
            copy.lent[slot.index] = Fingerprint(copy.views[slot.index])


def edited(flat: Flat) -> set[int]:
    """The slots that this rank has written to since the flat was last settled."""
    found = set()
    flat.undo_moves()
    for slot in flat.slots:
        flat.undo_rebinding(slot)  # cuDNN's leaves the version as it is.
        if (param := slot.param) is not None and torch_private.version_of(param) != slot.seen_version:
            found.add(slot.index)
    if copy := flat.copy:
        for index in copy.lent.keys() - found:
            with torch_private.unobserved():
                unchanged = Fingerprint(copy.views[index]).digest == copy.lent[index].digest
            if not unchanged:
                found.add(index)
            elif not flat.pins and not is_aliased(flat, index):
                del copy.lent[index]
    return found | _on_written_pages(flat)


def _on_written_pages(flat: Flat) -> set[int]:
    if not flat.region:
        return set()
    pages, per_page = flat.region.privately_written_pages().tolist(), PAGE_BYTES // flat.dtype.itemsize
    found = set()
    for slot in flat.slots if pages else ():
        span = flat.layout.span(slot.index)
        first = bisect.bisect_left(pages, span.start // per_page)
        if first < len(pages) and pages[first] * per_page < span.stop:
            found.add(slot.index)
    return found


def synchronize(flats: Iterable[Flat], doing: str, value: Any = None, declared: Collection[Slot] = ()) -> list[Any]:
    """Meet the other ranks with `value`, and settle all edits of `flats`. After this, the masters are the weights."""
    world, known = get_world(), {flat.number: flat for flat in flats}
    pending = {slot.flat.number for slot in declared} | {number for number, flat in known.items() if edited(flat)}
    reports = world.exchange(doing, (sorted(pending), value))
    refusal = None
    for number in sorted({number for numbers, _ in reports for number in numbers}):
        flat = known.get(number) or world.agreement.target(number)
        try:
            with torch_private.unobserved():
                _settle(flat, [slot.index for slot in declared if slot.flat is flat])
        except UsageError as error:
            refusal = refusal or error
    if refusal:
        raise refusal
    return [value for _, value in reports]


@serves(Verb.SETTLE)
def _serve_settle(flat: Flat, details: list[Any]) -> None:
    _settle(flat)


def _settle(flat: Flat, declared: Sequence[int] = ()) -> None:
    world = flat.placement.world
    copy = flat.current_copy()
    views = flat.views_of(copy) if copy else None
    # For each rank: the slots that it reports, with their declared modifier and whether it may have written to them.
    written = edited(flat)
    written |= {slot.index for slot in flat.slots if slot.modifier == world.rank and slot.handed_out}
    claims = world.agreement.share({at: (flat.slots[at].modifier, at in written) for at in written | set(declared)})
    indexes = sorted({index for claim in claims for index in claim})
    usable = views if copy and copy.exact else None
    digests = world.agreement.share({index: Fingerprint(usable[index]).digest for index in indexes} if usable else {})

    accepted: dict[Slot, Tensor] = {}
    refused: dict[Slot, list[int]] = {}
    for index in indexes:
        slot, reports = flat.slots[index], {rank: claim[index] for rank, claim in enumerate(claims) if index in claim}
        editors = [rank for rank, (_, wrote) in reports.items() if wrote]
        if usable and all(found.get(index) == digests[world.rank][index] for found in digests):
            if editors:  # A block that only read leaves the caches valid.
                accepted[slot] = usable[index]
            continue
        source = _source(flat, {modifier for modifier, _ in reports.values()}, editors)
        if source is None or index not in digests[source]:
            refused[slot] = editors or list(reports)
            if not flat.master_is_in_copy or flat.region:
                continue
            # The edit went into the master itself, so the old values can only come from a rank that made none.
            source = next((rank for rank in range(world.size) if rank not in editors), 0)
        accepted[slot] = usable[index] if usable else torch.empty(slot.shape, dtype=flat.dtype, device=flat.device)
        world.group("gather").broadcast(accepted[slot], source)()

    for _, master in rewrite([*accepted, *refused], tell_autograd=False):
        for slot, values in accepted.items():
            _write_changes(master[slot.piece.in_shard], values.view(-1)[slot.piece.in_tensor].to(master.device))
    if flat.region:
        flat.region.forget_private_writes()
    if refused:
        raise UsageError(_refusal(flat, refused))


def _source(flat: Flat, modifiers: set[int | None], editors: list[int]) -> int | None:
    """The rank whose values count when the ranks differ."""
    if declared := modifiers - {None}:
        modifier = declared.pop()
        # If only other ranks wrote, taking the modifier's values would drop their edit without a word.
        return modifier if not declared and (modifier in editors or not editors) else None
    return 0 if flat.placement.founding and 0 in editors else None


def _write_changes(master: Tensor, values: Tensor) -> None:
    """Elements that the edit left alone keep the bits that only the master has."""
    if master.dtype == values.dtype or values.element_size() not in _BITS:
        master.copy_(values)
    else:
        bits = _BITS[values.element_size()]
        master.copy_(torch.where(master.to(values.dtype).view(bits) == values.view(bits), master, values))


def _refusal(flat: Flat, refused: dict[Slot, list[int]]) -> str:
    names = ", ".join(slot.name for slot in refused)
    editors = name_ranks(sorted({rank for ranks in refused.values() for rank in ranks}))
    cause = "the ranks do not hold the same new values"
    if flat.quantized:
        cause += ", or it was made during a pass that computes with quantised weights"
    return (
        f"A write to {names} on {editors} was refused, because {cause}. Make the same edit on every rank, or make it "
        "on rank r inside zero.GatheredParameters(params, modifier_rank=r), with the same r on every rank."
    )
