"""Shows the audit what autograd does during an audited step."""

import contextlib
import threading
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from truezero import torch_private
from truezero.semantics.patching import patched

_MARK = "truezero audited pass"


@contextlib.contextmanager
def around_autograd(
    threads: Container[int],
    run_forward: Callable[..., Any],
    run_backward: Callable[..., Any],
    enter_hooks: Callable[..., None],
) -> Iterator[None]:
    """Reroute three things on `threads`, and in the backward passes that those start. Each gets the original first.

    - The `forward` of a custom function goes to `run_forward(proceed, cls, node, args, kwargs)`. `node` is None if the
      call does not enter the graph.
    - A pass of `backward` or `grad` goes to `run_backward(proceed, roots, gradients, ...)`.
    - Entering a `saved_tensors_hooks` block goes to `enter_hooks(proceed, hooks)`.
    """
    backward_entry = torch_private.BACKWARD_ENTRIES[0]
    plain_backward, plain_enter = getattr(*backward_entry), saved_tensors_hooks.__enter__
    plain_new_node = torch.autograd.function.BackwardCFunction.__init__

    @torch_private.starts_no_graph
    def is_watched() -> bool:
        return threading.get_ident() in threads or torch_private.thread_local(_MARK) is not None

    @torch_private.transparent
    def backward(*args: Any, **kwargs: Any) -> Any:
        if not is_watched():
            return plain_backward(*args, **kwargs)
        with torch_private.thread_local_set(_MARK, True):
            return run_backward(plain_backward, *args, **kwargs)

    @torch_private.never_compiled
    def enter(hooks: saved_tensors_hooks) -> None:
        return enter_hooks(plain_enter, hooks) if is_watched() else plain_enter(hooks)

    # `checkpoint = MyFunction.apply` escapes any patch of `apply`. But each call makes a node and then looks up
    # `forward`, so the node's constructor can replace that for one call, which also hides it from the compiler.
    @torch_private.starts_no_graph
    def new_node(node: Any) -> None:
        plain_new_node(node)
        if is_watched():
            _reroute_next_forward(node, run_forward)

    with (
        patched(torch.autograd.function.BackwardCFunction, "__init__", new_node),
        patched(*backward_entry, backward),
        patched(saved_tensors_hooks, "__enter__", enter),
    ):
        yield


def _reroute_next_forward(node: Any, run_forward: Callable[..., Any]) -> None:
    cls, recorded, thread = torch_private.function_of(node), torch.is_grad_enabled(), threading.get_ident()
    forward, patch = cls.forward, contextlib.ExitStack()

    @torch_private.starts_no_graph
    def claim() -> bool:
        """False for another thread's call of the same function."""
        if threading.get_ident() != thread:
            return False
        patch.close()
        return True

    @torch_private.transparent
    def once(*args: Any, **kwargs: Any) -> Any:
        if not claim():
            return forward(*args, **kwargs)
        return run_forward(forward, cls, node if recorded and any(node.needs_input_grad) else None, args, kwargs)

    patch.enter_context(patched(cls, "forward", staticmethod(once)))
