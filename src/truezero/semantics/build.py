"""Moves parameters into a flat, from ordinary tensors or from the flats that they were in."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.flat_param import FlatContext, FlatParam, ParamInfo
from truezero.core.gather_scheduler import GatherScheduler
from truezero.core.pieces import whole_master
from truezero.core.runtime import info_of, runtime
from truezero.core.sharded_parameter import ShardedParameter
from truezero.core.storage import Storage, StorageTier
from truezero.distributed.group import Group
from truezero.distributed.mesh import Mesh
from truezero.plan.layout import Layout
from truezero.plan.placement import TierSpec
from truezero.plan.shard_plan import FlatPlan
from truezero.semantics.writes import WriteTracker

_BROADCAST_NUMEL = 1 << 26


def open_context(mesh: Mesh, tiers: Iterable[TierSpec], sharded_mixin: type[ShardedParameter]) -> FlatContext:
    """All ranks call this and the next two."""
    with runtime.failing_together("opening the offload folders"):
        storage = Storage(mesh.world.device, tiers)
    return FlatContext(mesh, storage, sharded_mixin, runtime.registry.bound_views, WriteTracker)


def reserve_disk(storage: Storage, wanted: Iterable[tuple[StorageTier | None, int]]) -> None:
    """Claim room for tensors, each given by its tier and its bytes."""
    if storage.disks:
        wanted = list(wanted)
        with runtime.failing_together("claiming room in the offload folders"):
            for disk in storage.disks:
                disk.reserve([nbytes for tier, nbytes in wanted if tier is disk])


def check_disk(storage: Storage) -> None:
    """Raise on all ranks if any has found its disk full since the last call."""
    if storage.disks:
        with runtime.failing_together("checking the offload folders"):
            for disk in storage.disks:
                disk.check_room()


def build_flat(
    plan: FlatPlan,
    params: Sequence[nn.Parameter],
    context: FlatContext,
    scheduler: GatherScheduler,
    sources: Sequence[Tensor] | None = None,
) -> FlatParam:
    """All ranks call this in step. The values are rank 0's, from `sources` or else from the parameters."""
    with torch_private.unobserved():
        read = _read_whole if plan.placement.persistent else _read_shard
        values = read(plan, params if sources is None else sources, context.mesh)
        # A graph that saved a parameter in its old place must not be used again.
        torch.autograd.graph.increment_version(params)
        flat = FlatParam(next(runtime.executor.flat_numbers), plan, params, values, context)
    if not plan.placement.persistent:
        runtime.schedulers[flat] = scheduler
    runtime.executor.add_flat(flat)
    runtime.registry.add(flat)
    return flat


def _read_whole(plan: FlatPlan, sources: Sequence[Tensor], mesh: Mesh) -> Tensor:
    layout = plan.layout(mesh.shape)
    whole = torch.zeros(layout.numel, dtype=plan.placement.master_dtype, device=mesh.world.device)
    for index, source in enumerate(sources):
        if (info := info_of(source)) or mesh.world.rank == 0:
            whole[layout.span(index)].view(source.shape).copy_(whole_master(info) if info else source)
    if not all(map(info_of, sources)):
        mesh.all_ranks.broadcast(whole, 0)()
    return whole


def _read_shard(plan: FlatPlan, sources: Sequence[Tensor], mesh: Mesh) -> Tensor:
    """One parameter at a time, so that no rank needs room for a second copy of them all."""
    layout, group = plan.layout(mesh.shape), mesh.group(plan.placement.shard_axes)
    shard = torch.zeros(layout.shard_numel, dtype=plan.placement.master_dtype, device=mesh.world.device)
    for index, source in enumerate(sources):
        piece = layout.piece(index, group.index)
        own = shard[piece.in_shard]
        if info := info_of(source):
            own.copy_(whole_master(info).view(-1)[piece.in_tensor])
        else:
            _scatter_from_rank_0(source, layout, index, own, group)
    if not all(map(info_of, sources)):
        replicas = mesh.group(plan.placement.replica_axes, "reduce")
        replicas.broadcast(shard, replicas.ranks[0])()
    return shard


def piece_from_rank_0(info: ParamInfo, values: Tensor) -> Tensor:
    """This rank's piece of rank 0's `values`, in the masters' dtype. The other ranks' give only the size."""
    flat = info.flat
    own = torch.empty(info.piece.numel, dtype=flat.master.dtype, device=flat.device)
    _scatter_from_rank_0(values, flat.layout, info.index, own, flat.shard_group)
    if own.numel():
        flat.replica_group.broadcast(own, flat.replica_group.ranks[0])()
    return own


def _scatter_from_rank_0(source: Tensor, layout: Layout, index: int, own: Tensor, group: Group) -> None:
    """In rank 0's group, fill `own` with this rank's piece of rank 0's `source`, the parameter at `index`."""
    if 0 not in group.ranks:
        return
    spans = [layout.piece(index, peer).in_tensor for peer in range(group.size)]
    is_source, nothing = group.index == 0, [own[:0]] * group.size
    if is_source:
        whole = source.detach().to(own.device, own.dtype).contiguous().view(-1)
        own.copy_(whole[spans[0]])
    if group.has_cheap_pairs:
        outgoing, incoming = ([whole[span] for span in spans], nothing) if is_source else (nothing, [own, *nothing[1:]])
        group.all_to_all(outgoing, incoming)()
        return
    # A broadcast takes as long, since rank 0's link bounds both.
    mine = spans[group.index]
    for start in range(0, source.numel(), _BROADCAST_NUMEL):
        stop = min(start + _BROADCAST_NUMEL, source.numel())
        chunk = whole[start:stop] if is_source else own.new_empty(stop - start)
        group.broadcast(chunk, 0)()
        if not is_source and (first := max(start, mine.start)) < (last := min(stop, mine.stop)):
            own[first - mine.start : last - mine.start] = chunk[first - start : last - start]
