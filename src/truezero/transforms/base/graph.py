"""Searches an autograd graph."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

Node = Any  # torch's own annotation takes `metadata` for a method.


def nodes_of(roots: Iterable[Any]) -> list[Node | None]:
    """Where a backward pass starts. Its roots are tensors or gradient edges."""
    return [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]


def children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def reachable(starts: Iterable[Node | None], stop: Callable[[Node], bool] = lambda node: False) -> dict[Node, None]:
    """The nodes that backward reaches from `starts`, in a fixed order. It goes no further than a node in `stop`."""
    found: dict[Node, None] = {}
    waiting = [node for node in starts if node is not None]
    while waiting:
        if (node := waiting.pop()) not in found:
            found[node] = None
            waiting += [] if stop(node) else children(node)
    return found
