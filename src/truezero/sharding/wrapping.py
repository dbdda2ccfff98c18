"""Changes what a module computes from outside, by replacing a method on that one instance.

Hooks would not do: peft and trl call `forward` directly, and a hook cannot replace the computation.
"""

import contextlib
import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn


class StandIn:
    """Replaces a method on one module. A copy of the module gets `inner` back."""

    inner: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.inner,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.inner, memo)


def _same(inner: Callable[..., Any]) -> Callable[..., Any]:
    return inner


class Wrapper(StandIn):
    """Subclasses define `run`, which calls `inner`."""

    # False once its engine has closed, if another library has since wrapped it and so it cannot be taken out.
    is_on = True
    # Set for wrappers inside compiled blocks, which share a graph only if each `forward` is a method of one function.
    as_method = False
    # Set for wrappers that cannot be in a graph. `engine.compile()` then compiles the modules beside them.
    breaks_graphs = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs) if self.is_on else self.inner(*args, **kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self, cleanup: contextlib.ExitStack, module: nn.Module, name: str = "forward") -> None:
        self.inner = getattr(module, name)
        functools.update_wrapper(self, self.inner, updated=())
        setattr(module, name, installed := types.MethodType(__call__, self) if self.as_method else self)

        @cleanup.callback
        def remove() -> None:
            self.is_on = False
            if getattr(module, name) is installed:
                setattr(module, name, self.inner)


def __call__(wrapper: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """So named because pickle restores a method by its name, and on a copy `wrapper` is the original `forward`."""
    return wrapper(*args, **kwargs)


def breaks_graphs(module: nn.Module) -> bool:
    method = module.forward
    while isinstance(wrapper := getattr(method, "__self__", method), Wrapper):
        if wrapper.breaks_graphs:
            return True
        method = wrapper.inner
    return False


def below_wrappers(module: nn.Module, name: str) -> tuple[Any, str]:
    """The owner and the name of the attribute that holds the module's own method."""
    owner: Any = module
    while isinstance(wrapper := getattr(method := getattr(owner, name), "__self__", method), Wrapper):
        owner, name = wrapper, "inner"
    return owner, name
