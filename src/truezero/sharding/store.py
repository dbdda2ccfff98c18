"""Reading and writing the masters. All ranks call these together, once they are in step and edits are settled."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from truezero import torch_private
from truezero.sharding.fingerprint import Fingerprint
from truezero.sharding.flat import Flat
from truezero.sharding.places import fetch, prefetch
from truezero.sharding.registry import Slot


def by_flat(slots: Iterable[Slot]) -> dict[Flat, list[Slot]]:
    grouped: dict[Flat, list[Slot]] = {}
    for slot in slots:
        grouped.setdefault(slot.flat, []).append(slot)
    return grouped


def rewrite(slots: Iterable[Slot], *, tell_autograd: bool = True) -> Iterator[tuple[list[Slot], Tensor]]:
    """The one way to change weights. Yields the slots of each flat with its master shard, to be written in place.

    Each flat then gets a new version, and the copies that a script can see are made anew. Run the loop to its end.
    With `tell_autograd`, a backward pass that still needs the old weights raises, as after any in-place operation.
    """
    grouped = by_flat(slots)
    flats = list(grouped)
    if not flats:
        return
    if any(flat.device.type != "cpu" and not flat.placement.on_device.holds(flat.master) for flat in flats):
        torch.accelerator.synchronize()  # An upload may still be reading from the host.
    for position, flat in enumerate(flats):
        for following in flats[position + 1 : position + 2]:
            prefetch(following.master)
        if flat.copy:
            flat.copy.wait()
        master = fetch(flat.master)
        yield grouped[flat], master
        flat.version += 1
        if tell_autograd:
            torch.autograd.graph.increment_version([slot.param for slot in grouped[flat] if slot.param is not None])
        with torch_private.unobserved():
            if flat.gatherer:
                flat.upload_ahead()
            else:
                flat.refresh_resident_copy(master)
        if flat.observer:
            flat.observer.weights_rewritten(grouped[flat], from_copy=not tell_autograd)
    _renew_copies(flats)


def _renew_copies(flats: list[Flat]) -> None:
    """Stale copies are dropped, unless the script still looks at one. This also fences writes to shared memory."""
    visible = [(flat.number, flat.copy.exact) for flat in flats if flat.gatherer and flat.copy and is_visible(flat)]
    if any(flat.gatherer or flat.region for flat in flats):
        wanted = {wish for wishes in flats[0].placement.world.agreement.share(visible) for wish in wishes}
        for flat in flats:
            for exact in (True, False):
                if (flat.number, exact) in wanted:
                    with torch_private.unobserved():
                        flat.gather(exact, into=flat.copy if (flat.number, exact) in visible else None).wait()
    for flat in flats:
        if flat.gatherer and not flat.current_copy():
            flat.gatherer.drop(flat)
        if flat.copy:
            flat.copy.wait()
        _mark_clean(flat)


def _mark_clean(flat: Flat) -> None:
    for slot in flat.slots:
        if (param := slot.param) is not None:
            slot.seen_version = torch_private.version_of(param)
    if copy := flat.copy:
        watched = [index for index in copy.lent if flat.pins or is_aliased(flat, index)]
        copy.lent = {index: Fingerprint(copy.views[index]) for index in watched}


def is_aliased(flat: Flat, index: int) -> bool:
    assert flat.copy is not None
    return torch_private.other_users_of_storage(flat.copy.views[index]) > (flat.shown is flat.copy)


def is_visible(flat: Flat) -> bool:
    """Whether the script can still reach the flat's copy."""
    return flat.copy is not None and (flat.holds > 0 or any(is_aliased(flat, index) for index in flat.copy.lent))


def assemble(slot: Slot, piece: Tensor, on: int | None = None) -> Tensor | None:
    """The whole of a tensor that is cut like the slot's weight, on all ranks or `on` one index of its group."""
    flat, group = slot.flat, slot.flat.group
    piece = piece.to(flat.device)
    if on is None and group.is_large:
        # More bytes than a swap, but no connection between every two ranks.
        buffer = piece.new_empty(flat.layout.numel)
        buffer[flat.layout.shard(group.index)][slot.piece.in_shard] = piece
        group.all_gather(buffer)()
        return buffer[flat.layout.span(slot.index)].view(slot.shape).clone()
    nothing = piece[:0]
    outgoing = [piece if on in (None, peer) else nothing for peer in range(group.size)]
    if on not in (None, group.index):
        group.swap(outgoing, [nothing] * group.size)()
        return None
    whole = piece.new_empty(slot.shape)
    incoming = _cut(slot, whole)
    incoming[group.index].copy_(piece)
    group.swap(outgoing, incoming)()
    return whole


def scatter(slot: Slot, whole: Tensor | None, source: int, piece: Tensor) -> None:
    """The reverse of `assemble`: fill each rank's `piece` from the whole tensor at one index of the group."""
    group = slot.flat.group
    received = torch.empty_like(piece, device=slot.flat.device)
    nothing = [received[:0]] * group.size
    if whole is None:
        group.swap(nothing, [received if peer == source else received[:0] for peer in range(group.size)])()
    else:
        outgoing = _cut(slot, whole.contiguous())
        group.swap(outgoing, nothing)()
        received = outgoing[source]
    piece.copy_(received)


def whole_master(slot: Slot) -> Tensor:
    whole = assemble(slot, slot.local_weight())
    assert whole is not None
    return whole


def _cut(slot: Slot, whole: Tensor) -> list[Tensor]:
    layout, values = slot.flat.layout, whole.view(-1)
    return [values[layout.piece(slot.index, peer).in_tensor] for peer in range(slot.flat.group.size)]
