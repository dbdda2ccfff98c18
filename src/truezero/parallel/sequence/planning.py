"""Decides for each block how it is split, by two experiments with attention replaced by a stand-in that mixes nothing.

The first finds the layers that mix tokens. The second runs the block on the end of the sequence, which must give the
end of its whole result. That finds code that counts positions by itself, or takes an argument that we cannot slice.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.errors import RankError
from truezero.intercept.patching import patched
from truezero.parallel import survey
from truezero.parallel.anatomy import Anatomy, argument_names, by_name, replace_arguments
from truezero.parallel.sequence.slices import KEYWORD, Slicing, slice_arguments, token_dim
from truezero.parallel.survey import Call, first_of, with_first

# These may mix tokens beyond the survey's length, or only in training.
_MIXERS = (nn.Conv1d, nn.RNNBase, nn.BatchNorm1d, nn.SyncBatchNorm)


def plan_blocks(anatomy: Anatomy) -> list[list[str] | None]:
    """For each block, the names of its layers that need the gathered sequence, or None if the whole block does."""
    length = survey.survey_length(anatomy)
    with survey.recording(anatomy.blocks) as calls:
        survey.run_decoder(anatomy, 1, length, **{KEYWORD: _NoAttention()})
    return [_Trial(block, calls[block], length).plan() if block in calls else None for block in anatomy.blocks]


def find_tokenwise(anatomy: Anatomy) -> list[str]:
    """The names of the decoder's norms and dropouts outside the blocks."""
    inside, length = {each for block in anatomy.blocks for each in block.modules()}, survey.survey_length(anatomy)
    named = {
        module: name
        for name, module in anatomy.decoder.named_modules()
        if module not in inside and type(module).__name__.endswith(("Norm", "Dropout"))
    }
    with survey.recording(named) as calls:
        survey.run_decoder(anatomy, 1, length)
    return [named[module] for module, call in calls.items() if survey.treats_tokens_alone(module, call, length)]


class _NoAttention:
    """Each token's result depends on its own query, key and value. It keeps what it was called with."""

    def __init__(self) -> None:
        self.calls: list[tuple[nn.Module, Call]] = []

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, /, *args: Any, **rest: Any) -> Any:
        self.calls.append((module, Call(args, rest, (query, key, value))))
        result = query.mean((1, 3), keepdim=True) + query.new_zeros(query.shape[1], 1, value.shape[3])
        for each in (key, value):
            result = result + (each.mean((1, 3), keepdim=True) if each.shape[2] == query.shape[2] else each.mean())
        return result.transpose(1, 2).contiguous(), None


class _Trial:
    def __init__(self, block: nn.Module, call: Call, length: int) -> None:
        self._block, self._call, self._length = block, call, length
        self._names, self._layers = argument_names(type(block).forward), dict(_layers(block))
        self._dim = token_dim(call.hidden, length) if isinstance(call.hidden, Tensor) else None

    def plan(self) -> list[str] | None:
        if KEYWORD not in self._call.kwargs or self._dim is None or not _is_one_tensor(self._call.output):
            return None
        with survey.weights_of(self._block):
            with survey.recording(self._layers.values()) as layer_calls:
                _, attention = self._run(*self._call.with_hidden(self._call.hidden.clone()))
            attending = [name for name, layer in self._layers.items() if _attends(layer, attention)]
            if (mixers := self._find_mixers(layer_calls)) is None:
                return None
            for gathered in (mixers, list(dict.fromkeys(mixers + attending))):
                if self._end_agrees([self._layers[name] for name in gathered], layer_calls, attention):
                    return gathered
        return None

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, _NoAttention]:
        attention = _NoAttention()
        return first_of(self._block.forward(*args, **kwargs | {KEYWORD: attention})), attention

    def _find_mixers(self, layer_calls: dict[nn.Module, Call]) -> list[str] | None:
        """None if the block's own code mixes tokens."""
        assert self._dim is not None
        found: set[nn.Module] = {each for each in layer_calls if any(isinstance(m, _MIXERS) for m in each.modules())}

        def contain(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            """Replaces a mixer's result, so that the layers after it are not blamed."""
            given, result = Call(args, kwargs, output).hidden, first_of(output)
            is_by_token = self._is_by_token(given) and self._is_by_token(result)
            if not is_by_token or survey.has_spread(given, 1) or not survey.has_spread(result, 1):
                return None
            found.add(layer)
            return with_first(output, survey.poisoned(first_of(layer_calls[layer].output), 1))

        with contextlib.ExitStack() as stack:
            for layer in layer_calls:
                stack.enter_context(layer.register_forward_hook(contain, with_kwargs=True))
            stack.enter_context(_failure_means_no())
            result, _ = self._run(*self._call.with_hidden(survey.poisoned(self._call.hidden, self._dim)))
            if not survey.has_spread(result, self._dim):
                return [name for name, layer in self._layers.items() if layer in found]
        return None

    def _is_by_token(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == (1, self._length)

    def _end_agrees(
        self, gathered: list[nn.Module], layer_calls: dict[nn.Module, Call], whole_attention: _NoAttention
    ) -> bool:
        assert self._dim is not None
        slicing = Slicing((0, 1), 1, (0, survey.SKIPPED, self._length), {})
        args, kwargs = self._call.with_hidden(self._call.hidden.clone())
        sliced = slice_arguments(by_name(self._names, args, kwargs), slicing)
        wholes = {name: kwargs[name] for name in sliced if name in kwargs and name != self._names[0]}
        expected = [(module, call) for module, call in whole_attention.calls if not _is_inside(module, gathered)]
        with contextlib.ExitStack() as stack:
            stack.enter_context(_failure_means_no())
            for layer in gathered:
                call = layer_calls[layer]
                _require(KEYWORD in call.kwargs and self._is_by_token(call.hidden) and _is_one_tensor(call.output))
                stack.enter_context(patched(layer, "forward", functools.partial(_as_gathered, call, slicing, wholes)))
            with survey.recording(layer_calls) as own_calls:
                result, attention = self._run(*replace_arguments(self._names, args, kwargs, sliced))
            for layer, call in layer_calls.items():  # In the block's result, the residual may drown a difference.
                if self._is_by_token(whole := first_of(call.output)):
                    _require(survey.is_close(first_of(own_calls[layer].output), slicing.own(whole, 1), 1))
            for (_, want), (_, got) in zip(expected, attention.calls, strict=True):
                _require_same_extras(want, got, wholes, 0)
                for whole, own in zip(want.output, got.output, strict=True):
                    _require(
                        own.shape == slicing.own(whole, 2).shape and survey.is_close(own, slicing.own(whole, 2), 2)
                    )
            return survey.is_close(result, slicing.own(first_of(self._call.output), self._dim), self._dim)
        return False


def _as_gathered(whole: Call, slicing: Slicing, wholes: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `GatheredMixer` would return."""
    _require_same_extras(whole, Call(args, kwargs, None), wholes, 1)
    return with_first(whole.output, slicing.own(first_of(whole.output), 1).clone())


def _require_same_extras(want: Call, got: Call, wholes: dict[str, Any], skipped: int) -> None:
    """Masks, positions and the like must arrive whole, or under a name by which they can be made whole again."""
    _require(_shapes(want, {}, skipped) == _shapes(got, wholes, skipped))


def _shapes(call: Call, wholes: dict[str, Any], skipped: int) -> list[torch.Size]:
    tensors: list[Tensor] = []
    keywords = [wholes.get(name, each) for name, each in call.kwargs.items() if name != "hidden_states"]
    torch_private.map_instances(Tensor, tensors.append, (call.args[skipped:], keywords))
    return [each.shape for each in tensors]


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the slice differs")


@contextlib.contextmanager
def _failure_means_no() -> Iterator[None]:
    try:
        yield
    except RankError:
        raise
    except Exception:  # Whatever the model's code raises on NaN or on shapes that do not fit.
        pass


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _layers(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _attends(layer: nn.Module, attention: _NoAttention) -> bool:
    return any(_is_inside(module, [layer]) for module, _ in attention.calls)


def _is_inside(module: nn.Module, layers: Any) -> bool:
    return any(module is inner for layer in layers for inner in layer.modules())


def _is_one_tensor(output: Any) -> bool:
    rest = output[1:] if isinstance(output, tuple | list) else ()
    return isinstance(first_of(output), Tensor) and all(each is None for each in rest)
