"""Says when equal tokens after equal histories may still differ between rows."""

import functools
import inspect
import re
import weakref
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

from truezero import torch_private
from truezero.errors import UsageError
from truezero.sharding.chain import Link, Order
from truezero.transforms.base.model_parts import ModelParts
from truezero.transforms.base.script_hooks import has_gradient_hooks, has_inner_hooks
from truezero.transforms.tokens.inputs import DecoderInputs
from truezero.transforms.tokens.masks import is_dense


def obstacle(
    parts: ModelParts, arguments: dict[str, Any], inputs: DecoderInputs, random_modules: Collection[str]
) -> str | None:
    """Why this call of the decoder must compute each row's prefix for itself."""
    flags = [arguments.get("is_causal"), getattr(parts.config, "is_causal", None)]
    if any(flag is False for flag in (*flags, *(vars(each).get("is_causal") for each in parts.decoder.modules()))):
        return "attention is not causal"
    if cause := randomness(parts.decoder, random_modules):
        return f"{cause}, since each row must draw its own"
    if has_inner_hooks(parts.decoder):
        return "a hook of the script's runs inside the decoder, since it may treat each row in its own way"
    if inputs.has_bounds or not all(is_dense(mask, *inputs.tokens.shape[:2]) for mask in inputs.unknown_masks):
        return "the call has a mask or document bounds that may differ between rows"
    return None


def randomness(decoder: nn.Module, random_modules: Collection[str]) -> str | None:
    """What makes the decoder's result depend on the random generator."""
    for name, module in decoder.named_modules():
        if module.training and (rate := _active_rate(module)):
            return f"dropout is active ({f'{name}.{rate}'.lstrip('.')})"
        if module.training and name in random_modules:
            return f"{name} draws random numbers"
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


class EmbeddedIds(Link):
    """On the input embedding. It knows the ids of `inputs_embeds` that the script has made with it and not changed."""

    order = Order.BATCH
    # The last result, its version, and its ids.
    _last: "tuple[weakref.ref[Tensor], int, Tensor] | None" = None

    @torch_private.never_compiled
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self.inner(*args, **kwargs)
        if type(result) is Tensor and result.grad_fn is not None and len(args) == 1:
            self._last = weakref.ref(result), torch_private.version_of(result), args[0]
        return result

    def ids_of(self, embeddings: Tensor) -> Tensor | None:
        if self._last is None or self._last[0]() is not embeddings or _is_watched(embeddings):
            return None
        return self._last[2] if self._last[1] == torch_private.version_of(embeddings) else None

    def refuse_gradient_by_row(self, embeddings: Tensor) -> None:
        """A shared token's gradient arrives in one row. That is right for the weights, and for nothing else."""
        alive, weights = weakref.ref(embeddings), [each for each in self.module.parameters() if each.requires_grad]

        def check(gradient: Tensor) -> None:
            fates = map(torch_private.fate_of_gradient, weights)
            if (tensor := alive()) is not None and (_is_watched(tensor) or "accumulated" not in fates):
                raise UsageError(
                    "Under share_prefixes, rows with a common prefix have no gradient of their own for inputs_embeds. "
                    'Call retain_grad() on it before the forward pass, or set "truezero": {"share_prefixes": false}.'
                )

        if self.ids_of(embeddings) is not None:
            embeddings.register_hook(check)


def _is_watched(tensor: Any) -> bool:
    return tensor.retains_grad or has_gradient_hooks(tensor)
