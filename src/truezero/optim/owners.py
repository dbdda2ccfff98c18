"""Moves many parameters at once between the ranks' pieces and the ranks that own them whole.

One parameter would keep only its owner's link busy. A batch has many owners, so its one all-to-all uses all links.
All ranks call these together.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from truezero.core.flat_param import ParamInfo
from truezero.core.pieces import cut
from truezero.distributed.group import Group

# Each parameter's owner, as an index in its shard group.
Owners = Mapping[ParamInfo, int]

# A batch is copied as it is sent and as it is received. So it is at most this many elements for each rank, and this
# share of all.
_BATCH_NUMEL, _BATCH_SHARE = 1 << 26, 1 / 8


def in_batches(owners: Owners) -> Iterator[Owners]:
    """Runs of parameters with one dtype and one shard group."""
    total = sum(info.shape.numel() for info in owners)
    batch: dict[ParamInfo, int] = {}
    numel, kind = 0, None
    for info in sorted(owners, key=lambda info: str(info.flat.grad.dtype)):
        group, is_full = info.flat.shard_group, numel >= _BATCH_SHARE * total
        if batch and (kind != (info.flat.grad.dtype, group) or is_full or numel >= _BATCH_NUMEL * group.size):
            yield batch
            batch, numel = {}, 0
        batch[info], numel, kind = owners[info], numel + info.shape.numel(), (info.flat.grad.dtype, group)
    if batch:
        yield batch


def to_owners(batch: Owners, piece_of: Callable[[ParamInfo], Tensor]) -> dict[ParamInfo, Tensor]:
    """The whole tensors that this rank owns, in the dtype of their gradients."""
    if not batch:
        return {}
    flat = next(iter(batch)).flat
    group, like = flat.shard_group, torch.empty(0, dtype=flat.grad.dtype, device=flat.device)
    wholes = {info: like.new_empty(info.shape) for info, owner in batch.items() if owner == group.index}
    outgoing: list[list[Tensor]] = [[] for _ in range(group.size)]
    for info, owner in batch.items():
        outgoing[owner].append(piece_of(info))
    _exchange(group, like, outgoing, _by_rank(wholes, group.size))
    return wholes


def from_owners(batch: Owners, wholes: Mapping[ParamInfo, Tensor]) -> dict[ParamInfo, Tensor]:
    """This rank's piece of each parameter, given the `wholes` that it owns."""
    flat = next(iter(batch)).flat
    group, like = flat.shard_group, torch.empty(0, dtype=flat.grad.dtype, device=flat.device)
    pieces = {info: like.new_empty(info.piece.numel) for info in batch}
    incoming: list[list[Tensor]] = [[] for _ in range(group.size)]
    for info, owner in batch.items():
        incoming[owner].append(pieces[info])
    own = {info: wholes[info].contiguous() for info, owner in batch.items() if owner == group.index}
    _exchange(group, like, _by_rank(own, group.size), incoming)
    return pieces


def _by_rank(wholes: Mapping[ParamInfo, Tensor], ranks: int) -> list[list[Tensor]]:
    cuts = [cut(info, whole) for info, whole in wholes.items()]
    return [[pieces[rank] for pieces in cuts] for rank in range(ranks)]


def _exchange(group: Group, like: Tensor, outgoing: Sequence[list[Tensor]], incoming: Sequence[list[Tensor]]) -> None:
    """Send each rank its list of `outgoing` as one message, and fill `incoming` from the messages that arrive."""

    def messages(lists: Sequence[list[Tensor]]) -> list[Tensor]:
        sizes = (0 if rank == group.index else sum(map(len, parts)) for rank, parts in enumerate(lists))
        return [like.new_empty(size) for size in sizes]

    sent, received = messages(outgoing), messages(incoming)
    others = [rank for rank in range(group.size) if rank != group.index]
    for rank in others:
        _copy(_split_like(sent[rank], outgoing[rank]), outgoing[rank])
    wait = group.all_to_all(sent, received)
    _copy(incoming[group.index], outgoing[group.index])
    wait()
    for rank in others:
        _copy(incoming[rank], _split_like(received[rank], incoming[rank]))


def _split_like(message: Tensor, parts: list[Tensor]) -> Sequence[Tensor]:
    return message.split_with_sizes([len(part) for part in parts]) if parts else ()


def _copy(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if len(source):
            target.copy_(source)
