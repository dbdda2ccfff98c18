"""DeepSpeed's `clip_grad_norm_`, and a watch on torch's, which tells the engines what limit the script asks for."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from truezero import torch_private
from truezero.compat.hf.accelerate_loop import check_in_time
from truezero.core.runtime import info_of, runtime
from truezero.optim import clipping
from truezero.semantics.install import add_patches
from truezero.sharding.model import ShardedModel
from truezero.transforms.base.script_hooks import comes_from


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2, mpu: Any = None
) -> Tensor:
    """Clip the gradients in place, and return their norm from before. All ranks call this.

    `mpu` changes nothing, since no weight is split for tensor parallelism.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if len(models := _models_of(params)) == 1:
        return clipping.clip_by_norm(models[0], params, float(max_norm), norm_type, "clip_grad_norm_()")
    return nn.utils.clip_grad_norm_(params, max_norm, norm_type)


@functools.cache
def watch_torch_clipping() -> None:
    scale = getattr(*torch_private.CLIP_WITH_NORM)

    @functools.wraps(scale)
    def scale_noted(parameters: Any, max_norm: float, total_norm: Tensor, *args: Any, **kwargs: Any) -> Any:
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        for model in _models_of(params):
            check_in_time(model, float(max_norm))
            clipping.check_limit(model, params, float(max_norm), "clip_grad_norm_()")
        return scale(params, max_norm, clipping.undo_default(total_norm), *args, **kwargs)

    add_patches({torch_private.CLIP_WITH_NORM: scale_noted})


def watch_gradient_hooks(model: ShardedModel) -> None:
    """Notice if a hook of the script's on a parameter changes its gradient, as clipping in `register_hook` does."""
    _watch_later_hooks()
    for info in model.infos.values():
        if (param := info.param) is not None:
            hooks, _ = torch_private.gradient_hooks_of(param)
            hooks.update({key: _watched(hook, param) for key, hook in hooks.items()})


@functools.cache
def _watch_later_hooks() -> None:
    def register_hook(param: nn.Parameter, hook: Callable[..., Any]) -> Any:
        return Tensor.register_hook(param, _watched(hook, param) if info_of(param) else hook)

    add_patches({(nn.Parameter, "register_hook"): register_hook})


def _watched(hook: Callable[..., Any], param: Any) -> Callable[..., Any]:
    if comes_from(hook, ("truezero.",)):
        return hook
    owner = weakref.ref(param)  # Autograd holds the hook, where the garbage collector finds no cycle.

    @functools.wraps(hook)
    def watched(gradient: Tensor | None) -> Any:
        version = None if gradient is None else torch_private.version_of(gradient)
        result = hook(gradient)
        is_same = gradient is None or (
            (result is None or result is gradient) and torch_private.version_of(gradient) == version
        )
        if not is_same and (info := info_of(owner())) and info.flat in runtime.grad_edits:
            runtime.grad_edits[info.flat].was_rescaled = True
        return result

    return watched


def _models_of(params: list[Tensor]) -> list[ShardedModel]:
    flats = {info.flat for param in params if (info := info_of(param))}
    return [model for model in ShardedModel.instances if not flats.isdisjoint(model.grads.flats)]
