"""The wrappers that make the decoder's modules compute on this rank's slice of the tokens."""

from typing import Any

from torch import Tensor, nn

from truezero import torch_private
from truezero.parallel.anatomy import argument_names, by_name, replace_arguments
from truezero.parallel.deferred import Deferred
from truezero.parallel.sequence.slices import KEYWORD, Sliced, Slicing, slice_arguments, token_dim
from truezero.parallel.survey import Call, first_of, with_first
from truezero.sharding.chain import Link, Order

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "layer_past")


class SplitBlock(Link):
    order = Order.TOKEN_LAYOUT

    def __init__(self, block: nn.Module) -> None:
        self._names = argument_names(type(block).forward)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        slicing = kwargs.get(KEYWORD)
        if not isinstance(slicing, Slicing):
            return self.inner(*args, **kwargs)
        args, kwargs, dim = self._sliced(args, kwargs, slicing)
        with slicing.own_random_numbers():
            output = self.inner(*args, **kwargs)
        return with_first(output, slicing.as_whole(first_of(output), dim))

    @torch_private.never_compiled
    def _sliced(self, args: Any, kwargs: Any, slicing: Slicing) -> tuple[tuple[Any, ...], dict[str, Any], int]:
        arguments = by_name(self._names, args, kwargs)
        hidden = self._names[0]
        sliced = slice_arguments(arguments, slicing)
        unsliced = {name: arguments[name] for name in sliced if name != hidden and name in kwargs}
        # A cache would get only this rank's keys.
        new = sliced | dict.fromkeys(CACHE_NAMES) | {KEYWORD: slicing._replace(unsliced=unsliced)}
        dim = token_dim(arguments[hidden], slicing.length)
        assert dim is not None
        return *replace_arguments(self._names, args, kwargs, new), dim


class WholeBlock(Link):
    """For a block that cannot be split. Every rank of the group computes all of it."""

    order = Order.TOKEN_LAYOUT

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop(KEYWORD, None)
        return self.inner(*map(_whole, args), **{name: _whole(value) for name, value in kwargs.items()})


@torch_private.never_compiled
def _whole(value: Any) -> Any:
    return value.whole() if isinstance(value, Deferred) else value


class CheckpointOfSlice(Link):
    """Older releases of transformers, 5.17 among them, checkpoint a block's whole call and not its `forward`. The
    checkpoint must still save only this rank's slice."""

    order = Order.TOKEN_LAYOUT

    @staticmethod
    def is_needed(block: nn.Module) -> bool:
        function = vars(block).get("_gradient_checkpointing_func")
        return (
            function is not None and not isinstance(function, Link) and type(block).__call__ is not nn.Module.__call__
        )

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(args[0], Sliced):
            return self.inner(function, *args, **kwargs)
        slicing, dim = args[0].slicing, args[0].along

        def on_slice(local: Tensor, *rest: Any, **keywords: Any) -> Any:
            output = function(slicing.as_whole(local, dim), *rest, **keywords)
            return with_first(output, slicing.own(first_of(output), dim))

        output = self.inner(on_slice, slicing.own(args[0], dim), *args[1:], **kwargs)
        return with_first(output, slicing.as_whole(first_of(output), dim))


class GatheredMixer(Link):
    """For a layer inside a split block that mixes tokens without attention, such as a state-space layer."""

    order = Order.TOKEN_LAYOUT
    as_method = True

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        slicing = kwargs.pop(KEYWORD, None)
        if not isinstance(slicing, Slicing):
            return self.inner(*args, **kwargs)
        call = Call(args, {name: slicing.unsliced.get(name, value) for name, value in kwargs.items()}, None)
        args, kwargs = call.with_hidden(slicing.gather(call.hidden, 1, "a layer's input"))
        output = self.inner(*args, **kwargs)
        return with_first(output, slicing.own(first_of(output), 1).contiguous())


class OnSlice(Link):
    """For a module between the blocks that treats each token alone, such as the last norm."""

    order = Order.TOKEN_LAYOUT

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not isinstance(hidden := args[0], Sliced) or not hidden.is_untouched:
            return self.inner(*map(_whole, args), **kwargs)
        with hidden.slicing.own_random_numbers():
            return hidden.slicing.as_whole(self.inner(hidden.local), hidden.along)


class SplitEmbedding(Link):
    order = Order.TOKEN_LAYOUT
    # Set while the decoder runs on tokens that are to be split.
    tokens: Tensor | None = None
    slicing: Slicing

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or self.tokens is None or args[0] is not self.tokens:
            return self.inner(*args, **kwargs)
        return self.slicing.as_whole(self.inner(self.slicing.own(self.tokens, 1)), 1)
