"""Lion, which steps by the sign of the momentum. It is element-wise, so it can run on slices."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

__all__ = ["Lion"]


class Lion(Optimizer):
    """The defaults are DeepSpeed's; the paper's betas are (0.9, 0.99)."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            lr, (beta1, beta2) = float(group["lr"]), group["betas"]
            for param in group["params"]:
                if param.grad is None:
                    continue
                state = self.state[param]
                if not state:
                    state["exp_avg"] = torch.zeros_like(param)
                if group["weight_decay"]:
                    param.mul_(1 - lr * group["weight_decay"])
                param.sub_(state["exp_avg"].lerp(param.grad, 1 - beta1).sign_(), alpha=lr)
                state["exp_avg"].lerp_(param.grad, 1 - beta2)
        return loss
