"""torch's Muon for hidden matrices and Adam for all else, in one optimizer. It needs whole tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.optimizer import Optimizer, ParamsT

__all__ = ["Muon"]


class Muon(Optimizer):
    """Each group says with `use_muon` which of the two updates it gets. `muon_lr` and `adam_lr` override `lr`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        *,
        muon_lr: float | None = None,
        adam_lr: float | None = None,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
        adam_w_mode: bool = True,
    ) -> None:
        def first_given(*rates: float | None) -> float:
            return next(rate for rate in rates if rate is not None)

        defaults = {
            "use_muon": True,
            "muon_lr": first_given(muon_lr, lr, 0.02),
            "adam_lr": first_given(adam_lr, lr, 3e-4),
            "weight_decay": weight_decay,
            "momentum": momentum,
            "betas": betas,
            "eps": eps,
            "adam_w_mode": adam_w_mode,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        muon_lr, adam_lr = param_group.pop("muon_lr"), param_group.pop("adam_lr")
        param_group.setdefault("lr", muon_lr if param_group["use_muon"] else adam_lr)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None and param.numel():
                    update = _muon_update if group["use_muon"] and param.ndim >= 2 else _adam_update
                    update(param, param.grad, self.state[param], group)
        return loss


def _as_matrices(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Views of a contiguous tensor: a stack of experts is one matrix each, and a filter bank is one in all."""
    return tensor.unbind() if tensor.ndim == 3 else (tensor.view(len(tensor), -1),)


def _muon_update(param: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state["momentum_buffer"] = param.new_zeros(param.shape)
    weight = param.detach().contiguous()
    matrices = _as_matrices(weight)
    # torch offers the update only as an optimizer, so one is lent the state for a step.
    muon = torch.optim.Muon(matrices, lr=group["lr"], weight_decay=group["weight_decay"], momentum=group["momentum"])
    grads, momenta = _as_matrices(grad.contiguous()), _as_matrices(state["momentum_buffer"])
    for matrix, matrix_grad, momentum in zip(matrices, grads, momenta, strict=True):
        matrix.grad = matrix_grad
        muon.state[matrix]["momentum_buffer"] = momentum
    muon.step()
    if not param.is_contiguous():
        param.copy_(weight)


def _adam_update(param: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
    adam(
        params=[param],
        grads=[grad],
        exp_avgs=[state["exp_avg"]],
        exp_avg_sqs=[state["exp_avg_sq"]],
        max_exp_avg_sqs=[],
        state_steps=[state["step"]],
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        decoupled_weight_decay=group["adam_w_mode"],
        amsgrad=False,
        maximize=False,
    )
