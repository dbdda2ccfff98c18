"""Finds out whether an unknown optimizer still computes the same when each rank gives it only some parameters.

It does not if it clips by a global norm, say, or keeps its state in a list. Copies of it take a few steps on made-up
values, once with a sample of its parameters and once with each half of that sample.
"""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

# Of the gradients in successive steps. They change, since Adam and its kin are blind to a constant factor.
_SCALES = (30.0, 0.01, 1.0, 300.0)
_LARGEST_SAMPLE = 1 << 25


@contextlib.contextmanager
def seeing_only(optimizer: Optimizer, params: Container[Tensor]) -> Iterator[None]:
    groups = [(group, group["params"]) for group in optimizer.param_groups]
    for group, listed in groups:
        group["params"] = [param for param in listed if param in params]
    try:
        yield
    finally:
        for group, listed in groups:
            group["params"] = listed


def treats_tensors_alone(optimizer: Optimizer, device: torch.device) -> bool:
    sample = _sample(optimizer)
    try:
        together = _changes(optimizer, sample, range(len(sample)), device)
        first, second = (_changes(optimizer, sample, range(start, len(sample), 2), device) for start in (0, 1))
    except Exception:  # Whatever it needs, it gets by seeing all parameters as they are.
        return False
    return any(change.any() for change in together) and all(
        (one + other - whole).norm() <= 1e-4 * whole.norm()
        for whole, one, other in zip(together, first, second, strict=True)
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


def _changes(optimizer: Optimizer, sample: Sequence[Tensor], given: range, device: torch.device) -> list[Tensor]:
    """How a copy of the optimizer moves each of the sample, if those at the `given` positions have gradients."""

    def drawn(index: int, step: int) -> Tensor:
        generator = torch.Generator(device).manual_seed(100 * index + step)
        dtype = torch.promote_types(sample[index].dtype, torch.float32)
        return torch.randn(sample[index].shape, generator=generator, dtype=dtype, device=device)

    doubles = [nn.Parameter(drawn(index, 0) / 50) for index in range(len(sample))]
    trial = _copy_of(optimizer, dict(zip(sample, doubles, strict=True)))
    for group in trial.param_groups:
        if "lr" in group and group["lr"] == 0:  # The start of a warm-up.
            group["lr"] = 0.01
    devices = [] if device.type == "cpu" else [device]
    with (
        torch.random.fork_rng(devices, device_type=device.type),
        seeing_only(trial, {doubles[index] for index in given}),
        torch.no_grad(),
    ):
        for step, scale in enumerate(_SCALES, start=1):
            for index in given:
                doubles[index].grad = drawn(index, step) * scale ** (-1) ** index
            trial.step()
    return [double.detach() - drawn(index, 0) / 50 for index, double in enumerate(doubles)]


def _copy_of(optimizer: Optimizer, doubles: Mapping[Tensor, Tensor]) -> Optimizer:
    """`deepcopy` alone would drop all attributes but torch's own three, and copy the whole model."""
    memo: dict[int, Any] = {}
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        memo[id(param)] = doubles[param] if param in doubles else nn.Parameter(torch.empty(0))
        vars(memo[id(param)]).update(vars(param))  # Marks that the optimizer may look for.
    originals = list(_with_inner_ones(optimizer, set()))
    memo |= {id(original): object.__new__(type(original)) for original in originals}
    for original in originals:
        state = {key: value for key, value in original.state.items() if key in doubles or not isinstance(key, Tensor)}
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


def _with_inner_ones(value: Any, seen: set[int]) -> Iterator[Optimizer]:
    if isinstance(value, Optimizer) and id(value) not in seen:
        seen.add(id(value))
        yield value
        for attribute in vars(value).values():
            for inner in attribute if isinstance(attribute, list | tuple) else [attribute]:
                yield from _with_inner_ones(inner, seen)
