"""Which optimizers may be divided among the ranks, and how.

An element-wise optimizer runs on flat pieces. A tensor-wise one needs whole tensors but treats each alone, so each rank
runs it on some of the parameters. Any other may couple its tensors, and runs on all of them on every rank.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from truezero.errors import ArgumentError
from truezero.optim.lamb import Lamb
from truezero.optim.lion import Lion
from truezero.optim.muon import Muon
from truezero.optim.wrapped import family

_Class = TypeVar("_Class", bound=type[Optimizer])

ELEMENT_WISE: tuple[type[Optimizer], ...] = (
    *(torch.optim.Adadelta, torch.optim.Adagrad, torch.optim.Adam, torch.optim.Adamax, torch.optim.AdamW),
    *(torch.optim.ASGD, torch.optim.NAdam, torch.optim.RAdam, torch.optim.RMSprop, torch.optim.Rprop),
    *(torch.optim.SGD, Lion),
)
TENSOR_WISE: tuple[type[Optimizer], ...] = (Lamb, Muon, torch.optim.Adafactor, torch.optim.Muon)
# These keep nothing outside each parameter's state, so one update may call `step` several times.
KNOWN_WHOLE = (*TENSOR_WISE, torch.optim.SparseAdam)
# The tensor-wise classes of other packages, by package and name, so that none of them has to be imported.
_TENSOR_WISE_ELSEWHERE = {
    "bitsandbytes": {"Optimizer8bit"},
    "galore_torch": {"Adafactor", "AdamW", "AdamW8bit"},
    "schedulefree": {"AdamWScheduleFree", "RAdamScheduleFree", "SGDScheduleFree"},
    "torchao": {"_AdamBase"},
    "transformers": {"Adafactor"},
}
# The class attribute that `declare_tensor_wise` sets.
_DECLARED = "_truezero_tensor_wise"
# A subclass may override these, and still make the update of its base class.
_NO_PART_OF_THE_UPDATE = frozenset({"add_param_group", "load_state_dict", "state_dict", "zero_grad"})
# State of those optimizers that is one number for the whole parameter, which matters where that is a scalar too.
COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
# The state of the element-wise ones that has a value for each element. Scripts keep things of their own beside it.
MOMENTS = frozenset(
    {
        *("acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq", "momentum_buffer"),
        *("prev", "square_avg", "step_size", "sum"),
    }
)


def declare_tensor_wise(optimizer_class: _Class) -> _Class:
    """Promise that an optimizer class updates each parameter from only its own gradient and `state`.

    The engine then divides the parameters and their state among the ranks. Call it before `initialize`, or use it as a
    decorator. It does not cover subclasses.
    """
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise ArgumentError(
            f"declare_tensor_wise() was given a {type(optimizer_class).__name__}. Pass the optimizer's class, which "
            "must be a subclass of torch.optim.Optimizer."
        )
    setattr(optimizer_class, _DECLARED, True)
    return optimizer_class


def is_tensor_wise(optimizer: Optimizer) -> bool:
    """Whether the optimizer, and each that it wraps, is known or declared to treat every parameter alone."""

    def is_listed(kind: type) -> bool:
        return kind.__name__ in _TENSOR_WISE_ELSEWHERE.get(_package(kind.__module__), ())

    return all(
        steps_like(each, [*ELEMENT_WISE, *KNOWN_WHOLE, *filter(is_listed, type(each).__mro__)])
        or (_DECLARED in vars(type(each)) and not is_patched(each))
        for each in family(optimizer).values()
    )


def is_patched(optimizer: Optimizer) -> bool:
    """Whether `step` was replaced on the instance, other than by the wrapper with which torch's schedules count."""
    step = vars(optimizer).get("step")
    if _home(step) == "torch.optim.lr_scheduler":
        return getattr(step, "__wrapped__", None) is not type(optimizer).step
    return step is not None and getattr(step, "__func__", None) is not type(optimizer).step


def steps_like(optimizer: Optimizer, kinds: Iterable[type[Optimizer]]) -> bool:
    """Whether the optimizer makes the update of one of `kinds`, with no part of it overridden or patched."""
    step = inspect.unwrap(type(optimizer).step)
    kind = next((kind for kind in kinds if isinstance(optimizer, kind) and step is inspect.unwrap(kind.step)), None)
    if kind is None or is_patched(optimizer):
        return False
    trusted = {"torch", "truezero", _package(kind.__module__)}
    own = [base for base in type(optimizer).__mro__ if issubclass(kind, base) or _package(base.__module__) in trusted]
    foreign = [base for base in type(optimizer).__mro__ if base not in own]
    names = {name for base in foreign for name in vars(base) if not name.startswith("__")} - _NO_PART_OF_THE_UPDATE
    overrides = any(callable(vars(base).get(name)) for name in names for base in own)
    return not overrides and all(_package(_home(each)) in trusted for each in _wrappers(type(optimizer).step))


def _wrappers(function: Any) -> Iterator[Any]:
    """A function, and each that it wraps."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _home(function: Any) -> str:
    """The module in which a function was written. `functools.wraps` overwrites `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _package(module: str) -> str:
    return module.partition(".")[0]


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
