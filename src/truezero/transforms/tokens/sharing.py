"""Says when equal tokens after equal histories may still differ between rows."""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from truezero.transforms.base.model_parts import ModelParts
from truezero.transforms.base.script_hooks import has_inner_hooks
from truezero.transforms.tokens.inputs import DecoderInputs
from truezero.transforms.tokens.masks import is_dense


def obstacle(
    parts: ModelParts, arguments: dict[str, Any], inputs: DecoderInputs, random_modules: Collection[str]
) -> str | None:
    """Why this call of the decoder must compute each row's prefix for itself."""
    modules = dict(parts.decoder.named_modules())
    flags = [arguments.get("is_causal"), getattr(parts.config, "is_causal", None)]
    if any(flag is False for flag in (*flags, *(vars(each).get("is_causal") for each in modules.values()))):
        return "attention is not causal"
    for name, module in modules.items():
        if module.training and (rate := _active_rate(module)):
            return f"dropout is active ({f'{name}.{rate}'.lstrip('.')}), since each row must draw its own"
        if module.training and name in random_modules:
            return f"{name} draws random numbers, since each row must draw its own"
    if has_inner_hooks(parts.decoder):
        return "a hook of the script's runs inside the decoder, since it may treat each row in its own way"
    if inputs.has_bounds or not all(is_dense(mask, *inputs.tokens.shape[:2]) for mask in inputs.unknown_masks):
        return "the call has a mask or document bounds that may differ between rows"
    return None


def _active_rate(module: nn.Module) -> str | None:
    """A config's rate counts only where `forward` reads it: trl turns dropout off in the modules alone."""
    own = vars(module)
    if own.get("p") and "Drop" in type(module).__name__:
        return "p"
    values = {name: getattr(own.get("config"), name, None) for name in _rates_read_by(type(module).forward)}
    values |= {name: value for name, value in own.items() if _is_rate(name)}
    return next((name for name, value in values.items() if type(value) in (float, int) and value), None)


@functools.cache
def _rates_read_by(forward: Callable[..., Any]) -> list[str]:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return list(filter(_is_rate, code.co_names)) if code else []


@functools.cache
def _is_rate(name: str) -> bool:
    """A layer is dropped for all rows at once."""
    return bool(re.search("drop|jitter|noise", name)) and not re.search("layer_?drop", name)
