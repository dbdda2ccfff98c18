"""Stops a script's second optimizer from stepping without gradients that the engine's step has cleared.

The engine's step clears every gradient, whereas one process keeps those of other parameters until the script clears
them. That makes no difference if their optimizer has stepped in that update, or the script clears them before it does.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from truezero import torch_private
from truezero.core.flat_param import ParamInfo
from truezero.core.runtime import info_of, runtime
from truezero.core.step_state import StepState
from truezero.errors import UsageError
from truezero.optim.updates import Members
from truezero.semantics.patching import patched


class ClearedGradients:
    """Follows the gradients of the parameters outside the engine's optimizer.

    Once one of those is trainable, a global step hook watches every optimizer. It must not keep the engine alive.
    """

    def __init__(self, step_state: StepState, infos: Iterable[ParamInfo]) -> None:
        self._step_state, self._infos = step_state, [info for info in infos if info.flat.takes_grads]
        # The engine's optimizer as last seen, and the parameters that are not in it, frozen or not.
        self._members: Members = {}
        self._others = self._infos
        self._watching: contextlib.ExitStack | None = None
        self._outside: set[ParamInfo] = set()
        # The parameters whose gradients the last update cleared, and those that an optimizer has stepped since.
        self._cleared: set[ParamInfo] = set()
        self._stepped: set[ParamInfo] = set()
        self._passes = 0

    def watch(self, members: Members, cleared: Iterable[ParamInfo] = ()) -> None:
        """Call this at the start, and after each update with the gradients outside `members` that it `cleared`."""
        self._cleared, self._passes = set(cleared), self._step_state.passes
        for info in (self._cleared & self._outside) - self._stepped:
            runtime.grad_edits[info.flat].lost.add(info.index)
        if members != self._members:
            self._members, self._others = members, [info for info in self._infos if info not in members]
        with torch_private.subclasses_off():
            self._outside = {info for info in self._others if getattr(info.param, "requires_grad", False)}
        self._stepped = set()
        if (self._outside or self._cleared) and self._watching is None:
            self._watching = stack = contextlib.ExitStack()
            stack.enter_context(register_optimizer_step_pre_hook(self._check))
            # These pass over a `.grad` that is None, so nothing else shows that the script has called them.
            stack.enter_context(patched(Optimizer, "zero_grad", _noting_clears(Optimizer.zero_grad)))
            stack.enter_context(patched(nn.Module, "zero_grad", _noting_clears(nn.Module.zero_grad)))

    def leave_out(self, members: Callable[[], Members]) -> None:
        """Call this before an update, since the script may have added parameters to the engine's optimizer."""
        if self._watching:
            self._outside.difference_update(members())
            self._cleared = set()

    def close(self) -> None:
        if self._watching:
            self._watching.close()

    def _check(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        infos = [info for info in _infos_of(optimizer) if info in self._outside or info in self._cleared]
        self._stepped.update(infos)
        if any(map(callable, (*args[1:], *kwargs.values()))):  # A closure makes its own gradients.
            return
        has_new_gradients = self._step_state.passes != self._passes
        for info in infos:
            is_gone = info in self._cleared and not has_new_gradients and getattr(info.param, "grad", None) is None
            if is_gone or info.index in runtime.grad_edits[info.flat].lost:
                raise UsageError(
                    f"{type(optimizer).__name__}.step() would not train {info.name} on all of its gradients, because "
                    "engine.step() has cleared some. Step this optimizer before engine.step() in every update, or add "
                    "its parameters to the engine's optimizer. If they are not meant to count, call its zero_grad()."
                )


def note_cleared(owner: Optimizer | nn.Module) -> None:
    """The script has cleared the gradients of `owner`, so one process would not have the earlier ones either."""
    for info in _infos_of(owner):
        if edits := runtime.grad_edits.get(info.flat):
            edits.lost.discard(info.index)


def _infos_of(owner: Optimizer | nn.Module) -> Iterable[ParamInfo]:
    params: Iterable[Tensor] = (
        owner.parameters()
        if isinstance(owner, nn.Module)
        else (param for group in owner.param_groups for param in group["params"])
    )
    return filter(None, map(info_of, params))


def _noting_clears(plain: Callable[..., None]) -> Callable[..., None]:
    @torch_private.never_compiled
    @functools.wraps(plain)
    def zero_grad(owner: Any, *args: Any, **kwargs: Any) -> None:
        plain(owner, *args, **kwargs)
        note_cleared(owner)

    return zero_grad
