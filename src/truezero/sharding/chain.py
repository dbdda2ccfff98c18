"""The wrapper chain: how truezero changes what a module computes, from outside.

A method of one module, usually `forward`, is replaced by a chain of links that ends in the method itself:

    block.forward:  LayoutBlock -> Region (compiled) -> the block's own forward

Hooks would not do: peft and trl call `forward` directly, and a hook cannot replace the computation.
"""

import contextlib
import copy
import enum
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, TypeVar, overload

from torch import nn

from truezero.sharding.wrapping import _same


class Order(enum.IntEnum):
    """A link's place in its chain, outermost first. Among equals, the later one is further out."""

    # Changes no result, and so is never bypassed.
    OBSERVER = enum.auto()
    # Sees the script's own batch: to note its labels, or to compare or gather it so that the proof gets whole inputs.
    BATCH = enum.auto()
    PROOF = enum.auto()
    TOKEN_LAYOUT = enum.auto()
    CHUNKED_LOSS = enum.auto()
    EXPERTS = enum.auto()
    TILES = enum.auto()
    COMPILED = enum.auto()


class Link:
    """One link of a chain. A subclass sets `order` and defines `run`, which calls `inner`.

    `install` puts it in its place and `remove` takes it out, in any order. A copy or a pickle of the module gets none.
    """

    order: ClassVar[Order]
    # Set for links inside compiled blocks, which share a graph only if each `forward` is a method of one function.
    as_method: ClassVar[bool] = False
    # Set for links that cannot be in a graph. `engine.compile()` then compiles the modules beside them.
    breaks_graphs: ClassVar[bool] = False

    module: nn.Module
    method: str
    # The next link, or the module's own method.
    inner: Callable[..., Any]
    # False while it is bypassed, and once it is removed: another library's wrapper may still call it.
    is_on = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs) if self.is_on else self.run_plain(*args, **kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def run_plain(self, /, *args: Any, **kwargs: Any) -> Any:
        """What runs in place of `run` while the link is off."""
        return self.inner(*args, **kwargs)

    def install(self, cleanup: contextlib.ExitStack | None, module: nn.Module, method: str = "forward") -> None:
        """`cleanup` removes the link again. With None, it stays for the life of the module."""
        owner: Any = module
        name, position = method, 0
        while (link := _as_link(getattr(owner, name))) and link.order < self.order:
            owner, name, position = link, "inner", position + 1
        self.module, self.method, self.inner = module, method, getattr(owner, name)
        functools.update_wrapper(self, self.inner, updated=())
        setattr(owner, name, types.MethodType(__call__, self) if self.as_method else self)
        chain = links(module, method)
        _chains.setdefault(module, {})[method] = list(map(weakref.ref, [*chain[:position], self, *chain[position:]]))
        if cleanup is not None:
            cleanup.callback(self.remove)

    def remove(self) -> None:
        self.is_on = False
        others = [link for link in links(self.module, self.method) if link is not self]
        for owner, name in ((self.module, self.method), *((link, "inner") for link in others)):
            if _as_link(getattr(owner, name, None)) is self:
                setattr(owner, name, self.inner)
        _chains[self.module][self.method] = list(map(weakref.ref, others))

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.inner,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.inner, memo)


# Following `inner` would miss the links that another library has wrapped since. The module keeps its links alive.
_chains: weakref.WeakKeyDictionary[nn.Module, dict[str, list[weakref.ref[Link]]]] = weakref.WeakKeyDictionary()
_Kind = TypeVar("_Kind", bound=Link)


def links(module: nn.Module, method: str = "forward") -> list[Link]:
    """The chain of one method, outermost first."""
    return [link for each in _chains.get(module, {}).get(method, ()) if (link := each())]


@overload
def links_in(model: nn.Module) -> list[Link]: ...
@overload
def links_in(model: nn.Module, kind: type[_Kind]) -> list[_Kind]: ...
def links_in(model: nn.Module, kind: type[Link] = Link) -> list[Any]:
    """The links of one class, on any method of any module of `model`."""
    chains = (links(module, method) for module in model.modules() for method in _chains.get(module, ()))
    return [link for chain in chains for link in chain if isinstance(link, kind)]


def own_method(module: nn.Module, method: str = "forward") -> Callable[..., Any]:
    """The end of the chain: the module's method, or what the script or another library has put in its place."""
    function = getattr(module, method)
    while link := _as_link(function):
        function = link.inner
    return function


def breaks_graphs(module: nn.Module) -> bool:
    return any(link.breaks_graphs for link in links(module))


@contextlib.contextmanager
def bypassed(chosen: Iterable[Link]) -> Iterator[None]:
    """Turn links off, observers apart. Run a pass's backward in the same block, since it may recompute."""
    on = [link for link in chosen if link.is_on and link.order != Order.OBSERVER]
    for link in on:
        link.is_on = False
    try:
        yield
    finally:
        for link in on:
            link.is_on = link in links(link.module, link.method)


def _as_link(function: Any) -> Link | None:
    link = function.__self__ if getattr(function, "__func__", None) is __call__ else function
    return link if isinstance(link, Link) else None


def __call__(link: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """So named because pickle restores a method by its name, and on a copy `link` is the original `forward`."""
    return link(*args, **kwargs)
