"""Turns the checkpoint of a transformers block into an eager, non-reentrant one, whose activations a budget can keep.

A reentrant checkpoint saves nothing in forward, and a compiled one has its recomputation built into the graph.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.semantics.patching import patched
from truezero.sharding.chain import Link, Order, own_method

_METHOD = "_gradient_checkpointing_func"


class EagerCheckpoint(Link):
    """Wraps the function through which a block checkpoints itself."""

    order = Order.BATCH
    # What to checkpoint in place of the block's own code, while `around` is open.
    _compiled: Callable[..., Any] | None = None

    @classmethod
    def install_on(cls, blocks: Iterable[nn.Module]) -> None:
        """Call this before each pass: scripts turn checkpointing on at any time, and trl after each generation."""
        for block in blocks:
            if vars(block).get("gradient_checkpointing") is True and _METHOD in vars(block) and not cls._of(block):
                cls().install(None, block, _METHOD)

    @classmethod
    def remove_from(cls, blocks: Iterable[nn.Module]) -> None:
        for link in filter(None, map(cls._of, blocks)):
            link.remove()

    @classmethod
    def inside_forward(cls, block: nn.Module) -> "EagerCheckpoint | None":
        """The block's link, if transformers will checkpoint inside `forward`.

        Older versions, such as 5.17, checkpoint in `__call__`, which is outside the compiled region anyway.
        """
        if not (vars(block).get("gradient_checkpointing") is True and block.training and torch.is_grad_enabled()):
            return None
        forward = getattr(own_method(block), "__func__", None)
        is_inside = forward is type(block).forward and forward.__code__.co_name == "forward_with_checkpointing"
        return cls._of(block) if is_inside else None

    @classmethod
    def _of(cls, block: nn.Module) -> "EagerCheckpoint | None":
        return link if isinstance(link := vars(block).get(_METHOD), cls) else None

    @contextlib.contextmanager
    def around(self, compiled: Callable[..., Any]) -> Iterator[None]:
        """Inside, checkpoint the block's `compiled` forward. Kept and recomputed blocks then run the same graph."""
        with patched(self, "_compiled", compiled):
            yield

    def run(self, function: Any, /, *args: Any, **options: Any) -> Any:
        if not isinstance(function, functools.partial):
            return self.inner(function, *args, **options)
        is_reentrant = getattr(own_method(self.module, _METHOD), "keywords", {}).get("use_reentrant")
        if is_reentrant and self._kinds_agree(args, function.keywords):
            options["use_reentrant"] = False
        if self._compiled:
            function = functools.partial(self._without_checkpoint, self._compiled, **function.keywords)
        return self.inner(function, *args, **options)

    def _without_checkpoint(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with patched(self.module, "gradient_checkpointing", False):
            return forward(*args, **kwargs)

    def _kinds_agree(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether both kinds of checkpoint give the same gradients.

        Under a reentrant one, no gradient reaches a block whose inputs need none, or a tensor that leaves the block
        through a hook, a container or an attribute. transformers' own blocks keep none in an attribute.
        """
        inner = (module for module in self.module.modules() if module is not self.module)
        return (
            type(self.module).__module__.startswith("transformers.")
            and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
            and not any(isinstance(value, MutableMapping | list) for value in (*args, *kwargs.values()))
            and not any(torch_private.global_module_hooks())
            and not any(any(torch_private.hooks_of(module)) for module in inner)
        )
