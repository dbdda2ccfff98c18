"""DeepSpeed's five learning-rate schedules, with its signatures and its numbers. Call `step()` after each update."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from truezero.errors import ScheduleError
from truezero.log import warn_once

__all__ = ["VALID_LR_SCHEDULES", "LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]

VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]

PerGroup = float | Sequence[float]


class _Schedule(ABC):
    """A function of `last_batch_iteration`, which is -1 before the first `step()` and is the only state."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        self.last_batch_iteration = last_batch_iteration
        self._apply()

    @abstractmethod
    def get_lr(self) -> list[float]: ...

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def step(self, last_batch_iteration: int | None = None) -> None:
        following = self.last_batch_iteration + 1
        self.last_batch_iteration = following if last_batch_iteration is None else last_batch_iteration
        self._apply()

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: Mapping[str, Any]) -> None:
        self.step(sd["last_batch_iteration"])

    def _apply(self) -> None:
        # Not strict: a group that was added later keeps its own rate.
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr


def _per_group(optimizer: Optimizer, name: str, value: PerGroup) -> list[float]:
    groups = len(optimizer.param_groups)
    if not isinstance(value, Sequence):
        return [float(value)] * groups
    if len(value) != groups:
        raise ScheduleError(
            f"{name} has {len(value)} values for {groups} parameter group(s). Give one, or one for each."
        )
    return [float(item) for item in value]


def _current_rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _length(name: str, value: Any, *, may_be_zero: bool = False, may_be_endless: bool = False) -> int:
    with contextlib.suppress(TypeError):
        if (value >= 0 if may_be_zero else value > 0) and (may_be_endless or value < math.inf):
            return value
    wanted = "0 or a positive number" if may_be_zero else "a positive number of steps"
    raise ScheduleError(f"{name} is {value!r:.60}, but must be {wanted}.")


class _Warmup(_Schedule):
    def __init__(
        self, optimizer: Optimizer, steps: int, warmup_type: str, total_steps: int | None, last_batch_iteration: int
    ) -> None:
        if warmup_type not in ("log", "linear"):
            raise ScheduleError(f'warmup_type is {warmup_type!r}. Use "log" or "linear".')
        steps = _length("warmup_num_steps", steps, may_be_zero=True)
        if total_steps is not None and total_steps < steps:
            warn_once(f"total_num_steps is {total_steps}, so training ends within the {steps} steps of warm-up.")
        self.warmup_num_steps = max(2, steps)  # log(1) would divide by zero.
        self.warmup_type = warmup_type
        super().__init__(optimizer, last_batch_iteration)

    def _warmed(self) -> float:
        """How far the warm-up has come, from 0 to 1."""
        step = min(max(self.last_batch_iteration, 0), self.warmup_num_steps)
        if self.warmup_type == "linear":
            return step / self.warmup_num_steps
        return min(1.0, math.log(step + 1) / math.log(self.warmup_num_steps))


class WarmupLR(_Warmup):
    """Rises from `warmup_min_lr` to `warmup_max_lr` (by default the optimizer's own rate), and stays there."""

    total_num_steps: int | None = None

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        peak = _current_rates(optimizer) if warmup_max_lr is None else warmup_max_lr
        self.min_lrs = _per_group(optimizer, "warmup_min_lr", warmup_min_lr)
        self.max_lrs = _per_group(optimizer, "warmup_max_lr", peak)
        super().__init__(optimizer, warmup_num_steps, warmup_type, self.total_num_steps, last_batch_iteration)

    def get_lr(self) -> list[float]:
        height = self._height()
        return [low + (high - low) * height for low, high in zip(self.min_lrs, self.max_lrs, strict=True)]

    def _height(self) -> float:
        return self._warmed()


class WarmupDecayLR(WarmupLR):
    """Warms up, then falls in a straight line to `warmup_min_lr` at `total_num_steps`."""

    total_num_steps: int

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = _length("total_num_steps", total_num_steps)
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)

    def _height(self) -> float:
        if self.last_batch_iteration < self.warmup_num_steps:
            return self._warmed()
        remaining = max(0, self.total_num_steps - self.last_batch_iteration)
        return remaining / max(1, self.total_num_steps - self.warmup_num_steps)


class WarmupCosineLR(_Warmup):
    """Warms up to the optimizer's own rate, then follows half a cosine down to `cos_min_ratio` of it."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = _length("total_num_steps", total_num_steps, may_be_endless=True)
        self.warmup_min_ratio = warmup_min_ratio
        self.cos_min_ratio = cos_min_ratio
        self.org_lrs = _current_rates(optimizer)
        super().__init__(optimizer, warmup_num_steps, warmup_type, total_num_steps, last_batch_iteration)

    def get_lr(self) -> list[float]:
        ratio = self.get_lr_ratio()
        return [peak * ratio for peak in self.org_lrs]

    def get_lr_ratio(self) -> float:
        if self.last_batch_iteration < 0:
            return 0.0
        if self.last_batch_iteration < self.warmup_num_steps:
            return self.warmup_min_ratio + (1 - self.warmup_min_ratio) * self._warmed()
        decayed_steps = self.last_batch_iteration + 1 - self.warmup_num_steps
        progress = min(1.0, decayed_steps / max(1, self.total_num_steps - self.warmup_num_steps))
        return self.cos_min_ratio + (1 - self.cos_min_ratio) * (1 + math.cos(math.pi * progress)) / 2


class LRRangeTest(_Schedule):
    """Rises without end, to find the rate at which training diverges."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        self.min_lr = _per_group(optimizer, "lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size = _length("lr_range_test_step_size", lr_range_test_step_size)
        self.step_rate = lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        growth = 1 + self.step_rate * (math.floor(intervals) if self.staircase else intervals)
        return [lr * growth for lr in self.min_lr]


class OneCycle(_Schedule):
    """Goes up and down once while beta1 goes down and up, then decays. As in DeepSpeed, it sets beta2 to 0.99."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        self.min_lrs = _per_group(optimizer, "cycle_min_lr", cycle_min_lr)
        self.max_lrs = _per_group(optimizer, "cycle_max_lr", cycle_max_lr)
        self.min_moms = _per_group(optimizer, "cycle_min_mom", cycle_min_mom)
        self.max_moms = _per_group(optimizer, "cycle_max_mom", cycle_max_mom)
        self.steps_up = _length("cycle_first_step_size", cycle_first_step_size)
        self.steps_down = self.steps_up if cycle_second_step_size is None else cycle_second_step_size
        self.stairs_up = cycle_first_stair_count
        self.stairs_down = self.stairs_up if cycle_second_stair_count is None else cycle_second_stair_count
        self.decay_step_size, self.decay_lr_rate, self.decay_mom_rate = decay_step_size, decay_lr_rate, decay_mom_rate
        _length("cycle_second_step_size", self.steps_down, may_be_zero=True)
        _length("cycle_first_stair_count", self.stairs_up, may_be_zero=True)
        _length("cycle_second_stair_count", self.stairs_down, may_be_zero=True)
        _length("decay_step_size", decay_step_size, may_be_zero=True, may_be_endless=True)
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults and "use_muon" not in optimizer.defaults
        if cycle_momentum and not self.cycle_momentum:
            warn_once(
                f"OneCycle cycles only Adam's kind of momentum, and leaves that of {type(optimizer).__name__} alone."
            )
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        height, decay = self._height(), 1 + self.decay_lr_rate * self._decay_intervals()
        return [(low + (high - low) * height) / decay for low, high in zip(self.min_lrs, self.max_lrs, strict=True)]

    def get_mom(self) -> list[tuple[float, float]] | None:
        return self._betas(self._height()) if self.cycle_momentum else None

    def _betas(self, height: float) -> list[tuple[float, float]]:
        growth = 1 + self.decay_mom_rate * self._decay_intervals()
        ranges = zip(self.min_moms, self.max_moms, strict=True)
        return [((high - (high - low) * height) * growth, 0.99) for low, high in ranges]

    def _apply(self) -> None:
        super()._apply()
        # DeepSpeed's very first update has the lowest momentum, and the second nearly the highest.
        betas = self._betas(1.0 if self.last_batch_iteration < 0 else self._height()) if self.cycle_momentum else []
        for group, pair in zip(self.optimizer.param_groups, betas, strict=False):
            group["betas"] = pair

    def _height(self) -> float:
        step, cycle = self.last_batch_iteration + 1, self.steps_up + self.steps_down
        if step >= cycle:
            return 0.0
        if step <= self.steps_up:
            from_bottom, length, stairs = step, self.steps_up, self.stairs_up
        else:
            from_bottom, length, stairs = cycle - step, self.steps_down, self.stairs_down
        return from_bottom * stairs // length / stairs if stairs else from_bottom / length

    def _decay_intervals(self) -> float:
        steps = max(0, self.last_batch_iteration + 1 - self.steps_up - self.steps_down)
        return steps / self.decay_step_size if self.decay_step_size else 0.0
