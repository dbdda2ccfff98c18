"""One rank's share of the optimizer, in the layout of torch's `state_dict`."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any

from truezero import torch_private
from truezero.execution.runtime import info_of
from truezero.optim import checks, own_state
from truezero.optim.updates import SHARD_MARK, Members, Updater
from truezero.params.disk import DiskTensor


def pack(updater: Updater, members: Members) -> dict[str, Any]:
    checks.no_misfit([updater.state.absorb(members)])
    numbers, states = itertools.count(), {}
    groups: list[dict[str, Any]] = []
    for group in updater.optimizer.param_groups:
        groups.append(group | {"params": [next(numbers) for _ in group["params"]], SHARD_MARK: True})
        for param, number in zip(group["params"], groups[-1]["params"], strict=True):
            if (
                (info := info_of(param)) in members
                and info
                and (state := updater.state.extras(info) | info.state.values)
            ):
                states[number] = torch_private.map_instances(DiskTensor, lambda stored: stored.map().clone(), state)
    return {"state": states, "param_groups": groups, "own": own_state.collect(updater)}


def unpack(updater: Updater, members: Members, packed: Mapping[str, Any]) -> None:
    updater.state.forget()
    own_state.restore(updater, copy.deepcopy(packed.get("own", {})))
    for group, saved in zip(updater.optimizer.param_groups, packed["param_groups"], strict=True):
        group.update({key: value for key, value in saved.items() if key not in ("params", SHARD_MARK)})
        for param, number in zip(group["params"], saved["params"], strict=True):
            if (info := info_of(param)) in members and info and number in packed["state"]:
                updater.state.load(info, copy.deepcopy(packed["state"][number]))
