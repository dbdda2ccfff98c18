"""Speeds up `from_pretrained` at stage 3, where transformers gathers each weight only to overwrite it."""

import functools
import importlib
from typing import Any

from truezero.compat import alias
from truezero.semantics.patching import patched


def load_without_gathering(module: Any) -> None:
    """Patch `transformers.modeling_utils`. Names, conversions and errors stay transformers' own."""
    plain = module._load_state_dict_into_zero3_model

    @functools.wraps(plain)
    def load(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not alias.is_in_use():
            return plain(model, *args, **kwargs)
        from truezero.zero.overwriting import Overwriter

        overwriter = Overwriter(model)
        with patched(importlib.import_module("deepspeed").zero, "GatheredParameters", overwriter.block):
            result = plain(model, *args, **kwargs)
        overwriter.flush()
        return result

    module._load_state_dict_into_zero3_model = load
