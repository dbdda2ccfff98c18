"""Shards quantised weights through their *parts*: the packed bytes, and the scales beside them.

Each part becomes a frozen parameter in the place of the tensor that it was. Flats then hold it like any other, so it is
gathered with its unit, or on use. A bitsandbytes weight holds the packed bytes itself, so it is a part too. A torchao
weight holds no data: its inner tensors are the parts.
"""

import functools
import weakref

from torch import Tensor, nn

from truezero import torch_private
from truezero.core.runtime import info_of
from truezero.core.sharded_parameter import ShardedParameter, new_placeholder, plain_class, sharded_class
from truezero.core.subclasses import inner_places, inner_tensors, is_wrapper
from truezero.plan.shard_plan import is_quantized
from truezero.semantics.gather_on_use import DeferredDetach
from truezero.semantics.parts import parts_of

# Inner tensors of up to this many elements stay whole: they may be code books, which several weights share.
_LARGEST_TABLE = 256


def split_all(model: nn.Module, *, only_managed: bool) -> dict[str, dict[str, nn.Parameter]]:
    """Split each quantised weight that can be sharded. Returns {weight's name: {part's name: part}}.

    With `only_managed`, only the weights that `zero.Init` has sharded.
    """
    owners = {param: module for module in model.modules() for param in module.parameters(recurse=False)}
    return {
        name: {name + path: part for path, part in parts.items()}
        for name, param in model.named_parameters()
        if is_quantized(param) and (parts_of(param) or not only_managed) and (parts := split(owners[param], param))
    }


def split(module: nn.Module, weight: nn.Parameter) -> dict[str, nn.Parameter]:
    """Make the parts of a quantised weight of `module`. Empty for a kind that must stay whole."""
    scales = _scales(module)
    has_scales = bool(inner_places(weight)) or scales is not None
    is_packed = type(weight).__name__ in ("Params4bit", "Int8Params") and has_scales
    if weight.requires_grad or not (is_packed or (is_wrapper(weight) and hasattr(weight, "__tensor_flatten__"))):
        return {}
    if scales is not None:
        weight.SCB = scales  # type: ignore[attr-defined]
    parts = {"": weight} if is_packed else {}
    with torch_private.unobserved():
        for path, place in inner_places(weight).items():
            inner = getattr(*place)
            if not info_of(inner) and inner.numel() > _LARGEST_TABLE and inner.is_contiguous():
                setattr(*place, inner := nn.Parameter(inner, requires_grad=False))
            if isinstance(inner, nn.Parameter):
                parts[path] = inner
    if is_packed:
        _adapt_bitsandbytes(module, weight)
    return parts


def _scales(module: nn.Module) -> Tensor | None:
    """bitsandbytes' 8-bit layer moves its weight's scales here in its first call."""
    return getattr(vars(module).get("state"), "SCB", None)


def _adapt_bitsandbytes(module: nn.Module, weight: nn.Parameter) -> None:
    own, state = vars(weight), vars(module).get("state")
    if state is not None and "SCB" in own:  # `CB` is an alias of the weight, and would keep it whole.
        placeholder = new_placeholder("An 8-bit weight", weight.shape, weight.dtype, weight.device)
        state.CB, state.SCB, own["CB"] = DeferredDetach.standing_for(weight, placeholder), own["SCB"], None
    if "support_avx512bf16_for_cpu" in vars(module):  # In eval mode it would repack the weight into another shape.
        vars(module)["support_avx512bf16_for_cpu"] = False


def follow_parts(weight: nn.Parameter) -> None:
    """Have a wrapper gather its parts on use while any is sharded. Call this whenever they have moved into flats."""
    if is_wrapper(weight):
        infos = (info for part in parts_of(weight).values() if (info := info_of(part)))
        for flat in {info.flat for info in infos}:
            flat.after_binding.append(functools.partial(_set_class, weakref.ref(weight), flat.context.sharded_mixin))
            flat.after_binding[-1]()


def _set_class(reference: weakref.ref[nn.Parameter], mixin: type[ShardedParameter]) -> None:
    if (weight := reference()) is not None:
        weight.__class__ = plain_class(weight)
        if any(isinstance(inner, ShardedParameter) for inner in inner_tensors(weight).values()):
            weight.__class__ = sharded_class(mixin, type(weight))  # type: ignore[arg-type]
