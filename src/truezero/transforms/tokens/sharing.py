"""Says when equal tokens after equal histories may still differ between rows."""

import functools
import re
from typing import Any

from truezero.transforms.base.model_parts import ModelParts
from truezero.transforms.base.script_hooks import has_inner_hooks
from truezero.transforms.tokens.inputs import DecoderInputs
from truezero.transforms.tokens.masks import is_dense


def obstacle(parts: ModelParts, arguments: dict[str, Any], inputs: DecoderInputs | None = None) -> str | None:
    """Why this call of the decoder must compute each row's prefix for itself."""
    modules = dict(parts.decoder.named_modules())
    flags = [arguments.get("is_causal"), getattr(parts.config, "is_causal", None)]
    if any(flag is False for flag in (*flags, *(vars(each).get("is_causal") for each in modules.values()))):
        return "attention is not causal"
    for name, owner in (*modules.items(), ("config", parts.config)):
        if vars(owner).get("training", parts.decoder.training) and (rate := _active_rate(owner)):
            return f"dropout is active ({f'{name}.{rate}'.lstrip('.')}), and each row must draw its own"
    if has_inner_hooks(parts.decoder):
        return "a hook of the script's runs inside the decoder, and may treat each row in its own way"
    if inputs and (inputs.has_bounds or not all(is_dense(m, *inputs.tokens.shape[:2]) for m in inputs.unknown_masks)):
        return "the call has a mask or document bounds that may differ between rows"
    return None


def _active_rate(owner: Any) -> str | None:
    if vars(owner).get("p") and "Drop" in type(owner).__name__:
        return "p"
    rates = (name for name, value in vars(owner).items() if value and type(value) in (float, int) and _is_rate(name))
    return next(rates, None)


@functools.cache
def _is_rate(name: str) -> bool:
    """Heads are outside the decoder, and a layer is dropped for all rows at once."""
    return bool(re.search("drop|jitter|noise", name)) and not re.search("summary|classif|layer_?drop", name)
