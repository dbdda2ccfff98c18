"""Finds the parts of a transformers language model by their roles, with no table of families."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class ModelParts:
    # The outermost transformers model, below peft's wrappers. It has the head and the loss function.
    model: Any
    # The model without its head. In a vision-language model it has the towers too.
    backbone: Any
    # The language model's stack: the embedding, the blocks and the last norm.
    decoder: Any
    blocks: list[nn.Module]

    @property
    def head(self) -> nn.Module | None:
        return self.model.get_output_embeddings()

    @property
    def config(self) -> Any:
        return self.decoder.config.get_text_config()


def find_parts(module: nn.Module) -> ModelParts | None:
    """None unless `module` is or holds a transformers model that takes tokens through one stack of blocks."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    model: Any = next((each for each in module.modules() if isinstance(each, kind) and _takes_tokens(each)), None)
    if model is None or getattr(model.config, "is_encoder_decoder", False):
        return None
    try:
        text = model.config.get_text_config()
    except ValueError:  # It has several.
        return None
    if not all(
        isinstance(getattr(text, size, None), int) for size in ("hidden_size", "num_hidden_layers", "vocab_size")
    ):
        return None
    stacks: list[Any] = [each for each in model.modules() if isinstance(each, kind) and _takes_tokens(each)]
    for decoder in reversed(stacks):  # The innermost first.
        lists = [
            each
            for each in decoder.modules()
            if isinstance(each, nn.ModuleList) and len(each) == text.num_hidden_layers
        ]
        if lists and decoder.config.get_text_config().model_type == text.model_type:
            blocks = max(lists, key=lambda each: sum(param.numel() for param in each.parameters()))
            return ModelParts(model, model.base_model, decoder, list(dict.fromkeys(blocks)))
    return None


def _takes_tokens(model: nn.Module) -> bool:
    return "input_ids" in argument_names(type(model).forward)


def argument_names(method: Callable[..., Any]) -> list[str]:
    """The names of a method's positional arguments, after `self`."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(names, args, strict=False)) | kwargs


def replace_arguments(
    names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any], new: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Each argument stays positional or a keyword, since a reentrant checkpoint follows only the former."""
    positional = (new.get(names[at], arg) if at < len(names) else arg for at, arg in enumerate(args))
    return tuple(positional), {name: new.get(name, value) for name, value in kwargs.items()}
