"""Changes master shards, and brings what was made from them up to date."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from truezero import torch_private
from truezero.core.flat_param import FlatParam, ParamInfo
from truezero.core.storage import fetch, prefetch
from truezero.core.unsharded import Precision


def by_flat(infos: Iterable[ParamInfo]) -> dict[FlatParam, list[ParamInfo]]:
    grouped: dict[FlatParam, list[ParamInfo]] = {}
    for info in infos:
        grouped.setdefault(info.flat, []).append(info)
    return grouped


def rewrite(infos: Iterable[ParamInfo], *, from_buffer: bool = False) -> Iterator[tuple[list[ParamInfo], Tensor]]:
    """Yields the parameters of each flat with its master shard, for the caller to write in place.

    All ranks call this in step, once the script's writes are committed, and run the loop to its end. A backward pass
    that still needs the old weights then raises, as after any in-place operation. With `from_buffer` it does not: the
    script made the write itself, and autograd has seen as much of it as it would in one process.
    """
    grouped = by_flat(infos)
    flats = list(grouped)
    if any(flat.device.type != "cpu" and not flat.master.is_on_device for flat in flats):
        torch.accelerator.synchronize()  # An upload may still be reading from the host.
    for position, flat in enumerate(flats):
        if flat.context.storage.disks and flat is not flats[-1]:
            prefetch(flats[position + 1].master.stored)
        flat.wait()
        yield grouped[flat], fetch(flat.master.stored)
        if not from_buffer:
            torch.autograd.graph.increment_version([info.param for info in grouped[flat] if info.param is not None])
        with torch_private.unobserved():
            flat.master.mark_written()
            if flat.placement.persistent:
                flat.refresh_buffer(Precision.EXACT, in_place=True)
        for observer in flat.observers:
            observer.weights_rewritten(grouped[flat], from_buffer=from_buffer)
    if gathered := [flat for flat in flats if not flat.placement.persistent]:
        _refresh_or_drop(gathered)
    for flat in flats:
        flat.wait()
        flat.writes.after_rewrite(grouped[flat])


def _refresh_or_drop(flats: list[FlatParam]) -> None:
    """A stale buffer is dropped, unless the script can still see it. Then all ranks help to gather it again."""
    in_use = [(flat.number, int(flat.buffer.precision)) for flat in flats if flat.buffer and flat.in_use]
    wanted = {pair for pairs in flats[0].mesh.world.coordinator.all_gather_in_step(in_use) for pair in pairs}
    for flat in flats:
        for precision in reversed(Precision):
            if (flat.number, precision) in wanted:
                with torch_private.unobserved():
                    flat.refresh_buffer(precision, in_place=(flat.number, precision) in in_use).finish()
        if flat.buffer and not flat.current_buffer:
            flat.drop_buffer()
