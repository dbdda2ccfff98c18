"""Finds out whether an unknown optimizer still computes the same when each rank gives it only some parameters.

It does not if it clips by a global norm, say, or keeps its state in a list. Copies of it take a few steps on made-up
values, once with a sample of its parameters and once with each half of that sample. Twice, their step counters are
set far ahead, so that what begins after a warm-up or runs every so many steps shows too.
"""

import contextlib
import copy
import numbers
import random
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truezero.optim.wrapped import all_groups, family

# Of the gradients in successive steps, for parameters at even and at odd positions. They change, since Adam and its kin
# are blind to a constant factor. The last pair passes any threshold for clipping.
_SCALES = (*((scale, 1 / scale) for scale in (30.0, 0.01, 1.0, 300.0, 0.1, 100.0, 3.0, 0.03, 10.0, 1.0)), (1e6, 1e6))
# After which step the counters jump, and to what: two before a multiple of the usual periods, and exact in float32.
_JUMPS = {4: 1000 - 2, 7: 13_440_000 - 2}
# Of the made-up weights.
_WEIGHT_SIZE = 0.02
_LARGEST_SAMPLE = 1 << 25


@contextlib.contextmanager
def seeing_only(optimizer: Optimizer, params: Container[Tensor]) -> Iterator[None]:
    groups = [(group, group["params"]) for group in all_groups(optimizer)]
    for group, listed in groups:
        group["params"] = [param for param in listed if param in params]
    try:
        yield
    finally:
        for group, listed in groups:
            group["params"] = listed


def treats_tensors_alone(optimizer: Optimizer, device: torch.device) -> bool:
    sample, drawn = _sample(optimizer), (random.getstate(), np.random.get_state())
    try:
        (together, kept), (first, kept_first), (second, kept_second) = (
            _changes(optimizer, sample, range(start, len(sample), stride), device)
            for start, stride in ((0, 1), (0, 2), (1, 2))
        )
    except Exception:  # The trial cannot run, so take the safe mode, in which every rank has all parameters.
        return False
    finally:
        random.setstate(drawn[0])
        np.random.set_state(drawn[1])
    return (
        kept == kept_first == kept_second
        and any(change.any() for change in together)
        and all(
            (one + other - whole).norm() <= 1e-4 * whole.norm() + 1e-7 * _WEIGHT_SIZE * whole.numel() ** 0.5
            for whole, one, other in zip(together, first, second, strict=True)
        )
    )


def _sample(optimizer: Optimizer) -> list[Tensor]:
    """The two smallest parameters of each group and number of dimensions."""
    sample: list[Tensor] = []
    for group in optimizer.param_groups:
        by_dimensions = defaultdict(list)
        for param in sorted(group["params"], key=lambda param: param.numel()):
            if param.requires_grad and param.numel():
                by_dimensions[param.ndim].append(param)
        sample += [param for params in by_dimensions.values() for param in params[:2]]
    small = [param for param in sample if param.numel() <= _LARGEST_SAMPLE]
    return small if len(small) > 1 else sample


def _changes(
    optimizer: Optimizer, sample: Sequence[Tensor], given: range, device: torch.device
) -> tuple[list[Tensor], Any]:
    """How a copy of the optimizer moves each of the sample from one jump to the next, and what it then keeps outside
    the state of single parameters. Only those at the `given` positions have gradients.
    """

    def drawn(index: int, step: int) -> Tensor:
        generator = torch.Generator(device).manual_seed(100 * index + step)
        dtype = torch.promote_types(sample[index].dtype, torch.float32)
        return torch.randn(sample[index].shape, generator=generator, dtype=dtype, device=device)

    starts, changes = [drawn(index, 0) * _WEIGHT_SIZE for index in range(len(sample))], []
    stand_ins = [nn.Parameter(start.clone()) for start in starts]
    trial = copy_of(optimizer, dict(zip(sample, stand_ins, strict=True)))
    for group in all_groups(trial):
        if "lr" in group and group["lr"] == 0:  # The start of a warm-up.
            group["lr"] = 0.01
    devices = [] if device.type == "cpu" else [device]
    with (
        torch.random.fork_rng(devices, device_type=device.type),
        seeing_only(trial, {stand_ins[index] for index in given}),
        torch.no_grad(),
    ):
        if callable(getattr(trial, "train", None)):  # Schedule-free optimizers step only in this mode.
            trial.train()  # type: ignore[attr-defined]
        for step, scales in enumerate(_SCALES, start=1):
            for index in given:
                stand_ins[index].grad = drawn(index, step) * scales[index % 2]
            before = [(place, key, float(place[key])) for place, key in _counter_slots(trial)]
            trial.step()
            for place, key, count in before if step in _JUMPS else ():
                if key in place and place[key] == count + 1:
                    place[key] += _JUMPS[step] - int(count + 1)
            if step in (*_JUMPS, len(_SCALES) - 1, len(_SCALES)):  # Late steps may be tiny beside early ones.
                changes += [stand_in - start for stand_in, start in zip(stand_ins, starts, strict=True)]
                starts = [stand_in.detach().clone() for stand_in in stand_ins]
    return changes, _global_state(trial)


def _counter_slots(optimizer: Optimizer) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Each dict and key that may hold a step counter."""
    members = family(optimizer).values()
    states = [state for each in members for state in (each.state, *each.state.values()) if isinstance(state, dict)]
    for place in {id(place): place for place in (*map(vars, members), *all_groups(optimizer), *states)}.values():
        for key, value in place.items():
            if type(value) in (int, float) or (type(value) is Tensor and value.numel() == 1 and not value.is_complex()):
                yield place, key


def _global_state(optimizer: Optimizer) -> Any:
    groups = [{key: value for key, value in group.items() if key != "params"} for group in all_groups(optimizer)]
    return _comparable(groups), [
        (
            _comparable({key: value for key, value in each.state.items() if not isinstance(key, Tensor)}),
            _comparable({name: value for name, value in vars(each).items() if name not in ("state", "param_groups")}),
        )
        for each in family(optimizer).values()
    ]


def _comparable(value: Any, depth: int = 4) -> Any:
    if depth and isinstance(value, Mapping):
        return [(_comparable(key, 0), _comparable(item, depth - 1)) for key, item in value.items()]
    if depth and isinstance(value, list | tuple | set | deque):
        return [_comparable(item, depth - 1) for item in value]
    if type(value) is Tensor:
        return value.shape, repr(value.sum().item())
    return repr(value) if isinstance(value, numbers.Number | str | None) else type(value)


def copy_of(optimizer: Optimizer, stand_ins: Mapping[Tensor, Tensor]) -> Optimizer:
    """`deepcopy` alone would drop all attributes but torch's own three, and copy the whole model."""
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
        # A schedule wraps `step` on the instance, and hooks would report the trial as a real step.
        kept = {name: value for name, value in vars(original).items() if name != "step"}
        kept |= {name: type(value)() for name, value in kept.items() if name.endswith("_hooks")}
        vars(memo[id(original)]).update(copy.deepcopy(kept, memo))
    return memo[id(optimizer)]
