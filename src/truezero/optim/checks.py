"""What must be alike on all ranks before an update. Each check is given every rank's report, and raises on all."""

import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import xxhash
from torch import Tensor
from torch.optim import Optimizer

from truezero.core.grad_edits import EditSummary
from truezero.core.runtime import runtime
from truezero.errors import UsageError
from truezero.optim.updates import Members
from truezero.optim.wrapped import all_groups

# The tolerance, as a share of a gradient's size. Cards of different kinds may round the same edit differently.
_ROUNDING = 1e-5


def digest(members: Members) -> int:
    return hash(tuple((info.order, group) for info, group in members.items()))


def same_members(members: Members, digests: Sequence[int]) -> None:
    if other := next((rank for rank, found in enumerate(digests) if found != digests[0]), None):
        everyone = runtime.all_gather_object(
            "comparing the optimizers", {info.name: at for info, at in members.items()}
        )
        name = min(everyone[0].items() ^ everyone[other].items())[0]
        first, second = (f"group {everyone[r][name]}" if name in everyone[r] else "no group" for r in (0, other))
        raise UsageError(
            f"The optimizer has {name} in {first} on rank 0, and in {second} on rank {other}. "
            "Give it the same groups of parameters, in the same order of groups, on every rank."
        )


def settings_of(optimizer: Optimizer) -> list[dict[str, str]]:
    """Each group's settings as text that is equal where they are."""
    return [
        {key: _text(value) for key, value in group.items() if key not in ("params", "param_names")}
        for group in all_groups(optimizer)
    ]


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_text, value))})"
    if type(value) is Tensor and value.numel() == 1:
        value = value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return repr(float(value))
    return repr(value) if isinstance(value, bool | str | None) else type(value).__name__


def settings_digest(settings: list[dict[str, str]]) -> int:
    return xxhash.xxh3_64_intdigest(repr([sorted(group.items()) for group in settings]).encode())


def same_settings(settings: list[dict[str, str]], digests: Sequence[int]) -> None:
    if other := next((rank for rank, found in enumerate(digests) if found != digests[0]), None):
        mine = settings if runtime.world.rank in (0, other) else None
        everyone = runtime.all_gather_object("comparing the optimizers", mine)
        pairs: Iterator[Any] = enumerate(itertools.zip_longest(everyone[0], everyone[other], fillvalue={}))
        differences = (
            f"{key} of group {at} is {first.get(key)} on rank 0, and {second.get(key)} on rank {other}"
            for at, (first, second) in pairs
            for key in first | second
            if first.get(key) != second.get(key)
        )
        raise UsageError(
            f"The step was not taken, because the optimizer's {next(differences, 'groups differ between ranks')}. "
            "Give every rank the same settings. A schedule that reads a metric needs its mean over the ranks."
        )


def _differences(everyone: Sequence[Mapping[str, EditSummary]]) -> Iterator[tuple[str, bool]]:
    """What was edited differently, each with whether it was only to other values."""
    for name in dict.fromkeys(name for edits in everyone for name in edits):
        first, *others = (edits.get(name, EditSummary(0, 0.0, 0.0)) for edits in everyone)
        if any(other.weight != first.weight for other in others):
            yield name, False
        elif not all(_within_rounding(first, other) for other in others):
            yield name, True


def _within_rounding(first: EditSummary, other: EditSummary) -> bool:
    """Noise moves a sum of n values by about its L2 norm, so a bound from the L1 norm would miss it in large ones."""
    gap, gap_in_squares = abs(other.total - first.total), abs(other.squares - first.squares)
    return gap <= _ROUNDING * (first.squares**0.5 + abs(first.total)) and gap_in_squares <= _ROUNDING * first.squares


def same_edits(everyone: Sequence[Mapping[str, EditSummary]]) -> None:
    for name, only_in_values in _differences(everyone):
        if only_in_values:
            raise UsageError(
                f"The gradients in {name} were changed in place, to different values on different ranks, so the step "
                "was not taken and its gradients were dropped. Make the same change on all ranks, or assign this "
                "rank's own, as in `p.grad = p.grad + mine`, which takes their mean."
            )
        raise UsageError(
            f"The gradients in {name} were cleared or changed on some ranks only, after they had been summed, so the "
            "step was not taken and its gradients were dropped. Call zero_grad() on all ranks or on none, and clip "
            "with gradient_clipping in the config."
        )


def same_state_edits(everyone: Sequence[Mapping[str, EditSummary]]) -> None:
    for name, _ in _differences(everyone):
        raise UsageError(
            f"The optimizer's state of {name} was changed on some ranks only, or to different values. "
            "Make the same change on all ranks. To go on now, load a checkpoint."
        )


def no_misfit(misfits: Sequence[str | None]) -> None:
    if misfit := next(filter(None, misfits), None):
        raise UsageError(
            f"The optimizer's {misfit} does not fit the parameter. Set it to a tensor of the "
            "parameter's shape. To resume, use the engine's save_checkpoint and load_checkpoint."
        )
