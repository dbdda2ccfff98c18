"""Reading and writing the fp32 weight, the gradient and the optimizer state of one parameter. All ranks call these.

`full` means the whole tensor. `local` means this rank's piece of it, flattened, which may be empty. Getters return
copies. Where the ranks pass different values to a `full` setter, each keeps its own piece.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from truezero.errors import UsageError
from truezero.optim.kinds import COUNTERS
from truezero.optim.sharded import updater_of
from truezero.optim.updates import Updater
from truezero.sharding import edits
from truezero.sharding.gradient_view import whole_gradient
from truezero.sharding.places import Filed, fetch
from truezero.sharding.registry import Slot, slot_of
from truezero.sharding.store import assemble, rewrite, whole_master
from truezero.torch_private import unobserved
from truezero.transport.world import get_world


def _settled(param: nn.Parameter, doing: str) -> Slot:
    slot = slot_of(param)
    if slot is None:
        raise UsageError(f"This parameter of shape {list(param.shape)} belongs to no engine. Call initialize() first.")
    edits.synchronize([slot.flat], f"{doing} of {slot.name}")
    return slot


def _checked(value: Tensor, shape: torch.Size | tuple[int, ...], slot: Slot) -> Tensor:
    with get_world().failing_together(f"writing to {slot.name}"):
        if not isinstance(value, Tensor):
            raise UsageError(f"The value for {slot.name} is a {type(value).__name__}. It must be a tensor.")
        if tuple(value.shape) != tuple(shape):
            raise UsageError(f"The value for {slot.name} has shape {list(value.shape)}. It must be {list(shape)}.")
    return value.detach().clone()


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32)) if values.is_floating_point() else values


def safe_get_full_fp32_param(param: nn.Parameter) -> Tensor:
    if slot_of(param) is None:
        return _widened(param.detach().clone())
    return _widened(whole_master(_settled(param, "reading the weight")))


def safe_get_local_fp32_param(param: nn.Parameter) -> Tensor:
    return _widened(_settled(param, "reading the weight").local_weight().clone())


def safe_set_full_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    slot = _settled(param, "setting the weight")
    _set_weight(slot, _checked(value, slot.shape, slot).reshape(-1)[slot.piece.in_tensor])


def safe_set_local_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    slot = _settled(param, "setting the weight")
    _set_weight(slot, _checked(value, (slot.piece.numel,), slot))


def _set_weight(slot: Slot, piece: Tensor) -> None:
    with unobserved():
        piece = _as_on_first_replica(slot, piece)
        for _, master in rewrite([slot]):
            master[slot.piece.in_shard].copy_(piece)


def _as_on_first_replica(slot: Slot, piece: Tensor) -> Tensor:
    """Ranks that own the same shard must never come to differ."""
    piece, replicas = piece.to(slot.flat.device).contiguous(), slot.flat.placement.replicas
    replicas.broadcast(piece, replicas.ranks[0])()
    return piece


def safe_get_full_grad(param: nn.Parameter) -> Tensor | None:
    """The gradient so far, averaged over the ranks and not clipped. None if no rank has one."""
    slot = slot_of(param)
    if slot is None or (gradient := slot.flat.gradient) is None:
        return param.grad
    anywhere = any(get_world().exchange(f"reading the gradient of {slot.name}", gradient.has(slot)))
    return whole_gradient(slot) if anywhere else None


def safe_get_local_grad(param: nn.Parameter) -> Tensor | None:
    slot, whole = _settled(param, "reading the gradient"), safe_get_full_grad(param)
    return None if whole is None else whole.view(-1)[slot.piece.in_tensor].clone()


def safe_set_full_grad(param: nn.Parameter, value: Tensor) -> None:
    slot = _settled(param, "setting the gradient")
    _set_gradient(slot, _checked(value, slot.shape, slot).reshape(-1)[slot.piece.in_tensor])


def safe_set_local_grad(param: nn.Parameter, value: Tensor) -> None:
    slot = _settled(param, "setting the gradient")
    _set_gradient(slot, _checked(value, (slot.piece.numel,), slot))


def safe_update_full_grad_vectorized(
    param_list: Iterable[nn.Parameter], update_func: Callable[[Tensor, nn.Parameter], Tensor]
) -> None:
    """Replace each gradient by `update_func(gradient, param)`. Parameters without one are left out."""
    for param in param_list:
        if (gradient := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(gradient, param))


def _set_gradient(slot: Slot, piece: Tensor) -> None:
    if slot.flat.gradient is None:
        raise UsageError(f"No engine takes gradients for {slot.name}. Call initialize() first.")
    slot.flat.gradient.set_piece(slot, _as_on_first_replica(slot, piece))


def _state(slot: Slot, key: str) -> tuple[Updater, int, torch.Size | None] | None:
    """The updater, a rank that holds the state, and its shape unless it is cut like the weight. None without state."""
    updater = updater_of(slot)
    state = updater.state_of(slot) if updater else {}
    value = state.get(key)
    shape = getattr(value, "shape", torch.Size())
    is_cut = updater and not updater.whole_tensors and key not in COUNTERS and len(shape) == 1
    mine = (sorted(state), None if is_cut else shape)
    reports = get_world().exchange(f"using the optimizer state of {slot.name}", mine)
    holder = next((rank for rank, (keys, _) in enumerate(reports) if keys), None)
    if updater is None or holder is None:
        return None
    if key not in reports[holder][0]:
        raise UsageError(f"The optimizer keeps no {key!r} for {slot.name}. It keeps {', '.join(reports[holder][0])}.")
    return updater, holder, reports[holder][1]


def safe_get_full_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    """None until the optimizer has made state for the parameter."""
    slot = _settled(param, "reading the optimizer state")
    if (found := _state(slot, optim_state_key)) is None:
        return None
    updater, holder, shape = found
    world, value = get_world(), updater.state_of(slot).get(optim_state_key)
    value = fetch(value) if isinstance(value, Filed) else value
    dtype = world.exchange("reading optimizer state", None if value is None else torch.as_tensor(value).dtype)[holder]
    if shape is None:
        return assemble(slot, torch.empty(0, dtype=dtype) if value is None else value)
    whole = torch.empty(shape, dtype=dtype, device=world.device)
    if world.rank == holder:
        whole.copy_(torch.as_tensor(value))
    world.group("gather").broadcast(whole, holder)()
    return whole


def safe_get_local_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    """State that has not one value for each element, such as `step`, comes whole."""
    slot, whole = _settled(param, "reading the optimizer state"), safe_get_full_optimizer_state(param, optim_state_key)
    if whole is None or not _is_per_element(slot, optim_state_key, whole.shape):
        return whole
    return whole.view(-1)[slot.piece.in_tensor].clone()


def _is_per_element(slot: Slot, key: str, shape: torch.Size | None) -> bool:
    return key not in COUNTERS and shape in (None, slot.shape)


def safe_set_full_optimizer_state(param: nn.Parameter, value: Tensor, optim_state_key: str) -> None:
    slot = _settled(param, "setting the optimizer state")
    if (found := _state(slot, optim_state_key)) is None:
        raise UsageError(f"The optimizer has no state for {slot.name} yet. Set it after the first step.")
    updater, _, shape = found
    value = _checked(value, slot.shape if shape is None else shape, slot)
    value = _as_on_first_replica(slot, value.reshape(-1)[slot.piece.in_tensor] if shape is None else value)
    if state := updater.state_of(slot):
        if isinstance(state[optim_state_key], Tensor | Filed):
            fetch(state[optim_state_key]).copy_(value)
        else:
            state[optim_state_key] = value.item()


def safe_set_local_optimizer_state(param: nn.Parameter, value: Tensor, optim_state_key: str) -> None:
    slot = _settled(param, "setting the optimizer state")
    if (found := _state(slot, optim_state_key)) and _is_per_element(slot, optim_state_key, found[2]):
        whole = assemble(slot, _checked(value, (slot.piece.numel,), slot))
        assert whole is not None
        value = whole
    safe_set_full_optimizer_state(param, value, optim_state_key)
