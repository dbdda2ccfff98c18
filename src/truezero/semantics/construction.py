"""Tells `zero.Init` of the parameters and modules that are being built."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from truezero.semantics.patching import patched


@contextlib.contextmanager
def watching_construction(on_parameter: Callable[..., None], on_module: Callable[..., None]) -> Iterator[None]:
    """Inside, report each new parameter and module of this thread, with its parent and name. A copy has no parent."""
    thread, set_state = threading.get_ident(), nn.Module.__setstate__

    def on_this_thread(action: Callable[..., None]) -> Callable[..., None]:
        return lambda *args: action(*args) if threading.get_ident() == thread else None

    # `deepcopy` and unpickling call no hooks, and a list of copied layers would be whole until it joins a parent.
    def note_copy(module: nn.Module, state: Any) -> None:
        set_state(module, state)
        on_this_thread(on_module)(None, "", module)

    with (
        register_module_parameter_registration_hook(on_this_thread(on_parameter)),
        register_module_module_registration_hook(on_this_thread(on_module)),
        patched(nn.Module, "__setstate__", note_copy),
    ):
        yield
