"""Lets a model that no engine splits, such as a teacher or a reference model, attend over the whole sequence.

Under Ulysses a script may give such a model whole sequences or this rank's slice, and shapes do not tell which. So
slices are recognised: the adapter's, and the last one that a split model got. For a slice, every rank of the group runs
the model on the gathered sequence and keeps its own part of the result.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.errors import UsageError
from truezero.transforms.base.forward_call import ForwardCall
from truezero.transforms.base.model_parts import argument_names
from truezero.transforms.layout.blocks import CACHE_NAMES
from truezero.transforms.sequence import batches
from truezero.transforms.sequence.groups import groups

_argument_names = functools.cache(argument_names)


class OtherModels:
    """Sees the calls of every transformers model in the process. There is one instance: `other_models`."""

    def __init__(self) -> None:
        # The modules of models that an engine splits, which gather their own inputs.
        self.split_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._slices: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._last_slice: Tensor | None = None
        # The class name of the last model that took its tokens for whole sequences, and those tokens.
        self._last_whole: tuple[str, Tensor] | None = None
        self._is_watching = False

    def watch(self, model_class: Any) -> None:
        """Patch `PreTrainedModel` for the life of the process, as Ulysses' registration lasts that long."""
        if self._is_watching:
            return
        self._is_watching = True

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            inner = functools.partial(nn.Module.__call__, module)
            sliced = self._with_slice(module, inner, args, kwargs) if module.base_model is module else None
            return inner(*args, **kwargs) if sliced is None else _run_on_gathered(sliced)

        model_class.__call__ = call

    def note_slice(self, tokens: Tensor) -> None:
        self._slices[id(tokens)] = tokens

    def note_input_of_split_model(self, tokens: Tensor) -> None:
        """A script that slices by hand may have given this slice to another model before it could be recognised."""
        earlier, self._last_whole = self._last_whole, None
        if earlier and _is_among(tokens, [earlier[1]]):
            raise UsageError(
                f"A {earlier[0]} that Ulysses does not split got this rank's slice of the sequence, and attended only "
                "within it. Pass that model to initialize() with the same mpu, or take the slices from "
                "UlyssesSPDataLoaderAdapter."
            )
        if not tokens.is_floating_point():
            self.note_slice(tokens)
            self._last_slice = tokens

    def is_slice(self, tokens: Tensor | None) -> bool:
        return tokens is not None and _is_among(tokens, list(self._slices.values()))

    @torch_private.never_compiled
    def _with_slice(self, module: Any, inner: Callable[..., Any], args: Any, kwargs: Any) -> ForwardCall | None:
        """The call of a backbone, if it is one that gets a slice and that no engine splits."""
        if module in self.split_modules:
            return None
        call = ForwardCall(module, inner, _argument_names(type(module).forward), args, kwargs)
        tokens = call.arguments.get("input_ids")
        if not isinstance(tokens, Tensor) or any(call.arguments.get(name) is not None for name in CACHE_NAMES):
            return None
        if self.is_slice(tokens):
            return call
        self._last_whole = type(module).__name__, tokens
        return None


def _is_among(tokens: Tensor, others: list[Tensor]) -> bool:
    """Whether `tokens` equals one of `others`. Comparing values, when identity fails, waits for the device."""
    alike = [each for each in others if (each.shape, each.dtype) == (tokens.shape, tokens.dtype)]
    return any(each is tokens for each in alike) or any(torch.equal(each.to(tokens.device), tokens) for each in alike)


@torch_private.never_compiled
def _run_on_gathered(call: ForwardCall) -> Any:
    slices = batches.slices_of_script(groups.adopt(groups.of_script), call.arguments["input_ids"])
    output = call.replacing(batches.gathered_inputs(slices, call.arguments)).adding(return_dict=True).run()
    return call.as_requested(batches.own_hidden_states(output, slices))


other_models = OtherModels()
