"""Runs of a model that leave no trace, for the probe and the proof."""

import collections
import contextlib
import operator
import re
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.compile import Region
from truezero.distributed.coordinator import Phase
from truezero.execution.runtime import runtime
from truezero.intercept.patching import patched
from truezero.parallel.randomness import RandomState
from truezero.parallel.script_hooks import hooks_off, script_hooks_off
from truezero.parallel.transform import proving
from truezero.params.sharded_parameter import raw_grad
from truezero.sharding.chain import bypassed, links_in

# In elements. A module's tensor up to this size may be a statistic, and gets its values back after a dry run.
_LARGEST_STATISTIC = 1 << 18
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
        with (
            runtime.calls.scope(Phase.AFTER_FORWARD, "trying the model out"),
            torch.inference_mode(False),
            proving(),
            patched(runtime, "followers", weakref.WeakKeyDictionary()),
            bypassed(links_in(model, Region)),
            torch.compiler.set_stance("force_eager"),
            RandomState(runtime.world.device).replayed(),
            script_hooks_off(model),
            _state_kept(model),
        ):
            yield


def turn_dropout_off(model: nn.Module) -> None:
    """Call this inside `dry_run`. Unlike `eval()`, it leaves on what else the layers do only in training."""
    for owner in _modules_and_configs(model):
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


def _modules_and_configs(model: nn.Module) -> list[Any]:
    modules = list(model.modules())
    configs = (vars(module).get("config") for module in modules)
    return [*modules, *{id(config): config for config in configs if hasattr(config, "__dict__")}.values()]


@contextlib.contextmanager
def _state_kept(model: nn.Module) -> Iterator[None]:
    """Put back the modules' attributes, the items of those that are containers, and the values of small tensors."""
    tables = [vars(owner) for owner in _modules_and_configs(model)]
    kinds = dict | list | set | collections.deque
    containers = [*tables, *(value for table in tables for value in table.values() if isinstance(value, kinds))]
    contents = [_items_of(container) for container in containers]
    tensors = {id(item): item for items in contents for item in items if _may_be_a_statistic(item)}
    values = [(tensor.data, tensor.data.clone()) for tensor in tensors.values()]
    try:
        yield
    finally:
        for container, items in zip(containers, contents, strict=True):
            if len(now := _items_of(container)) != len(items) or not all(map(operator.is_, now, items)):
                _refill(container, items)
        for tensor, before in values:
            tensor.copy_(before)


def _items_of(container: Any) -> list[Any]:
    """A dict's keys are followed by its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _may_be_a_statistic(value: Any) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or value.is_inference():
        return False
    return value.numel() <= _LARGEST_STATISTIC and value.is_contiguous()
