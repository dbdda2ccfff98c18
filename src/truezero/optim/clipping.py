"""A script's own clipping, and how it meets the config's `gradient_clipping`.

The update clips to `settings.gradient_clipping`. Where the config has no such key, that is DeepSpeed's 1.0, which
lapses for good once the script clips or rescales a gradient by itself.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from truezero import log, torch_private
from truezero.core.flat_param import ParamInfo
from truezero.core.runtime import info_of, runtime
from truezero.errors import ConfigError
from truezero.optim.norm import measure_on_device
from truezero.sharding.model import ShardedModel

_ACTIVITY = "measuring the gradient's norm"
# The key in `model.overrides` by which a checkpoint records that the default has lapsed.
DEFAULT_LIMIT = "default_clipping"


def drop_default(model: ShardedModel) -> None:
    """The script clips by itself, so the update does so only if the config says so."""
    if "gradient_clipping" not in model.settings.model_fields_set:
        model.settings.gradient_clipping = model.overrides[DEFAULT_LIMIT] = 0.0
        log.inform("The script clips or rescales the gradients, so the default clipping to norm 1 is off from now on.")


@contextlib.contextmanager
def yielding_to_step(model: ShardedModel, shrunk_by: float) -> Iterator[None]:
    """Wrap an update that runs the optimizer on all parameters, since its `step` may clip them by itself."""
    if model.settings.gradient_clipping and "gradient_clipping" not in model.settings.model_fields_set:
        model.default_clip_divisor = shrunk_by
    try:
        yield
    finally:
        model.default_clip_divisor = None


def undo_default(norm: Tensor) -> Tensor:
    """If torch's clipping is called in such an update, restore the gradients first. Returns their `norm` after that."""
    for model in ShardedModel.instances:
        if (shrunk_by := model.default_clip_divisor) is not None:
            model.default_clip_divisor = None
            drop_default(model)
            for info in model.infos.values():
                if info.param is not None and not info_of(info.param) and info.param.grad is not None:
                    info.param.grad.mul_(shrunk_by)
            return norm * shrunk_by
    return norm


def check_limit(model: ShardedModel, params: Iterable[Tensor], limit: float, source: str) -> None:
    """Raise if the config's limit would undercut the script's. With an infinite one, a script only reads the norm."""
    configured = model.settings.gradient_clipping
    if "gradient_clipping" in model.settings.model_fields_set and 0 < configured < limit < math.inf:
        trained = {info for info in model.infos.values() if getattr(info.param, "requires_grad", False)}
        if trained <= set(map(info_of, params)):
            raise ConfigError(
                f"{source} clips the gradients to norm {limit:g}, but the config's gradient_clipping would then clip "
                f"them to {configured:g}. Remove that key, or make the two equal."
            )


def gradient_norm(model: ShardedModel) -> Tensor:
    """The norm of the gradients so far, as one process would have it. All ranks call this; the host does not wait."""
    with runtime.transaction(_ACTIVITY, is_step=True):
        model.synchronize(_ACTIVITY, gradients=True)
        return _norm_of_reduced(model)


def _norm_of_reduced(model: ShardedModel) -> Tensor:
    with torch_private.unobserved():
        flats = [flat for flat in model.grads.flats if flat.grad.present]
        squares = measure_on_device(model, flats).sum() if flats else torch.zeros((), device=model.world.device)
        norm = squares.sqrt() / model.mesh.gradient_divisor(model.step_state.loss_scale)
        return norm.nan_to_num(math.inf, math.inf).float()


def clip_by_norm(
    model: ShardedModel, parameters: Tensor | Iterable[Tensor], limit: float, norm_type: float, source: str
) -> Tensor:
    """torch's `clip_grad_norm_`. For the Euclidean norm of the whole model, no rank fetches a gradient."""
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    infos = set(map(info_of, params))
    if float(norm_type) == 2 and all(info_of(param) or not param.requires_grad for param in params):
        drop_default(model)
        check_limit(model, params, limit, source)
        given = sorted(info.order for info in infos if info)
        with runtime.transaction(_ACTIVITY, is_step=True):
            digests = model.synchronize(_ACTIVITY, hash(tuple(given)), gradients=True)
            present, is_own = model.grads.present(), infos <= {None, *model.infos.values()}
            if len(set(digests)) == 1 and is_own and infos.issuperset(present):
                norm = _norm_of_reduced(model)
                if limit < math.inf:
                    _scale(present, (limit / (norm + 1e-6)).clamp(max=1))
                return norm
    return nn.utils.clip_grad_norm_(params, limit, norm_type)


def _scale(infos: list[ParamInfo], factor: Tensor) -> None:
    """Multiply the gradients by `factor`. An overflow still shows afterwards, since zero times infinity is NaN."""
    on_device = {device: factor.to(device) for device in {info.flat.grad.tier.device for info in infos}}
    with torch_private.unobserved():
        for info in infos:
            runtime.grad_edits[info.flat].scale_piece(info, on_device[info.flat.grad.tier.device])
