"""`.data`, `.grad` and `detach()` of the parameters that truezero manages.

A gathered parameter is a plain nn.Parameter, for the compiler's sake, and torch has no hook for these. So `install`
puts them on that class. For any other parameter they do what torch's own do.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.errors import UsageError
from truezero.sharding import calls
from truezero.sharding.backward import tracker
from truezero.sharding.build import build_flat
from truezero.sharding.edits import lend
from truezero.sharding.gradient_view import GradientView, gradient_of
from truezero.sharding.guard import Deferred, gathered
from truezero.sharding.hidden import Hidden, raw_data, raw_grad
from truezero.sharding.registry import Slot, slot_of
from truezero.transport.world import get_world


def _alias(slot: Slot, make: Any) -> Any:
    with gathered([slot]) if not slot.gathered else contextlib.nullcontext():
        lend(slot)
        alias = make(slot.param)
    slot.handed_out = True
    slot.aliases = [*(earlier for earlier in slot.aliases if earlier() is not None), weakref.ref(alias)]
    return alias


@torch_private.starts_no_graph
def _get_data(param: nn.Parameter) -> Tensor:
    slot = slot_of(param)
    return _alias(slot, raw_data.__get__) if slot else raw_data.__get__(param)


@torch_private.starts_no_graph
def _detach(param: nn.Parameter) -> Tensor:
    slot = None if torch.compiler.is_compiling() else slot_of(param)
    # Inside a pass, torch's checkpoint detaches all that it saves, and writes to none of it.
    if slot is None or (slot.gathered and (get_world().agreement.in_scope or torch_private.in_backward())):
        return Tensor.detach(param)
    if slot.flat.placement.founding and not slot.gathered:
        return Deferred.of(slot)
    return _alias(slot, Tensor.detach)


@torch_private.starts_no_graph
def _numpy(param: nn.Parameter, *, force: bool = False) -> Any:
    if (slot := slot_of(param)) and slot.gathered:
        lend(slot)
    return Tensor.numpy(param, force=force)


@torch_private.starts_no_graph
def _set_data(param: nn.Parameter, values: Tensor) -> None:
    if values is param:
        return
    if isinstance(values, Hidden):
        values = Tensor.detach(values)
    slot = slot_of(param)
    if slot is None:
        raw_data.__set__(param, values)
    elif (values.shape, values.dtype, values.device) == (slot.shape, slot.flat.dtype, slot.flat.device):
        slot.flat.undo_rebinding(slot)
        _overwrite(slot, values)
    elif _widens_in_forward(slot, values):
        lend(slot)
        raw_data.__set__(param, values)  # Until edits are next looked for.
    else:
        _change_kind(slot, values)


def _widens_in_forward(slot: Slot, values: Tensor) -> bool:
    """As routers do that call `self.classifier.to(torch.float32)` each time they run."""
    flat = slot.flat
    wider = values.dtype == torch.float32 and flat.dtype in (torch.float16, torch.bfloat16)
    fits = slot.gathered and (values.shape, values.device) == (slot.shape, flat.device)
    return wider and fits and (torch_private.in_backward() or torch_private.calls_under_way() > 0)


def _overwrite(slot: Slot, values: Tensor) -> None:
    with gathered([slot]), torch_private.unobserved():
        assert slot.flat.shown is not None
        view = slot.flat.shown.views[slot.index]
        if (values.data_ptr(), values.stride()) == (view.data_ptr(), view.stride()):
            return
        lend(slot)
        # As in `old = p.data; p.data = average; ...; p.data = old`.
        before = view.clone()
        for alias in (reference() for reference in slot.aliases):
            if alias is not None and torch_private.storage_id(alias) == torch_private.storage_id(view):
                alias.data = before.as_strided(alias.shape, alias.stride(), alias.storage_offset())
        slot.aliases, slot.handed_out = [], True
        view.copy_(values.clone() if torch_private.storage_id(values) == torch_private.storage_id(view) else values)


def _change_kind(slot: Slot, values: Tensor) -> None:
    """Another dtype, shape or device does not fit the flat, so the parameter leaves it."""
    flat, param = slot.flat, slot.param
    assert param is not None
    if flat.gradient is not None:
        raise UsageError(
            f"Cannot change {slot.name} from {flat.dtype} {list(slot.shape)} on {flat.device} to {values.dtype} "
            f"{list(values.shape)} on {values.device} while an engine trains it. Do it before initialize(), or call "
            "engine.destroy() first."
        )
    stays_partitioned = flat.gatherer is not None and not flat.pins and values.device == flat.device
    slot.vacate()
    raw_data.__set__(param, values)
    if stays_partitioned:
        build_flat(slot.name, [(slot.name, param)], values.dtype, values.dtype, flat.placement, flat.gatherer)


@torch_private.starts_no_graph
def _get_grad(param: nn.Parameter) -> Tensor | None:
    slot = slot_of(param)
    if slot is None:
        return raw_grad.__get__(param)
    with torch_private.subclasses_off():
        own = raw_grad.__get__(param)
    # Totals keep their dtype and place whatever a module is cast to, and reading one would communicate.
    return gradient_of(slot) if own is None and not torch_private.read_by_module_cast() else own


@torch_private.starts_no_graph
def _set_grad(param: nn.Parameter, values: Tensor | None) -> None:
    slot = slot_of(param)
    if slot is None or (gradient := slot.flat.gradient) is None:
        raw_grad.__set__(param, values)
        return
    if isinstance(values, GradientView) and values.slot is slot and values.selection is None:
        values.source()  # Raises if it is gone.
        return
    with torch_private.subclasses_off():
        if raw_grad.__get__(param) is not None:  # A hook that runs before ours.
            raw_grad.__set__(param, values)
            return
    if values is not None and values.shape != slot.shape:
        raise UsageError(f"The gradient given to {slot.name} has shape {list(values.shape)}, not {list(slot.shape)}.")
    values = None if values is None else values.detach().clone().to(slot.flat.device, gradient.dtype)
    if slot.flat.observer:
        slot.flat.observer.gradient_assigned(slot, values)
    gradient.discard(slot)
    if values is not None:
        gradient.contribute(slot, values, gradient.loss_scale)


_plain_new = nn.Parameter.__new__


def _new(cls: Any, data: Tensor | None = None, requires_grad: bool = True) -> Any:
    """`nn.Parameter(partitioned)`, as in weight normalisation. A copy, since an alias would keep the source whole."""
    return _plain_new(cls, data.detach().clone() if isinstance(data, Hidden) else data, requires_grad)


@functools.cache
def install() -> None:
    for name, accessor in {
        "data": property(_get_data, _set_data),
        "grad": property(_get_grad, _set_grad, lambda param: _set_grad(param, None)),
        "detach": _detach,
        "numpy": _numpy,
        "__new__": staticmethod(_new),
    }.items():
        setattr(nn.Parameter, name, accessor)
    torch_private.surround_backward(tracker.watch)
    torch_private.wrap_recomputations(calls.reopening)


@functools.cache
def allow_transforms_in_units() -> None:
    """`torch.func` refuses to start under saved-tensor hooks, and says so through this public function."""
    disable = torch.autograd.graph.disable_saved_tensors_hooks

    @functools.wraps(disable)
    @contextlib.contextmanager
    def lifting_ours(error_message: str) -> Iterator[None]:
        with calls.without_handles(), disable(error_message):
            yield

    torch.autograd.graph.disable_saved_tensors_hooks = lifting_ours
