"""Speeds up `from_pretrained` at stage 3, where transformers gathers each weight only to overwrite it."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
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

        overwriter, zero = Overwriter(model), importlib.import_module("deepspeed").zero
        real_block = zero.GatheredParameters

        @contextlib.contextmanager
        def block(*args: Any, **kwargs: Any) -> Iterator[None]:
            # A module's own loader may open a block inside this one.
            with overwriter.block(*args, **kwargs), patched(zero, "GatheredParameters", real_block):
                yield

        with patched(zero, "GatheredParameters", block):
            result = plain(model, *args, **kwargs)
        overwriter.flush()
        return result

    module._load_state_dict_into_zero3_model = load
