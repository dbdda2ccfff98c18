"""`.data`, `.grad`, and the methods that give away the memory of managed parameters.

An unsharded parameter is a plain `nn.Parameter`, for the compiler's sake, and torch has no hook for these. So they are
patched onto that class. For any other parameter they do what torch's own do.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.flat_param import ParamInfo
from truezero.core.runtime import info_of, runtime
from truezero.core.sharded_parameter import ShardedParameter, raw_data, raw_grad
from truezero.errors import UsageError
from truezero.plan.shard_plan import FlatPlan
from truezero.semantics.build import build_flat
from truezero.semantics.gather_on_use import DeferredDetach, unsharded
from truezero.semantics.grad_proxy import GradSource, grad_of
from truezero.semantics.proxy import Proxy
from truezero.semantics.views import set_data
from truezero.semantics.writes import writes_of

# Their results can be written through `.data`, NumPy or an address, which the parameter's version does not count.
_VIEW_METHODS = (
    *("__getitem__", "__iter__", "chunk", "diagonal", "flatten", "narrow", "permute", "ravel", "reshape", "select"),
    *("split", "squeeze", "t", "transpose", "unbind", "unsqueeze", "view", "view_as", "__dlpack__", "untyped_storage"),
)


def _in_pass() -> bool:
    return torch_private.in_backward() or torch_private.inside_module_call()


def _alias(info: ParamInfo, make: Callable[[Any], Tensor]) -> Tensor:
    with contextlib.ExitStack() as stack:
        guard = runtime.executor.guard
        if not info.flat.placement.persistent and not guard.in_forked_child:  # Another thread may reshard it.
            stack.enter_context(guard.held(f"using the partitioned parameter {info.name}"))
        if not info.flat.is_unsharded:
            stack.enter_context(unsharded([info]))
        writes_of(info.flat).track_alias(info)
        alias = make(info.param)
    writes_of(info.flat).remember_alias(info, alias)
    return alias


def _tracking(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a view method, so that the parameter is fingerprinted before the view escapes.

    Forward and backward do that only once, for speed. There, `semantics.views` sees the view's `.data` and its exports.
    """

    @functools.wraps(method)
    @torch_private.starts_no_graph
    def track_and_call(param: nn.Parameter, *args: Any, **kwargs: Any) -> Any:
        info = None if torch.compiler.is_compiling() else info_of(param)
        if info and info.flat.placement.persistent and not _in_pass():
            writes_of(info.flat).track_alias(info)
        elif info:
            writes_of(info.flat).probe_once(info, method.__name__)
        return method(param, *args, **kwargs)

    return track_and_call


@torch_private.starts_no_graph
def _data_ptr(param: nn.Parameter) -> int:
    """An address keeps nothing alive, so the buffer is pinned for as long as the script can be expected to use it."""
    info = info_of(param)
    if info is None or (info.flat.is_unsharded and (info.flat.open_blocks or _in_pass())):
        if info:
            writes_of(info.flat).probe_once(info, "data_ptr")
        return Tensor.data_ptr(param)
    alias = _alias(info, raw_data.__get__)
    if not info.flat.placement.persistent:
        runtime.calls.pin(info.flat, alias)
    return alias.data_ptr()


@torch_private.starts_no_graph
def _get_data(param: nn.Parameter) -> Tensor:
    info = info_of(param)
    return _alias(info, raw_data.__get__) if info else raw_data.__get__(param)


@torch_private.starts_no_graph
def _detach(param: nn.Parameter) -> Tensor:
    info = None if torch.compiler.is_compiling() else info_of(param)
    # Inside a pass, torch's checkpoint detaches all that it saves, and writes to none of it.
    if info is None or (info.flat.is_unsharded and (runtime.executor.in_scope or torch_private.in_backward())):
        return Tensor.detach(param)
    if not info.flat.is_unsharded and (info.flat.placement.in_zero_init or torch_private.read_for_state_dict()):
        return DeferredDetach.of(info)
    return _alias(info, Tensor.detach)


@torch_private.starts_no_graph
def _numpy(param: nn.Parameter, *, force: bool = False) -> Any:
    if (info := info_of(param)) and info.flat.is_unsharded:
        writes_of(info.flat).track_alias(info)
    return Tensor.numpy(param, force=force)


@torch_private.starts_no_graph
def _set_data(param: nn.Parameter, values: Tensor) -> None:
    if values is param or (isinstance(values, DeferredDetach) and values.source is param):
        return
    info = info_of(param)
    if info is None:
        set_data(param, values)
        return
    DeferredDetach.materialize_all([param])  # As in torch, they keep the old values.
    if isinstance(values, ShardedParameter):
        values = Tensor.detach(values)
    if (values.shape, values.dtype, values.device) == (info.shape, info.flat.dtype, info.flat.device):
        _assign(info, values)
    elif _widens_in_forward(info, values) or _parks_on_host(info, values):
        writes_of(info.flat).track_alias(info)
        raw_data.__set__(param, values)  # Until the tracker next looks.
    else:
        _leave_flat(info, values)


def _widens_in_forward(info: ParamInfo, values: Tensor) -> bool:
    """Whether a module casts its weight to fp32 in a pass, as routers do with `self.classifier.to(torch.float32)`."""
    flat = info.flat
    wider = values.dtype == torch.float32 and flat.dtype in (torch.float16, torch.bfloat16)
    return wider and flat.is_unsharded and (values.shape, values.device) == (info.shape, flat.device) and _in_pass()


def _parks_on_host(info: ParamInfo, values: Tensor) -> bool:
    """Whether a script moves a weight to the host below stage 3, as RL frameworks do. The flat stays on the device."""
    flat = info.flat
    fits = (values.shape, values.dtype) == (info.shape, flat.dtype)
    return fits and values.is_cpu and flat.takes_grads and not flat.placement.is_stage3


def _assign(info: ParamInfo, values: Tensor) -> None:
    flat, param, writes = info.flat, info.param, writes_of(info.flat)
    values = values.clone() if isinstance(values, Proxy) else values
    writes.note_assignment(info)
    if flat.is_unsharded and _in_pass():
        # What autograd saves of the new values must outlive the next assignment, as in fake quantisation.
        writes.track_alias(info)
        raw_data.__set__(param, values)  # Until `undo_rebinding`.
        return
    with unsharded([info]), torch_private.unobserved():
        view = flat.bound_buffer.views[info.index]
        raw_data.__set__(param, view)
        if torch_private.views_alike(values, view):
            return
        writes.overwrite(info, values)
        if (source := _source_of(values)) and source is not info:
            writes.note_tie(info, source)
        elif _can_follow(values):
            raw_data.__set__(values, view)  # In torch the two now share their memory.
            writes.remember_alias(info, values)


def _source_of(values: Tensor) -> ParamInfo | None:
    """The managed parameter whose memory `values` views."""
    if (info := runtime.registry.owner_of(values)) or not torch_private.other_users_of_storage(values):
        return info
    storage = torch_private.storage_id(values)
    buffered = (info for info in runtime.registry if info.flat.buffer and info.flat.buffer.views)
    return next((i for i in buffered if torch_private.storage_id(i.flat.buffer.views[i.index]) == storage), None)  # type: ignore[union-attr]


def _can_follow(values: Tensor) -> bool:
    is_ordinary = type(values) is Tensor and not values.requires_grad and not values.is_inference()
    return is_ordinary and not torch_private.other_users_of_storage(values)


def _leave_flat(info: ParamInfo, values: Tensor) -> None:
    """Move a parameter out of its flat for another dtype, shape or device. A sharded one gets a flat of its own."""
    flat, param = info.flat, info.param
    assert param is not None
    if flat.takes_grads:
        raise UsageError(
            f"Cannot change {info.name} from {flat.dtype} {list(info.shape)} on {flat.device} to {values.dtype} "
            f"{list(values.shape)} on {values.device} while an engine trains it. Do it before initialize(), or call "
            "engine.destroy() first."
        )
    if flat.placement.persistent or flat.open_blocks or values.device != flat.device:
        runtime.registry.release(param, values)
        return
    placement = dataclasses.replace(flat.placement, dtype=values.dtype, master_dtype=values.dtype)
    plan = FlatPlan(info.name, placement, {info.name: values.shape})
    build_flat(plan, [param], flat.context, runtime.schedulers[flat], sources=[values])


@torch_private.starts_no_graph
def _get_grad(param: nn.Parameter) -> Tensor | None:
    info = info_of(param)
    if info is None:
        return raw_grad.__get__(param)
    with torch_private.subclasses_off():
        own = raw_grad.__get__(param)
    # Gradient shards keep their dtype and tier whatever a module is cast to, and reading one would communicate.
    return grad_of(info) if own is None and not torch_private.read_by_module_cast() else own


@torch_private.starts_no_graph
def _set_grad(param: nn.Parameter, values: Tensor | None) -> None:
    info = info_of(param)
    if info is None or not info.flat.takes_grads:
        raw_grad.__set__(param, values)
        return
    source = values.source if isinstance(values, Proxy) and values.selection is None else None
    if isinstance(source, GradSource) and source.info is info:
        source.edits()  # Raises if that gradient is gone.
        return
    if values is not None and values.shape != info.shape:
        raise UsageError(f"The gradient given to {info.name} has shape {list(values.shape)}, not {list(info.shape)}.")
    edits = runtime.grad_edits[info.flat]
    if values is None:
        info.flat.grad.step_state.clear_now_or_later(functools.partial(edits.assign, info, None))
    else:
        edits.assign(info, values)


@torch_private.starts_no_graph
def _set(param: nn.Parameter, *args: Any, **kwargs: Any) -> Tensor:
    """Registering a parametrization calls `p.set_(p)`, and peft does that in every forward pass. It is no write."""
    if len(args) == 1 and args[0] is param and not kwargs and info_of(param):
        return param
    return Tensor.set_(param, *args, **kwargs)


_plain_new = nn.Parameter.__new__


def _new(cls: Any, data: Tensor | None = None, requires_grad: bool = True) -> Any:
    """`nn.Parameter(sharded)`, as in weight normalisation, gets a copy. An alias would keep the source gathered."""
    DeferredDetach.materialize_entries([data])  # After `load_state_dict(assign=True)`, two models share their weights.
    return _plain_new(cls, data.detach().clone() if isinstance(data, ShardedParameter) else data, requires_grad)


ACCESSORS: dict[str, Any] = {
    "data": property(_get_data, _set_data),
    "grad": property(_get_grad, _set_grad, lambda param: _set_grad(param, None)),
    "detach": _detach,
    "numpy": _numpy,
    "data_ptr": _data_ptr,
    "set_": _set,
    **{name: _tracking(getattr(Tensor, name)) for name in _VIEW_METHODS},
    "__new__": staticmethod(_new),
}
