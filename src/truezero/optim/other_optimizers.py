"""Stops a script's second optimizer from stepping on gradients that the engine's step has just cleared."""

from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from truezero.errors import UsageError
from truezero.execution.runtime import info_of
from truezero.params.accumulation import GradAccumulation
from truezero.params.flat_param import ParamInfo


class ClearedGradients:
    """The parameters outside the engine's optimizer whose gradients the last step cleared.

    While there are any, a global step hook watches every optimizer. It must not keep the engine alive.
    """

    def __init__(self, accumulation: GradAccumulation) -> None:
        self._accumulation = accumulation
        self._infos: set[ParamInfo] = set()
        self._passes = 0
        self._hook: RemovableHandle | None = None

    def watch(self, infos: Iterable[ParamInfo]) -> None:
        self.close()
        self._infos, self._passes = set(infos), self._accumulation.passes
        if self._infos:
            self._hook = register_optimizer_step_pre_hook(self._check)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook, self._infos = None, set()

    def _check(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        if has_closure or self._accumulation.passes != self._passes:  # The gradients are those of a later pass.
            return
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if (info := info_of(param)) in self._infos and info and param.grad is None:
                raise UsageError(
                    f"{type(optimizer).__name__}.step() would not train {info.name}, because engine.step() has cleared "
                    "its gradient. Step this optimizer before engine.step(), or add its parameters to the engine's "
                    "optimizer."
                )
