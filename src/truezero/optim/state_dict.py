"""The optimizer's `state_dict()` and `load_state_dict()`, in the form of one process.

The user's optimizer makes and reads that form itself, since its tables, `state` and `param_groups`, look as in one
process.
"""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truezero import torch_private
from truezero.core.runtime import info_of, runtime
from truezero.errors import ArgumentError
from truezero.optim import checks, own_state
from truezero.optim.state_proxy import OwnedElsewhere, copy_from_owner
from truezero.optim.updates import SHARD_MARK, Members, Updater
from truezero.optim.wrapped import family

LOADING = "loading the optimizer's state"


def with_all_objects(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    """A `state_dict` hook that fetches objects from their owners. Proxies need none: they fetch when saved."""
    return packed | {"state": torch_private.map_instances(OwnedElsewhere, copy_from_owner, packed["state"])}


def load_into_tables(updater: Updater, members: Members, packed: Mapping[str, Any]) -> None:
    """Run the optimizer's own `load_state_dict`. All ranks call this, and then cut the whole state into shares.

    If it fails on any rank, the state and the groups stay as they were on all.
    """
    optimizer = updater.optimizer
    before = [(each, each.state, each.param_groups) for each in family(optimizer).values()]
    try:
        with runtime.failing_together(LOADING):
            _load_as_fp32(optimizer, members, packed)
            checks.no_misfit([updater.state.misfit(members)])
    except BaseException:
        for each, state, groups in before:
            vars(each).update(
                {name: old for name, old in (("state", state), ("param_groups", groups)) if name in vars(each)}
            )
        raise
    for info, at in members.items():
        if optimizer.param_groups[at].get("capturable") or optimizer.param_groups[at].get("fused"):
            state = optimizer.state.get(info.param, {})  # type: ignore[arg-type]
            state.update({key: each.to(info.flat.grad.tier.device) for key, each in state.items() if _is_scalar(each)})


def _load_as_fp32(optimizer: Optimizer, members: Members, packed: Mapping[str, Any]) -> None:
    """Load the state while each parameter looks like an fp32 tensor on the host.

    torch casts state to its parameter's dtype and device, which would round it and fill the accelerator.
    """
    # torch does not copy counters, and the update changes them in place.
    packed = torch_private.map_instances(Tensor, lambda each: each.clone() if _is_scalar(each) else each, packed)
    with contextlib.ExitStack() as stack:
        for info in members:
            like = torch.zeros((), dtype=info.flat.grad.dtype, device="cpu").expand(info.shape)
            stack.enter_context(runtime.registry.unmanaged(info, like, None))
        try:
            optimizer.load_state_dict(dict(packed))
        except Exception as error:
            raise ArgumentError(f"{type(optimizer).__name__}.load_state_dict() raised {error!r}") from error


def _is_scalar(value: Any) -> bool:
    return type(value) is Tensor and value.ndim == 0


def load_share(updater: Updater, members: Members, packed: Mapping[str, Any]) -> None:
    """Load a file of release 0.1, whose `state_dict()` held one rank's share. All ranks call this."""
    groups, shares = updater.optimizer.param_groups, map(updater.share_of, members)
    with runtime.failing_together(LOADING):
        sizes = [[len(group["params"]) for group in each] for each in (groups, packed["param_groups"])]
        if sizes[0] != sizes[1] or packed.get("shard") != [[each.start, each.stop] if each else [] for each in shares]:
            raise ArgumentError(
                "This optimizer state is one rank's share, and was not saved by this rank with these settings and "
                "groups. Give each rank the file that it saved. For an optimizer class of your own, first call "
                "truezero.utils.declare_tensor_wise, so that its state is divided as it was then."
            )
        if fault := own_state.mismatch(updater, packed.get("own", {})):
            raise ArgumentError(f"{fault} Build the optimizer as it was saved.")
    updater.state.forget()
    own_state.restore(updater, copy.deepcopy(packed.get("own", {})))
    for group, saved in zip(groups, packed["param_groups"], strict=True):
        group.update({key: value for key, value in saved.items() if key not in ("params", SHARD_MARK)})
        for param, number in zip(group["params"], saved["params"], strict=True):
            if (info := info_of(param)) in members and info and number in packed["state"]:
                updater.state.load(info, copy.deepcopy(packed["state"][number]))


def is_share(packed: Mapping[str, Any]) -> bool:
    return any(SHARD_MARK in group for group in packed.get("param_groups", ()))
