"""Reading and writing the fp32 weight, the gradient and the optimizer state of one parameter. All ranks call these.

`full` means the whole tensor. `local` means this rank's piece of it, flattened, which may be empty. Getters return
copies. A setter refuses values that differ between ranks which set the same elements.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from truezero.core.flat_param import ParamInfo
from truezero.core.pieces import assemble, whole_master
from truezero.core.rewrite import rewrite
from truezero.core.runtime import info_of, runtime
from truezero.core.subclasses import dense, is_wrapper
from truezero.distributed.watchdog import name_ranks
from truezero.errors import UsageError
from truezero.optim.kinds import COUNTERS
from truezero.optim.sharded import ShardedOptimizer, optimizer_of
from truezero.semantics.fingerprint import Fingerprint
from truezero.semantics.grad_proxy import has_grad, whole_grad
from truezero.semantics.proxy import Proxy
from truezero.torch_private import unobserved

__all__ = [
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_get_local_fp32_param",
    "safe_get_local_grad",
    "safe_get_local_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "safe_set_local_fp32_param",
    "safe_set_local_grad",
    "safe_set_local_optimizer_state",
    "safe_update_full_grad_vectorized",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _exclusive(function: _Function) -> _Function:
    """Decorate a function so that no other thread starts a round while it has the ranks in step."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with (
            contextlib.nullcontext()
            if runtime.registry.is_empty
            else runtime.executor.guard.held("using a safe_ function")
        ):
            return function(*args, **kwargs)

    return cast(_Function, run)


def _committed(param: nn.Parameter, activity: str) -> ParamInfo:
    info = info_of(param)
    if info is None:
        raise UsageError(f"This parameter of shape {list(param.shape)} belongs to no engine. Call initialize() first.")
    if optimizer := optimizer_of(info):
        optimizer.model.step_state.check_intact()
    runtime.executor.synchronize([info.flat], f"{activity} of {info.name}")
    return info


def _checked(value: Tensor, shape: tuple[int, ...], info: ParamInfo, *, is_local: bool = False) -> Tensor:
    """A copy of `value` on the device, once all ranks that set these elements are known to pass the same."""
    activity = f"writing to {info.name}"
    with runtime.failing_together(activity):
        if not isinstance(value, Tensor):
            raise UsageError(f"The value for {info.name} is a {type(value).__name__}. It must be a tensor.")
        if tuple(value.shape) != tuple(shape):
            raise UsageError(f"The value for {info.name} has shape {list(value.shape)}. It must be {list(shape)}.")
    value = dense(value.detach().clone()).to(info.flat.device).contiguous()
    owner = info.flat.shard_group.index if is_local else 0
    reports = runtime.all_gather_object(activity, (owner, Fingerprint(value).digest))
    first: dict[int, int] = {}
    if others := [rank for rank, (piece, digest) in enumerate(reports) if first.setdefault(piece, digest) != digest]:
        raise UsageError(
            f"The value for {info.name} differs between the ranks, on {name_ranks(others)}, so nothing was changed. "
            f"Pass the same value on every rank{' that holds the same piece' * is_local}, for instance after "
            "dist.broadcast(value, 0)."
        )
    return value


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() and values.itemsize < 4 else values


@_exclusive
def safe_get_full_fp32_param(param: nn.Parameter) -> Tensor:
    if info_of(param) is None:
        return _widened(dense(param).clone())
    return _widened(whole_master(_committed(param, "reading the weight")))


@_exclusive
def safe_get_local_fp32_param(param: nn.Parameter) -> Tensor:
    return _widened(_committed(param, "reading the weight").master_piece().clone())


@_exclusive
def safe_set_full_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    info = _committed(param, "setting the weight")
    _set_weight(info, _checked(value, info.shape, info).reshape(-1)[info.piece.in_tensor])


@_exclusive
def safe_set_local_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    info = _committed(param, "setting the weight")
    _set_weight(info, _checked(value, (info.piece.numel,), info, is_local=True))


def _set_weight(info: ParamInfo, piece: Tensor) -> None:
    with unobserved():
        for _, master in rewrite([info]):
            master[info.piece.in_shard].copy_(piece)


@_exclusive
def safe_get_full_grad(param: nn.Parameter) -> Tensor | None:
    """The gradient so far, averaged over the ranks and not clipped. None if no rank has one."""
    info = info_of(param)
    if info is None or not info.flat.takes_grads:
        return param.grad
    anywhere = any(runtime.all_gather_object(f"reading the gradient of {info.name}", has_grad(info)))
    return whole_grad(info) if anywhere else None


@_exclusive
def safe_get_local_grad(param: nn.Parameter) -> Tensor | None:
    info, whole = _committed(param, "reading the gradient"), safe_get_full_grad(param)
    return None if whole is None else whole.view(-1)[info.piece.in_tensor].clone()


@_exclusive
def safe_set_full_grad(param: nn.Parameter, value: Tensor) -> None:
    info = _committed(param, "setting the gradient")
    _set_gradient(info, _checked(value, info.shape, info).reshape(-1)[info.piece.in_tensor])


@_exclusive
def safe_set_local_grad(param: nn.Parameter, value: Tensor) -> None:
    info = _committed(param, "setting the gradient")
    _set_gradient(info, _checked(value, (info.piece.numel,), info, is_local=True))


@_exclusive
def safe_update_full_grad_vectorized(
    param_list: Iterable[nn.Parameter], update_func: Callable[[Tensor, nn.Parameter], Tensor]
) -> None:
    """Replace each gradient by `update_func(gradient, param)`. Parameters without one are left out."""
    for param in param_list:
        if (gradient := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(gradient, param))


def _set_gradient(info: ParamInfo, piece: Tensor) -> None:
    if not info.flat.takes_grads:
        raise UsageError(f"No engine takes gradients for {info.name}. Call initialize() first.")
    edits = runtime.grad_edits[info.flat]
    edits.was_rescaled = True
    edits.set_piece(info, piece)


def _state(info: ParamInfo) -> dict[str, Any]:
    """A parameter's optimizer state as the script sees it: the same on all ranks, with a proxy for each tensor."""
    optimizer = optimizer_of(info)
    return optimizer.updater.state.visible(info) if optimizer else {}


def _entry(info: ParamInfo, key: str) -> Any:
    state = _state(info)
    if key not in state:
        raise UsageError(f"The optimizer keeps no {key!r} for {info.name}. It keeps {', '.join(sorted(state))}.")
    if not isinstance(state[key], Tensor | int | float) or (
        is_wrapper(state[key]) and not isinstance(state[key], Proxy)
    ):
        raise UsageError(
            f"The optimizer's {key!r} of {info.name} is no plain tensor. Only save_checkpoint can take it."
        )
    return state[key]


@_exclusive
def safe_get_full_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    """One whole entry of the parameter's optimizer state. None until the optimizer has made its state."""
    info = _committed(param, "reading the optimizer state")
    if not _state(info):
        return None
    return torch.as_tensor(_entry(info, optim_state_key)).clone().to(info.flat.device)


@_exclusive
def safe_get_local_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    """This rank's piece of one entry of optimizer state. An entry that is not per element, such as `step`, is whole."""
    info, whole = (
        _committed(param, "reading the optimizer state"),
        safe_get_full_optimizer_state(param, optim_state_key),
    )
    if whole is None or not _is_per_element(info, optim_state_key, whole.shape):
        return whole
    return whole.view(-1)[info.piece.in_tensor].clone()


def _is_per_element(info: ParamInfo, key: str, shape: torch.Size | None) -> bool:
    return key not in COUNTERS and shape == info.shape


@_exclusive
def safe_set_full_optimizer_state(param: nn.Parameter, value: Tensor, optim_state_key: str) -> None:
    info = _committed(param, "setting the optimizer state")
    if not _state(info):
        raise UsageError(f"The optimizer has no state for {info.name} yet. Set it after the first step.")
    entry = _entry(info, optim_state_key)
    value = _checked(value, getattr(entry, "shape", ()), info)
    if isinstance(entry, Tensor):
        entry.copy_(value)
    else:
        cast(ShardedOptimizer, optimizer_of(info)).state[param][optim_state_key] = type(entry)(value.item())


@_exclusive
def safe_set_local_optimizer_state(param: nn.Parameter, value: Tensor, optim_state_key: str) -> None:
    info = _committed(param, "setting the optimizer state")
    if _state(info) and _is_per_element(info, optim_state_key, getattr(_entry(info, optim_state_key), "shape", None)):
        whole = assemble(info, _checked(value, (info.piece.numel,), info, is_local=True))
        assert whole is not None
        value = whole
    safe_set_full_optimizer_state(param, value, optim_state_key)
