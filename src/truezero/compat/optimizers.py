"""The optimizers of `deepspeed.ops`, with DeepSpeed's signatures and defaults.

Only the constructors are ours. The engine recognises an optimizer by its `step`, and itself decides on fusing and on
where the state lives and in which dtype. `fp32_optimizer_states` counts only outside an engine, where
DeepSpeed's CPU optimizers keep fp32 state for 16-bit weights.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from truezero.errors import UsageError
from truezero.optim.lamb import Lamb
from truezero.optim.lion import Lion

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


Betas = tuple[float, float]


def _refuse(optimizer: object, setting: str, instead: str) -> None:
    raise UsageError(f"{type(optimizer).__name__}({setting}) is not supported. {instead}.")


class FusedAdam(torch.optim.Adam):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if not bias_correction:
            _refuse(self, "bias_correction=False", "Leave the argument out, or pass an optimizer class of your own")
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=adam_w_mode)


class DeepSpeedCPUAdam(WideState, FusedAdam):
    step = stepping_in_fp32(torch.optim.Adam.step)

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)
        self.fp32_optimizer_states = fp32_optimizer_states

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # Under `offload_optimizer` accelerate hands this class the groups of whatever optimizer the script made.
        of_another_torch_optimizer = "maximize" in param_group and "amsgrad" not in param_group
        if of_another_torch_optimizer or "clip_threshold" in param_group:
            raise UsageError(
                "The script's optimizer is not Adam, but accelerate replaces it by Adam because of `offload_optimizer`."
                ' Put "zero_force_ds_cpu_optimizer": false into the config: truezero can offload any optimizer.'
            )
        super().add_param_group(param_group)


class DeepSpeedCPUAdagrad(WideState, torch.optim.Adagrad):
    step = stepping_in_fp32(torch.optim.Adagrad.step)

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        if amsgrad:
            _refuse(self, "amsgrad=True", "Leave the argument out: Adagrad has no such variant")
        groups: list[Any] = list(model_params)
        # torch reads this from the constructor only, and accelerate passes it in the groups only.
        start = groups[0].get("initial_accumulator_value", 0.0) if groups and isinstance(groups[0], dict) else 0.0
        super().__init__(groups, lr, weight_decay=weight_decay, initial_accumulator_value=start, eps=eps)
        self.fp32_optimizer_states = fp32_optimizer_states


class FusedLion(Lion):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, lr, betas, weight_decay)


class DeepSpeedCPULion(WideState, Lion):
    step = stepping_in_fp32(Lion.step)

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, betas, weight_decay)
        self.fp32_optimizer_states = fp32_optimizer_states


class FusedLamb(Lamb):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if max_grad_norm:
            _refuse(self, "max_grad_norm=...", "Set `gradient_clipping` in the config")
        if amsgrad:
            _refuse(self, "amsgrad=True", "Leave the argument out: LAMB has no such variant")
        super().__init__(
            params,
            lr,
            bias_correction,
            betas,
            eps,
            eps_inside_sqrt,
            weight_decay,
            max_coeff=max_coeff,
            min_coeff=min_coeff,
        )
