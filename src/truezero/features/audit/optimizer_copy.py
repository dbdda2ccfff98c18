"""Copies an optimizer onto stand-ins for some of its parameters."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truezero.optim.wrapped import all_groups, family


def copy_of(optimizer: Optimizer, stand_ins: Mapping[Tensor, Tensor]) -> Optimizer:
    """A copy of `optimizer` that steps `stand_ins` in place of the parameters that they are keyed by.

    `deepcopy` alone would drop all attributes but torch's own three, and copy the whole model.
    """
    memo: dict[int, Any] = {}
    for param in (param for group in all_groups(optimizer) for param in group["params"]):
        memo[id(param)] = stand_ins[param] if param in stand_ins else nn.Parameter(torch.empty(0))
        vars(memo[id(param)]).update(vars(param))  # Marks that the optimizer may look for.
    originals = list(family(optimizer).values())
    memo |= {id(original): object.__new__(type(original)) for original in originals}
    for original in originals:
        state = {key: value for key, value in original.state.items() if key in stand_ins or not isinstance(key, Tensor)}
        memo.setdefault(id(original.state), defaultdict(dict, copy.deepcopy(state, memo)))
        for value in vars(original).values():
            for param in value.parameters() if isinstance(value, nn.Module) else ():
                memo.setdefault(id(param), nn.Parameter(torch.empty(0)))
    for original in originals:
        # A schedule wraps `step` on the instance, and hooks would report the copy's step as a real step.
        kept = {name: value for name, value in vars(original).items() if name != "step"}
        kept |= {name: type(value)() for name, value in kept.items() if name.endswith("_hooks")}
        vars(memo[id(original)]).update(copy.deepcopy(kept, memo))
    return memo[id(optimizer)]
