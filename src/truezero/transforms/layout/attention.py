"""Hands each call of transformers' attention interface to the layouts that came with it."""

import contextlib
import functools
import sys
from typing import Any

from truezero.errors import UsageError
from truezero.semantics.patching import patched
from truezero.transforms.layout.token_layout import KEYWORD, Attention, Layouts


def intercepting_attention() -> contextlib.AbstractContextManager[None]:
    """transformers looks its attention function up at every call. Calls without our keyword go through unchanged."""
    interface = sys.modules["transformers.modeling_utils"].AttentionInterface
    look_up = interface.get_interface

    def get_interface(table: Any, *args: Any, **kwargs: Any) -> Attention:
        found = look_up(table, *args, **kwargs)
        is_ours = isinstance(found, functools.partial) and found.func is _attend  # Through another engine's patch.
        return found if is_ours else functools.partial(_attend, found)

    return patched(interface, "get_interface", get_interface)


def _attend(attention: Attention, /, *args: Any, **kwargs: Any) -> Any:
    layouts = kwargs.pop(KEYWORD, None)
    if layouts is None:
        return attention(*args, **kwargs)
    if not isinstance(layouts, Layouts):
        return layouts(*args, **kwargs)  # A trial's stand-in.
    module, query, key = args[:3]
    if not query.shape[2] == key.shape[2] == layouts.local_shape[1]:
        raise UsageError(
            f"{type(module).__name__} attends from {query.shape[2]} queries to {key.shape[2]} keys, but this rank "
            f"computes {layouts.local_shape[1]} of the tokens. Turn {layouts.stack[-1].setting} off for this model."
        )
    return layouts.attend(attention, *args, **kwargs)
