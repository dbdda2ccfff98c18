"""Puts together a tensor that is spread over the ranks, for a script that reads it."""

import io
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from truezero.core.flat_param import ParamInfo
from truezero.core.pieces import assemble, whole_master
from truezero.core.storage import fetch


class Read(NamedTuple):
    """The detail of a `READ` request."""

    # The parameter's index in its flat.
    position: int
    # An "object" is optimizer state that is no plain tensor. It comes as the bytes of `torch.save`.
    what: Literal["grad", "master", "state", "object"]
    # The key in the optimizer's state.
    key: str = ""


def read_whole(info: ParamInfo, read: Read) -> Tensor | None:
    """All ranks call this in step. None if the ranks disagree on whether there is such state."""
    if read.what == "master":
        return whole_master(info)
    if read.what == "grad":
        whole = assemble(info, info.flat.grad.piece(info.index))
        return None if whole is None else whole.div_(info.flat.grad.divisor)
    if read.what == "object":
        return _pickled_state(info, read.key)
    spec, group = info.state.specs.get(read.key), info.flat.shard_group
    if len(set(info.flat.mesh.world.coordinator.all_gather_in_step(repr(spec)))) > 1 or spec is None:
        return None
    own = info.state.values.get(read.key)
    if spec.is_cut:
        return assemble(info, torch.empty(0, dtype=spec.dtype) if own is None else fetch(own))
    whole = torch.empty(spec.shape, dtype=spec.dtype, device=info.flat.device)
    if spec.owner == group.index:
        whole.copy_(fetch(own))  # type: ignore[arg-type]
    group.broadcast(whole, group.ranks[spec.owner])()
    return whole


def _pickled_state(info: ParamInfo, key: str) -> Tensor | None:
    """The bytes of an object in the optimizer's state. Empty if it cannot be pickled, None if no rank has it."""
    mesh, stream = info.flat.mesh, io.BytesIO()
    has_it = key in info.state.values and info.flat.replica_group.index == 0
    if has_it:
        try:
            torch.save(info.state.values[key], stream)
        except Exception:  # An error here would end the job, so the rank that reads raises one.
            stream = io.BytesIO()
    sizes = mesh.world.coordinator.all_gather_in_step(stream.tell() if has_it else None)
    owner = next((rank for rank, size in enumerate(sizes) if size is not None), None)
    if owner is None:
        return None
    pickled = torch.empty(sizes[owner], dtype=torch.uint8, device=info.flat.device)
    if len(pickled):
        if owner == mesh.world.rank:
            pickled.copy_(torch.frombuffer(stream.getbuffer(), dtype=torch.uint8))
        mesh.all_ranks.broadcast(pickled, owner)()
    return pickled
