"""Lets the memory budget stand between torch's non-reentrant checkpoints and autograd."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from truezero import torch_private
from truezero.intercept.patching import patched
from truezero.torch_private import SavedHooks


def wrapping_checkpoint_hooks(around: Callable[[SavedHooks], SavedHooks]) -> AbstractContextManager[None]:
    """Inside, each checkpoint saves through the hooks that `around` makes of torch's."""
    make_hooks = getattr(*torch_private.CHECKPOINT_HOOKS)

    @torch_private.never_compiled
    def make_and_wrap(hooks: Any, *args: Any, **kwargs: Any) -> None:
        make_hooks(hooks, *args, **kwargs)
        own = hooks.pack_hook
        pack, hooks.unpack_hook = around((own, hooks.unpack_hook))
        if pack is not own:  # From 2.14 on, torch keeps attributes on this hook, which a method cannot have.
            hooks.pack_hook = functools.partial(pack)
            vars(hooks.pack_hook).update(vars(own))

    return patched(*torch_private.CHECKPOINT_HOOKS, make_and_wrap)
