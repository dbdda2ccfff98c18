"""The links that make a decoder's modules compute on the local tokens, or on the whole batch where they cannot."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from truezero import torch_private
from truezero.sharding.chain import Link, Order
from truezero.transforms.base.deferred import Deferred
from truezero.transforms.base.model_parts import argument_names, by_name, replace_arguments
from truezero.transforms.base.probe import ProbedCall, first_of, with_first
from truezero.transforms.layout.block_arguments import BlockArguments
from truezero.transforms.layout.token_layout import KEYWORD, Layouts, LocalTokens, token_dim

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "layer_past")


class _ModuleLink(Link):
    order = Order.TOKEN_LAYOUT

    def __init__(self, name: str) -> None:
        self._name = name

    @torch_private.never_compiled
    def _shown(self, value: Any, layouts: Layouts) -> Any:
        """If the script can see `value`, all ranks restore it now, and its gradient passes through the whole tensor."""
        if self._name in layouts.watched_modules:
            _whole(value)
        return value


class LayoutBlock(_ModuleLink):
    def __init__(self, name: str, block: nn.Module) -> None:
        super().__init__(name)
        self._names = argument_names(type(block).forward)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        layouts = kwargs.get(KEYWORD)
        if not isinstance(layouts, Layouts):
            return self.inner(*args, **kwargs)
        args, kwargs, restore = self._select(args, kwargs, layouts)
        if restore is None:
            return self.inner(*args, **kwargs)
        with layouts.computing(self._name):
            return restore(self.inner(*args, **kwargs))

    @torch_private.never_compiled
    def _select(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], layouts: Layouts
    ) -> tuple[tuple[Any, ...], dict[str, Any], Callable[[Any], Any] | None]:
        """The block's arguments, and what restores its output unless it computes the whole batch."""
        arguments, first = by_name(self._names, args, kwargs), self._names[0]
        # The decoder may have dropped the tokens whose logits nobody asked for.
        dim = None if self._name in layouts.whole_modules else token_dim(arguments[first], layouts.shape[1])
        if dim is None:
            keywords = {name: _whole(value) for name, value in kwargs.items() if name != KEYWORD}
            return tuple(map(_whole, args)), keywords, None
        self._shown(arguments[first], layouts)
        local = BlockArguments(arguments, layouts.shape[1], functools.partial(_for_block, layouts))
        whole = tuple((name, arguments[name]) for name in local.changed if name != first and name in kwargs)
        stack = tuple(layout.for_block(self._name, arguments) for layout in layouts.stack)
        inside = layouts._replace(stack=stack, whole_arguments=whole)
        # A cache would get only the local tokens' keys.
        new = local.changed | dict.fromkeys(CACHE_NAMES) | {KEYWORD: inside}
        restore = functools.partial(self._restore, local, layouts, dim)
        return *replace_arguments(self._names, args, kwargs, new), restore

    @torch_private.never_compiled
    def _restore(self, arguments: BlockArguments, layouts: Layouts, dim: int, output: Any) -> Any:
        arguments.hand_on(layouts.local_shape[1], layouts.as_whole)
        return with_first(output, self._shown(layouts.as_whole(first_of(output), dim), layouts))


def _for_block(layouts: Layouts, whole: Tensor, dim: int) -> Tensor:
    local = layouts.select(whole, dim)
    for each in (whole, local) if layouts.stack[0].is_compact else ():
        if type(each) is Tensor:
            torch_private.varying(each, dim)
    return local


@torch_private.never_compiled
def _whole(value: Any) -> Any:
    return value.whole() if isinstance(value, Deferred) else value


class LocalCheckpoint(Link):
    """Older releases of transformers, 5.17 among them, checkpoint a block's whole call and not its `forward`. The
    checkpoint must still save only the local tokens."""

    order = Order.TOKEN_LAYOUT

    @staticmethod
    def is_needed(block: nn.Module) -> bool:
        function = vars(block).get("_gradient_checkpointing_func")
        while isinstance(function, Link) and not isinstance(function, LocalCheckpoint):
            function = function.inner
        return (
            function is not None and not isinstance(function, Link) and type(block).__call__ is not nn.Module.__call__
        )

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(args[0], LocalTokens):
            return self.inner(function, *args, **kwargs)
        if not args[0].is_untouched:
            return self.inner(function, args[0].whole(), *args[1:], **kwargs)
        layouts, dim = args[0].layouts, args[0].along

        def on_local(local: Tensor, *rest: Any, **keywords: Any) -> Any:
            output = function(layouts.as_whole(local, dim), *rest, **keywords)
            return with_first(output, layouts.select(first_of(output), dim))

        output = self.inner(on_local, layouts.select(args[0], dim), *args[1:], **kwargs)
        return with_first(output, layouts.as_whole(first_of(output), dim))


class WholeLayer(Link):
    """Gives the whole batch to a block's layer that mixes tokens without attention, such as a state-space layer."""

    order = Order.TOKEN_LAYOUT
    as_method = True

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        layouts = kwargs.pop(KEYWORD, None)
        if not isinstance(layouts, Layouts):
            return self.inner(*args, **kwargs)
        call = ProbedCall(args, layouts.with_whole_arguments(kwargs), None)
        args, kwargs = call.with_hidden(layouts.restore(call.hidden, 1, "a layer's input"))
        output = self.inner(*args, **kwargs)
        return with_first(output, layouts.select(first_of(output), 1).contiguous())


class TokenwiseModule(_ModuleLink):
    """For a module between the blocks that treats each token alone, such as the last norm."""

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if len(args) == 1 and not kwargs else None
        if not isinstance(hidden, LocalTokens) or self._name in (layouts := hidden.layouts).whole_modules:
            return self.inner(*map(_whole, args), **kwargs)
        local = layouts.select(self._shown(hidden, layouts), hidden.along)
        with layouts.computing(self._name):
            output = self.inner(local)
        return self._shown(layouts.as_whole(output, hidden.along), layouts)


class LocalEmbedding(_ModuleLink):
    # The token ids and the layouts of the decoder's call, while it runs.
    tokens: Tensor | None = None
    layouts: Layouts

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        ids = args[0] if len(args) == 1 and not kwargs else None
        if ids is not self.tokens or ids is None or self._name in (layouts := self.layouts).whole_modules:
            return self.inner(*args, **kwargs)
        return self._shown(layouts.as_whole(self.inner(layouts.select(ids, 1)), 1), layouts)
