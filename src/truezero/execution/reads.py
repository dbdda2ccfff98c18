"""Puts together a tensor that is spread over the ranks, for a script that reads it."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from truezero.params.flat_param import ParamInfo
from truezero.params.pieces import assemble, whole_master
from truezero.params.storage import fetch


class Read(NamedTuple):
    """The detail of a `READ` request."""

    # Of the parameter in its flat.
    position: int
    what: Literal["grad", "master", "state"]
    # Of the optimizer's state.
    key: str = ""


def read_whole(info: ParamInfo, read: Read) -> Tensor | None:
    """All ranks call this in step. None if the ranks disagree on whether there is such state."""
    if read.what == "master":
        return whole_master(info)
    if read.what == "grad":
        whole = assemble(info, info.flat.grad.piece(info.index))
        return None if whole is None else whole.div_(info.flat.grad.divisor)
    spec, group = info.state.specs.get(read.key), info.flat.shard_group
    if len(set(info.flat.mesh.world.coordinator.all_gather_in_step(repr(spec)))) > 1 or spec is None:
        return None
    own = info.state.values.get(read.key)
    if spec.is_cut:
        return assemble(info, torch.empty(0, dtype=spec.dtype) if own is None else fetch(own))
    whole = torch.empty(spec.shape, dtype=spec.dtype, device=info.flat.device)
    if spec.holder == group.index:
        whole.copy_(fetch(own))  # type: ignore[arg-type]
    group.broadcast(whole, group.ranks[spec.holder])()
    return whole
