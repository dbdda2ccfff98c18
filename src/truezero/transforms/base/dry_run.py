"""Runs of a model that leave no trace, for the probe and the proof."""

import contextlib
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.runtime import runtime
from truezero.core.sharded_parameter import raw_grad
from truezero.distributed.coordinator import Phase
from truezero.plan.shard_plan import is_quantized
from truezero.semantics.patching import patched
from truezero.sharding.chain import Link, Order, bypassed, links_in
from truezero.transforms.base.autotuning import untuned
from truezero.transforms.base.script_hooks import hooks_off, script_hooks_off
from truezero.transforms.base.snapshot import Snapshot
from truezero.transforms.base.transform import proving

# In elements. A module's tensor up to this size may be a statistic, and gets its values back after a dry run.
_LARGEST_STATISTIC = 1 << 18
_PACKED_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)
# The names of attributes that say how much randomness a layer adds.
_RATES = re.compile("drop|jitter|noise")


@contextlib.contextmanager
def dry_run(model: nn.Module) -> Iterator[None]:
    """Eager passes that no hook of the script's, extension or forecast learns of. A rank may run them alone.

    Afterwards the random generators, and the attributes and buffers of the model, are as they were.
    """
    passes, scaling = runtime.backward.passes, runtime.backward.scaling
    runtime.world.coordinator.forecast.skip_step()
    with contextlib.ExitStack() as stack:
        stack.callback(vars(runtime.backward).update, passes=passes, scaling=scaling)
        stack.callback(torch.clear_autocast_cache)
        for scheduler in set(runtime.schedulers.values()):
            stack.enter_context(scheduler.unrecorded())
        with (
            runtime.calls.scope(Phase.AFTER_FORWARD, "trying the model out"),
            torch.inference_mode(False),
            proving(),
            patched(runtime, "followers", weakref.WeakKeyDictionary()),
            bypassed([link for link in links_in(model, Link) if link.order is Order.COMPILED]),
            torch.compiler.set_stance("force_eager"),
            untuned(),
            script_hooks_off(model),
            _state_kept(model),
        ):
            yield


def set_eval(modules: Iterable[nn.Module]) -> None:
    """Call this inside `dry_run`."""
    for module in _restorable(modules):
        module.training = False


def turn_dropout_off(model: nn.Module) -> None:
    """Call this inside `dry_run`. Unlike `eval()`, it leaves on what else the layers do only in training."""
    modules = _restorable(model.modules())
    for owner in (*modules, *(each.config for each in modules if hasattr(vars(each).get("config"), "__dict__"))):
        rates = [name for name, value in vars(owner).items() if isinstance(value, float) and _RATES.search(name)]
        vars(owner).update(dict.fromkeys(rates, 0.0))
        if isinstance(owner, nn.Module) and re.search("Drop(out|Path)", type(owner).__name__):
            owner.training = False


@contextlib.contextmanager
def gradients_diverted(model: nn.Module, to: Callable[[Tensor], None], frozen: Collection[Tensor]) -> Iterator[None]:
    """Inside, the parameters' gradients go `to` a function, and reach neither `.grad` nor a hook nor the engine."""

    def divert(param: nn.Parameter) -> None:
        if (gradient := _exchange_gradient(param, None)) is not None:
            to(gradient)

    with contextlib.ExitStack() as stack:
        with torch_private.subclasses_off():
            params = [param for param in model.parameters() if param.requires_grad]
            stack.enter_context(hooks_off(table for each in params for table in torch_private.gradient_hooks_of(each)))
            for param in params:
                stack.enter_context(param.register_post_accumulate_grad_hook(divert))
                stack.callback(_exchange_gradient, param, _exchange_gradient(param, None))
            for param in set(params) & set(frozen):
                stack.callback(_thaw, param)
                param.requires_grad = False
        yield


def _exchange_gradient(param: nn.Parameter, new: Tensor | None) -> Tensor | None:
    with torch_private.subclasses_off():
        old = raw_grad.__get__(param)
        raw_grad.__set__(param, new)
    return old


def _thaw(param: nn.Parameter) -> None:
    with torch_private.subclasses_off():
        param.requires_grad = True


@contextlib.contextmanager
def _state_kept(model: nn.Module) -> Iterator[None]:
    snapshot = Snapshot(dict.fromkeys(_restorable(model.modules())), None, runtime.world.device, exhaustive=True)
    values = [(each, each.data, each.data.clone()) for each, _, _ in snapshot.reached if _may_be_a_statistic(each)]
    try:
        yield
    finally:
        snapshot.restore()
        for tensor, memory, before in values:
            tensor.data = memory.copy_(before)


def _restorable(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """All but the quantised layers, which a dry run leaves to themselves. Many repack their weights in the first call,
    or in the first in eval mode, and would do so twice if their attributes were put back."""

    def is_packed(module: nn.Module) -> bool:
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        has_codes = any(each.ndim > 1 and each.dtype in _PACKED_DTYPES for each in own)
        is_frozen = has_codes and not any(param.requires_grad for param in module.parameters())
        return is_frozen or any(map(is_quantized, module.parameters(recurse=False)))

    with torch_private.subclasses_off():
        return [module for module in modules if not is_packed(module)]


def _may_be_a_statistic(value: Any) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or value.is_inference():
        return False
    return value.numel() <= _LARGEST_STATISTIC and value.is_contiguous()
