"""fp32 optimizer state for 16-bit weights outside an engine, as DeepSpeed's CPU optimizers keep it.

Inside an engine the optimizer gets fp32 masters, and this does nothing.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_NARROW = (torch.float16, torch.bfloat16)


class WideState(Optimizer):
    """A mixin for optimizers with fp32 state. List it first, and make `step` with `stepping_in_fp32`."""

    fp32_optimizer_states = True

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state in fp32. torch's own method rounds it to each parameter's dtype."""
        super().load_state_dict(state_dict)
        numbers = itertools.chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        params = itertools.chain.from_iterable(group["params"] for group in self.param_groups)
        for number, param in zip(numbers, params, strict=True):
            if self.fp32_optimizer_states and param.dtype in _NARROW:
                for key, saved in state_dict["state"].get(number, {}).items():
                    if isinstance(saved, Tensor) and key != "step":
                        self.state[param][key] = saved.to(param.device, torch.float32)


def stepping_in_fp32(step: Callable[..., Any]) -> Any:
    """`step`, run on fp32 copies of the 16-bit parameters."""
    while getattr(step, "hooked", False):  # torch wraps the result again, and the hooks must run only once.
        step = step.__wrapped__  # type: ignore[attr-defined]

    @functools.wraps(step)
    def wide_step(self: WideState, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        listed = [group["params"] for group in self.param_groups]
        narrow = [param for params in listed for param in params if param.dtype in _NARROW and param.grad is not None]
        copies = {param: _widened(param, self.state[param]) for param in narrow if self.fp32_optimizer_states}
        for group, params in zip(self.param_groups, listed, strict=True):
            group["params"] = [copies.get(param, param) for param in params]
        self.state.update({wide: self.state[param] for param, wide in copies.items()})
        try:
            step(self)
        finally:
            for group, params in zip(self.param_groups, listed, strict=True):
                group["params"] = params
            for param, wide in copies.items():
                self.state[param] = self.state.pop(wide)
        with torch.no_grad():
            for param, wide in copies.items():
                param.copy_(wide)
        return loss

    return wide_step


def _widened(param: Any, state: dict[str, Any]) -> Tensor:
    """An fp32 copy of a parameter with its gradient. Its state is widened in place, since Adagrad makes it early."""
    state.update({key: each.float() for key, each in state.items() if getattr(each, "dtype", None) in _NARROW})
    wide = param.detach().float()
    wide.grad = param.grad.float()
    return wide
