"""LAMB: Adam's direction, rescaled for each tensor by the ratio of two norms. It needs whole tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

__all__ = ["Lamb"]


class Lamb(Optimizer):
    """Follows DeepSpeed's kernel, which corrects the bias in the step size and bounds the trust ratio."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        *,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "eps_inside_sqrt": eps_inside_sqrt,
            "weight_decay": weight_decay,
            "max_coeff": max_coeff,
            "min_coeff": min_coeff,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    _update(param, param.grad, self.state[param], group)
        return loss


def _update(param: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
    state["step"] += 1
    beta1, beta2 = group["betas"]
    mean = state["exp_avg"].lerp_(grad, 1 - beta1)
    square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    spread = square.add(group["eps"]).sqrt_() if group["eps_inside_sqrt"] else square.sqrt().add_(group["eps"])
    direction = mean.div(spread).add_(param, alpha=group["weight_decay"])

    param_norm, direction_norm = param.norm(), direction.norm()
    bounded = (param_norm / direction_norm).clamp(group["min_coeff"], group["max_coeff"])
    trust = torch.where((param_norm > 0) & (direction_norm > 0), bounded, 1.0)

    step_size = float(group["lr"])
    if group["bias_correction"]:
        step = float(state["step"])
        step_size *= math.sqrt(1 - beta2**step) / (1 - beta1**step)
    param.addcmul_(direction, trust, value=-step_size)
