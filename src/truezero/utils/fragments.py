"""Reading and writing the fp32 weight, the gradient and the optimizer state of one parameter. All ranks call these.

`full` means the whole tensor. `local` means this rank's piece of it, flattened, which may be empty. Getters return
copies. Where the ranks pass different values to a `full` setter, each keeps its own piece.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from truezero.errors import UsageError
from truezero.execution.runtime import info_of, runtime
from truezero.intercept.grad_proxy import has_grad, whole_grad
from truezero.optim.kinds import COUNTERS
from truezero.optim.sharded import updater_of
from truezero.optim.updates import Updater
from truezero.params.disk import DiskTensor
from truezero.params.flat_param import ParamInfo
from truezero.params.pieces import assemble, whole_master
from truezero.params.rewrite import rewrite
from truezero.params.storage import fetch
from truezero.torch_private import unobserved


def _committed(param: nn.Parameter, doing: str) -> ParamInfo:
    info = info_of(param)
    if info is None:
        raise UsageError(f"This parameter of shape {list(param.shape)} belongs to no engine. Call initialize() first.")
    runtime.executor.synchronize([info.flat], f"{doing} of {info.name}")
    return info


def _checked(value: Tensor, shape: torch.Size | tuple[int, ...], info: ParamInfo) -> Tensor:
    with runtime.failing_together(f"writing to {info.name}"):
        if not isinstance(value, Tensor):
            raise UsageError(f"The value for {info.name} is a {type(value).__name__}. It must be a tensor.")
        if tuple(value.shape) != tuple(shape):
            raise UsageError(f"The value for {info.name} has shape {list(value.shape)}. It must be {list(shape)}.")
    return value.detach().clone()


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32)) if values.is_floating_point() else values


def safe_get_full_fp32_param(param: nn.Parameter) -> Tensor:
    if info_of(param) is None:
        return _widened(param.detach().clone())
    return _widened(whole_master(_committed(param, "reading the weight")))


def safe_get_local_fp32_param(param: nn.Parameter) -> Tensor:
    return _widened(_committed(param, "reading the weight").master_piece().clone())


def safe_set_full_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    info = _committed(param, "setting the weight")
    _set_weight(info, _checked(value, info.shape, info).reshape(-1)[info.piece.in_tensor])


def safe_set_local_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    info = _committed(param, "setting the weight")
    _set_weight(info, _checked(value, (info.piece.numel,), info))


def _set_weight(info: ParamInfo, piece: Tensor) -> None:
    with unobserved():
        piece = _as_on_first_replica(info, piece)
        for _, master in rewrite([info]):
            master[info.piece.in_shard].copy_(piece)


def _as_on_first_replica(info: ParamInfo, piece: Tensor) -> Tensor:
    """Ranks that own the same shard must never come to differ."""
    piece, replicas = piece.to(info.flat.device).contiguous(), info.flat.replica_group
    replicas.broadcast(piece, replicas.ranks[0])()
    return piece


def safe_get_full_grad(param: nn.Parameter) -> Tensor | None:
    """The gradient so far, averaged over the ranks and not clipped. None if no rank has one."""
    info = info_of(param)
    if info is None or not info.flat.takes_grads:
        return param.grad
    anywhere = any(runtime.all_gather_object(f"reading the gradient of {info.name}", has_grad(info)))
    return whole_grad(info) if anywhere else None


def safe_get_local_grad(param: nn.Parameter) -> Tensor | None:
    info, whole = _committed(param, "reading the gradient"), safe_get_full_grad(param)
    return None if whole is None else whole.view(-1)[info.piece.in_tensor].clone()


def safe_set_full_grad(param: nn.Parameter, value: Tensor) -> None:
    info = _committed(param, "setting the gradient")
    _set_gradient(info, _checked(value, info.shape, info).reshape(-1)[info.piece.in_tensor])


def safe_set_local_grad(param: nn.Parameter, value: Tensor) -> None:
    info = _committed(param, "setting the gradient")
    _set_gradient(info, _checked(value, (info.piece.numel,), info))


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
    runtime.grad_edits[info.flat].set_piece(info, _as_on_first_replica(info, piece))


def _state(info: ParamInfo, key: str) -> tuple[Updater, int, torch.Size | None] | None:
    """The updater, a rank that holds the state, and its shape unless it is cut like the weight. None without state."""
    updater = updater_of(info)
    state = updater.state_of(info) if updater else {}
    value = state.get(key)
    shape = getattr(value, "shape", torch.Size())
    is_cut = updater and not updater.whole_tensors and key not in COUNTERS and len(shape) == 1
    mine = (sorted(state), None if is_cut else shape)
    reports = runtime.all_gather_object(f"using the optimizer state of {info.name}", mine)
    holder = next((rank for rank, (keys, _) in enumerate(reports) if keys), None)
    if updater is None or holder is None:
        return None
    if key not in reports[holder][0]:
        raise UsageError(f"The optimizer keeps no {key!r} for {info.name}. It keeps {', '.join(reports[holder][0])}.")
    return updater, holder, reports[holder][1]


def safe_get_full_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    """None until the optimizer has made state for the parameter."""
    info = _committed(param, "reading the optimizer state")
    if (found := _state(info, optim_state_key)) is None:
        return None
    updater, holder, shape = found
    world, value = runtime.world, updater.state_of(info).get(optim_state_key)
    value = fetch(value) if isinstance(value, DiskTensor) else value
    dtype = runtime.all_gather_object(
        "reading optimizer state", None if value is None else torch.as_tensor(value).dtype
    )[holder]
    if shape is None:
        return assemble(info, torch.empty(0, dtype=dtype) if value is None else value)
    whole = torch.empty(shape, dtype=dtype, device=world.device)
    if world.rank == holder:
        whole.copy_(torch.as_tensor(value))
    info.flat.mesh.all_ranks.broadcast(whole, holder)()
    return whole


def safe_get_local_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    """State that has not one value for each element, such as `step`, comes whole."""
    info, whole = (
        _committed(param, "reading the optimizer state"),
        safe_get_full_optimizer_state(param, optim_state_key),
    )
    if whole is None or not _is_per_element(info, optim_state_key, whole.shape):
        return whole
    return whole.view(-1)[info.piece.in_tensor].clone()


def _is_per_element(info: ParamInfo, key: str, shape: torch.Size | None) -> bool:
    return key not in COUNTERS and shape in (None, info.shape)


def safe_set_full_optimizer_state(param: nn.Parameter, value: Tensor, optim_state_key: str) -> None:
    info = _committed(param, "setting the optimizer state")
    if (found := _state(info, optim_state_key)) is None:
        raise UsageError(f"The optimizer has no state for {info.name} yet. Set it after the first step.")
    updater, _, shape = found
    value = _checked(value, info.shape if shape is None else shape, info)
    value = _as_on_first_replica(info, value.reshape(-1)[info.piece.in_tensor] if shape is None else value)
    if state := updater.state_of(info):
        if isinstance(state[optim_state_key], Tensor | DiskTensor):
            fetch(state[optim_state_key]).copy_(value)
        else:
            state[optim_state_key] = value.item()


def safe_set_local_optimizer_state(param: nn.Parameter, value: Tensor, optim_state_key: str) -> None:
    info = _committed(param, "setting the optimizer state")
    if (found := _state(info, optim_state_key)) and _is_per_element(info, optim_state_key, found[2]):
        whole = assemble(info, _checked(value, (info.piece.numel,), info))
        assert whole is not None
        value = whole
    safe_set_full_optimizer_state(param, value, optim_state_key)
