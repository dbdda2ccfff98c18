"""Optimizers of the kinds that users write."""

import torch
from torch.optim import Optimizer

from truezero.utils import declare_tensor_wise


@declare_tensor_wise
class RowWise(Optimizer):
    """Needs whole tensors, and counts its calls in an attribute that its own `state_dict` saves."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.02})
        self.calls = 0

    def size(self, params):
        return self.param_groups[0]["lr"] / self.calls

    @torch.no_grad()
    def step(self):
        self.calls += 1
        params = [param for group in self.param_groups for param in group["params"] if param.grad is not None]
        size = self.size(params)
        for param in params:
            momentum = self.state[param].setdefault("momentum", torch.zeros_like(param)).mul_(0.9).add_(param.grad)
            param.sub_(size * momentum / (momentum.norm(dim=-1, keepdim=True) + 0.1))

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.calls = state["calls"]


class GlobalNorm(RowWise):
    def size(self, params):
        return super().size(params) / (1 + sum(param.grad.square().sum().item() for param in params))


@declare_tensor_wise
class Lookahead(Optimizer):
    """Wraps another optimizer, whose groups it shares."""

    def __init__(self, params, inner=lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.5)):
        self.inner = inner(params)
        super().__init__(self.inner.param_groups, self.inner.defaults)

    @torch.no_grad()
    def step(self):
        used = [param for param in self.param_groups[0]["params"] if param.grad is not None]
        slow = [self.state[param].setdefault("slow", param.clone()) for param in used]
        self.inner.step()
        for param, anchor in zip(used, slow, strict=True):
            param.copy_(anchor.lerp_(param, 0.5))

    def state_dict(self):
        return {"outer": super().state_dict(), "inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["outer"])
        self.inner.load_state_dict(state["inner"])
        self.param_groups = self.inner.param_groups
