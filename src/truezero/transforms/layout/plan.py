"""Chooses the modules that compute on local tokens, by two trials with a stand-in for attention that mixes nothing.

The first finds the layers that mix tokens or count positions. The second runs the block on a suffix of the sequence, to
find arguments that no layout can rearrange. Neither shows that the results are right, which is for `Proof`.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.runtime import runtime
from truezero.errors import RankError, TruezeroError
from truezero.semantics.patching import patched
from truezero.transforms.base import probe
from truezero.transforms.base.model_parts import ModelParts, argument_names, by_name, replace_arguments
from truezero.transforms.base.probe import ProbedCall, first_of, with_first
from truezero.transforms.base.recomputation import weights_of
from truezero.transforms.layout.attention import intercepting_attention
from truezero.transforms.layout.block_arguments import BlockArguments
from truezero.transforms.layout.token_layout import KEYWORD, token_dim

_ACTIVITY = "choosing the modules that a token layout applies to"


class BlockPlan(NamedTuple):
    # Whether it computes on local tokens, and the names of the layers in it that still need the whole batch.
    is_local: bool
    whole_layers: tuple[str, ...] = ()
    # The argument that it hands to attention as the mask, if it does so unchanged.
    mask_argument: str | None = None


class LayoutPlan(NamedTuple):
    blocks: list[BlockPlan]
    # The names of the decoder's norms and dropouts outside the blocks that treat each token alone.
    tokenwise: list[str]
    has_local_embedding: bool
    # What the decoder has raised on the trial's tokens. Every module then needs the whole batch.
    failure: str | None = None


def plan_layout(parts: ModelParts, autocast: torch.dtype | None, cleanup: contextlib.ExitStack) -> LayoutPlan:
    """Hook attention, and try the model. All ranks call this and get rank 0's plan, since rounding may differ."""
    runtime.all_gather_object(_ACTIVITY)
    cleanup.enter_context(intercepting_attention())
    try:
        with probe.trial_runs(parts.model, autocast):
            found = _plan(parts)
    except TruezeroError:
        raise
    except Exception as error:  # Whatever the model's own code raises.
        found = LayoutPlan([BlockPlan(False)] * len(parts.blocks), [], False, f"{type(error).__name__}: {error}")
    return runtime.all_gather_object(_ACTIVITY, found)[0]


def _plan(parts: ModelParts) -> LayoutPlan:
    length, embedding = probe.probe_length(parts), parts.decoder.get_input_embeddings()
    inside = {each for block in parts.blocks for each in block.modules()}
    between = {
        module: name
        for name, module in parts.decoder.named_modules()
        if module not in inside and type(module).__name__.endswith(("Norm", "Dropout"))
    }
    with probe.recording([*parts.blocks, *between, embedding]) as calls:
        probe.run_decoder(parts, 1, length, **{KEYWORD: _NoAttention()})
    alone = [each for each in (*between, embedding) if each in calls and probe.is_tokenwise(each, calls[each], length)]
    return LayoutPlan(
        [_Trial(block, calls[block], length).plan() if block in calls else BlockPlan(False) for block in parts.blocks],
        [between[module] for module in alone if module in between],
        embedding in alone and not any(vars(each).get("scale_grad_by_freq") for each in embedding.modules()),
    )


class _AttentionCall(NamedTuple):
    module: nn.Module
    query_key_value: tuple[Tensor, ...]
    # The mask, positions and so on.
    others: ProbedCall


class _NoAttention:
    """Each token's result depends on its own query, key and value. It keeps what it was called with."""

    def __init__(self) -> None:
        self.calls: list[_AttentionCall] = []

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, /, *args: Any, **rest: Any) -> Any:
        self.calls.append(_AttentionCall(module, (query, key, value), ProbedCall(args, rest, None)))
        result = query.mean((1, 3), keepdim=True) + query.new_zeros(query.shape[1], 1, value.shape[3])
        for each in (key, value):
            result = result + (each.mean((1, 3), keepdim=True) if each.shape[2] == query.shape[2] else each.mean())
        return result.transpose(1, 2).contiguous(), None


class _Trial:
    def __init__(self, block: nn.Module, call: ProbedCall, length: int) -> None:
        self._block, self._call, self._length = block, call, length
        self._names, self._layer_names = argument_names(type(block).forward), dict(_layers(block))
        self._dim = token_dim(call.hidden, length) if isinstance(call.hidden, Tensor) else None
        # The calls that the run on the whole sequence made.
        self._layer_calls: dict[nn.Module, ProbedCall] = {}
        self._attention_calls: list[_AttentionCall] = []

    def plan(self) -> BlockPlan:
        if KEYWORD not in self._call.kwargs or self._dim is None or not _is_one_tensor(self._call.output):
            return BlockPlan(False)
        with weights_of(self._block):
            held = _tensors_in(self._call)
            with probe.recording(self._layer_names) as self._layer_calls:
                _, self._attention_calls = self._run(*self._call.with_hidden(self._call.hidden.clone()))
            if list(map(id, held)) != list(map(id, _tensors_in(self._call))):  # Only a mapping can hand tensors on.
                return BlockPlan(False)
            attention = [call.module for call in self._attention_calls]
            attending = {layer for layer in self._layer_calls if any(_is_inside(each, [layer]) for each in attention)}
            for gathered in (set(), attending):  # Gathering attention too is the last resort.
                try:
                    gathered = gathered | self._find_mixers()
                    self._check_suffix(gathered)
                except RankError:
                    raise
                except Exception:  # `_require`, or the model's own code on NaN or on shapes that do not fit.
                    continue
                whole_layers = tuple(name for layer, name in self._layer_names.items() if layer in gathered)
                return BlockPlan(True, whole_layers, self._mask_argument())
        return BlockPlan(False)

    def _mask_argument(self) -> str | None:
        given = (call.others for call in self._attention_calls)
        masks = {id(each.args[0] if each.args else each.kwargs.get("attention_mask")) for each in given}
        arguments = by_name(self._names, self._call.args, self._call.kwargs)
        name = next((name for name, value in arguments.items() if value is not None and masks == {id(value)}), None)
        is_edited = name and isinstance(arguments[name], Tensor) and torch_private.version_of(arguments[name])
        return None if is_edited else name

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, list[_AttentionCall]]:
        # With copies of the mappings, so that the trials of later blocks find them as they were.
        copies = BlockArguments(by_name(self._names, args, kwargs), self._length, lambda tensor, dim: tensor).changed
        args, kwargs = replace_arguments(self._names, args, kwargs, copies)
        attention = _NoAttention()
        return first_of(self._block.forward(*args, **kwargs | {KEYWORD: attention})), attention.calls

    def _find_mixers(self) -> set[nn.Module]:
        """The layers that mix tokens, count positions or have side effects. It raises if the block's own code does."""
        assert self._dim is not None
        found, counter = set(filter(probe.has_known_mixer, self._layer_calls)), probe.PositionCounter(self._length)

        def after(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            if counter.take() and not probe.has_experts(layer):
                found.add(layer)
            given, result = ProbedCall(args, kwargs, output).hidden, first_of(output)
            is_by_token = self._is_by_token(given) and self._is_by_token(result)
            if not is_by_token or probe.has_spread(given, 1) or not probe.has_spread(result, 1):
                return None
            found.add(layer)
            # With its result the layers after it would be blamed too.
            return with_first(output, probe.poisoned(first_of(self._layer_calls[layer].output), 1))

        with probe.as_in_training(self._block) as changed, contextlib.ExitStack() as hooks, counter:
            for layer in self._layer_calls:
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: _require(not counter.take())))
                hooks.enter_context(layer.register_forward_hook(after, with_kwargs=True))
            result, _ = self._run(*self._call.with_hidden(probe.poisoned(self._call.hidden, self._dim)))
        _require(not counter.take() and not probe.has_spread(result, self._dim) and self._block not in changed)
        return found | {layer for layer in self._layer_calls if not changed.isdisjoint(layer.modules())}

    def _is_by_token(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == (1, self._length)

    def _check_suffix(self, gathered: set[nn.Module]) -> None:
        """Raises unless the block runs on a suffix, when the `gathered` layers are given the whole sequence."""
        args, kwargs = self._call.with_hidden(self._call.hidden.clone())
        sliced = BlockArguments(by_name(self._names, args, kwargs), self._length, _suffix).changed
        unsliced = {name: kwargs[name] for name in sliced if name in kwargs and name != self._names[0]}
        with contextlib.ExitStack() as stack:
            for layer in gathered:
                call = self._layer_calls[layer]
                _require(KEYWORD in call.kwargs and self._is_by_token(call.hidden) and _is_one_tensor(call.output))
                stack.enter_context(patched(layer, "forward", functools.partial(_as_gathered, call, unsliced)))
            _, own_attention = self._run(*replace_arguments(self._names, args, kwargs, sliced))
        expected = [call for call in self._attention_calls if not _is_inside(call.module, gathered)]
        for want, got in zip(expected, own_attention, strict=True):
            _require(_shapes(want.others, {}) == _shapes(got.others, unsliced))
            _require(all(each.shape[2] == self._length - probe.SKIPPED for each in got.query_key_value))


def _suffix(whole: Tensor, dim: int) -> Tensor:
    return whole.narrow(dim, probe.SKIPPED, whole.shape[dim] - probe.SKIPPED)


def _as_gathered(whole: ProbedCall, unsliced: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `WholeLayer` would return."""
    _require(_shapes(whole._replace(args=whole.args[1:]), {}) == _shapes(ProbedCall(args[1:], kwargs, None), unsliced))
    return with_first(whole.output, _suffix(first_of(whole.output), 1).clone())


def _shapes(call: ProbedCall, unsliced: dict[str, Any]) -> list[torch.Size]:
    """Masks, positions and the like must arrive whole, or under a name by which they can be made whole again."""
    keywords = [unsliced.get(name, each) for name, each in call.kwargs.items() if name != "hidden_states"]
    return [each.shape for each in torch_private.instances_in(Tensor, (call.args, keywords))]


def _tensors_in(value: Any, depth: int = 5) -> list[Tensor]:
    """The tensors that nested containers and plain objects hold."""
    if isinstance(value, Tensor):
        return [value]
    if not depth or isinstance(value, nn.Module | _NoAttention):
        return []
    if not isinstance(value, tuple | list):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return [tensor for part in value for tensor in _tensors_in(part, depth - 1)]


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the block needs the whole batch")


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[nn.Module, str]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _layers(child, f"{prefix}{name}.")
        else:
            yield child, prefix + name


def _is_inside(module: nn.Module, layers: Iterable[nn.Module]) -> bool:
    return any(module is inner for layer in layers for inner in layer.modules())


def _is_one_tensor(output: Any) -> bool:
    rest = output[1:] if isinstance(output, tuple | list) else ()
    return isinstance(first_of(output), Tensor) and all(each is None for each in rest)
