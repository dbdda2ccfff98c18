"""`.data`, `.grad`, `detach()` and `numpy()` of managed parameters.

An unsharded parameter is a plain `nn.Parameter`, for the compiler's sake, and torch has no hook for these. So they are
patched onto that class. For any other parameter they do what torch's own do.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.errors import UsageError
from truezero.execution.build import build_flat
from truezero.execution.runtime import info_of, runtime
from truezero.intercept.gather_on_use import DeferredDetach, unsharded
from truezero.intercept.grad_proxy import GradProxy, grad_of
from truezero.params.flat_param import ParamInfo
from truezero.params.sharded_parameter import ShardedParameter, raw_data, raw_grad
from truezero.params.writes import track_alias
from truezero.plan.shard_plan import FlatPlan


def _alias(info: ParamInfo, make: Callable[[Any], Tensor]) -> Tensor:
    with contextlib.nullcontext() if info.flat.is_unsharded else unsharded([info]):
        track_alias(info)
        alias = make(info.param)
    writes = info.writes
    writes.handed_out = True
    writes.aliases = [*(earlier for earlier in writes.aliases if earlier() is not None), weakref.ref(alias)]
    return alias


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
    if info.flat.placement.in_zero_init and not info.flat.is_unsharded:
        return DeferredDetach.of(info)
    return _alias(info, Tensor.detach)


@torch_private.starts_no_graph
def _numpy(param: nn.Parameter, *, force: bool = False) -> Any:
    if (info := info_of(param)) and info.flat.is_unsharded:
        track_alias(info)
    return Tensor.numpy(param, force=force)


@torch_private.starts_no_graph
def _set_data(param: nn.Parameter, values: Tensor) -> None:
    if values is param:
        return
    if isinstance(values, ShardedParameter):
        values = Tensor.detach(values)
    info = info_of(param)
    if info is None:
        raw_data.__set__(param, values)
    elif (values.shape, values.dtype, values.device) == (info.shape, info.flat.dtype, info.flat.device):
        info.flat.undo_rebinding(info)
        _overwrite(info, values)
    elif _widens_in_forward(info, values):
        track_alias(info)
        raw_data.__set__(param, values)  # Until `find_writes` next looks.
    else:
        _leave_flat(info, values)


def _widens_in_forward(info: ParamInfo, values: Tensor) -> bool:
    """As routers do that call `self.classifier.to(torch.float32)` each time they run."""
    flat = info.flat
    wider = values.dtype == torch.float32 and flat.dtype in (torch.float16, torch.bfloat16)
    fits = flat.is_unsharded and (values.shape, values.device) == (info.shape, flat.device)
    return wider and fits and (torch_private.in_backward() or torch_private.calls_under_way() > 0)


def _overwrite(info: ParamInfo, values: Tensor) -> None:
    with unsharded([info]), torch_private.unobserved():
        view = info.flat.bound_buffer.views[info.index]
        if (values.data_ptr(), values.stride()) == (view.data_ptr(), view.stride()):
            return
        track_alias(info)
        # Earlier aliases keep the old values, as in `old = p.data; p.data = average; ...; p.data = old`.
        before = view.clone()
        for alias in (reference() for reference in info.writes.aliases):
            if alias is not None and torch_private.storage_id(alias) == torch_private.storage_id(view):
                alias.data = before.as_strided(alias.shape, alias.stride(), alias.storage_offset())
        info.writes.aliases, info.writes.handed_out = [], True
        view.copy_(values.clone() if torch_private.storage_id(values) == torch_private.storage_id(view) else values)


def _leave_flat(info: ParamInfo, values: Tensor) -> None:
    """Another dtype, shape or device does not fit the flat. A sharded parameter gets a flat of its own."""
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
    if isinstance(values, GradProxy) and values.info is info and values.selection is None:
        values.edits()  # Raises if that gradient is gone.
        return
    with torch_private.subclasses_off():
        if raw_grad.__get__(param) is not None:  # The caller is a gradient hook that runs before ours.
            raw_grad.__set__(param, values)
            return
    if values is not None and values.shape != info.shape:
        raise UsageError(f"The gradient given to {info.name} has shape {list(values.shape)}, not {list(info.shape)}.")
    runtime.grad_edits[info.flat].assign(info, values)


_plain_new = nn.Parameter.__new__


def _new(cls: Any, data: Tensor | None = None, requires_grad: bool = True) -> Any:
    """`nn.Parameter(sharded)`, as in weight normalisation, gets a copy. An alias would keep the source gathered."""
    return _plain_new(cls, data.detach().clone() if isinstance(data, ShardedParameter) else data, requires_grad)


ACCESSORS: dict[str, Any] = {
    "data": property(_get_data, _set_data),
    "grad": property(_get_grad, _set_grad, lambda param: _set_grad(param, None)),
    "detach": _detach,
    "numpy": _numpy,
    "__new__": staticmethod(_new),
}
