"""What is known of an optimizer from the class whose `step` it runs."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truezero.optim.lamb import Lamb
from truezero.optim.lion import Lion
from truezero.optim.muon import Muon

ELEMENT_WISE: tuple[type[Optimizer], ...] = (
    *(torch.optim.Adadelta, torch.optim.Adagrad, torch.optim.Adam, torch.optim.Adamax, torch.optim.AdamW),
    *(torch.optim.ASGD, torch.optim.NAdam, torch.optim.RAdam, torch.optim.RMSprop, torch.optim.Rprop),
    *(torch.optim.SGD, Lion),
)
# These need whole tensors, but treat each alone.
TENSOR_WISE: tuple[type[Optimizer], ...] = (Lamb, Muon, torch.optim.Adafactor, torch.optim.Muon)
KNOWN_WHOLE = (*TENSOR_WISE, torch.optim.SparseAdam)
# State of those optimizers that is one number for the whole parameter, which matters where that is a scalar too.
COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
# The state of the element-wise ones that has a value for each element. Scripts keep things of their own beside it.
MOMENTS = frozenset(
    {
        *("acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq", "momentum_buffer"),
        *("prev", "square_avg", "step_size", "sum"),
    }
)


def is_patched(optimizer: Optimizer) -> bool:
    """Whether `step` was replaced on the instance, other than by the wrapper with which torch's schedules count."""
    step = vars(optimizer).get("step")
    inner = getattr(step, "__func__", None) or getattr(step, "__wrapped__", None)
    return step is not None and inner is not type(optimizer).step


def steps_like(optimizer: Optimizer, kinds: Iterable[type[Optimizer]]) -> bool:
    """A subclass counts as long as it does not override `step`."""
    step = inspect.unwrap(type(optimizer).step)
    return not is_patched(optimizer) and any(step is inspect.unwrap(kind.step) for kind in kinds)


def state_copies(optimizer: Optimizer, group: Mapping[str, Any]) -> int:
    """How many tensors of a parameter's size the optimizer keeps for one in `group`. 0 for an unknown optimizer."""
    kind = next((kind for kind in ELEMENT_WISE + TENSOR_WISE if steps_like(optimizer, [kind])), None)
    if kind is None:
        return 0
    sample = torch.ones(2, 3, dtype=torch.float32, device="cpu")
    sample.grad = torch.ones_like(sample)
    on_host = {"params": [sample], "lr": 0.0, "fused": None, "foreach": None, "capturable": False}
    trial = kind([{key: value for key, value in group.items() if key != "param_names"} | on_host])  # type: ignore[call-arg]
    trial.step()
    return sum(isinstance(value, Tensor) and value.shape == sample.shape for value in trial.state[sample].values())
