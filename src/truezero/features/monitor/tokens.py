"""Says once how many tokens a run saves, or how many `fast` would save it."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from truezero import launcher_protocol, log, torch_private
from truezero.core.extension import Extension
from truezero.core.runtime import runtime
from truezero.sharding import hooks
from truezero.sharding.model import ShardedModel
from truezero.transforms.base.forward_call import tokens_of
from truezero.transforms.base.model_parts import ModelParts, argument_names, by_name, find_parts
from truezero.transforms.base.transform import is_proving
from truezero.transforms.layout.token_layout import KEYWORD
from truezero.transforms.sequence.slices import Slices
from truezero.transforms.tokens.tree import TokenTree

_STEPS = 3
# The hint looks at this many batches on each rank, and is given if more than this share of their tokens is wasted.
_BATCHES, _WASTE = 16, 0.25


def token_reports(model: ShardedModel) -> list[Extension]:
    """The report that an engine which trains is to make, if any."""
    options, parts = model.settings.truezero, find_parts(model.module)
    if options.fast:
        launcher_protocol.confirm("fast")
    if parts is None:
        return []
    if options.remove_padding or options.share_prefixes or options.balance_tokens:
        return [SavedTokens(parts)]
    return [] if options.model_fields_set & {"fast", "remove_padding"} else [FastHint(parts)]


class _FirstSteps(Extension):
    """Watches the decoder's training passes for a few steps, reports, and then leaves the model alone."""

    def __init__(self, parts: ModelParts) -> None:
        self._names, self._updates = argument_names(type(parts.decoder).forward), 0
        hooks.follow(parts.decoder, self)

    def after_update(self) -> None:
        self._updates += 1
        if self._updates == _STEPS:
            hooks.unfollow(self)
            self._report()

    def _report(self) -> None:
        raise NotImplementedError


def _is_training_pass() -> bool:
    return torch.is_grad_enabled() and not torch_private.in_backward() and not is_proving()


class SavedTokens(_FirstSteps):
    """Counts the tokens that each block computes, so that a block which gets the padded batch saves nothing."""

    def __init__(self, parts: ModelParts) -> None:
        super().__init__(parts)
        names = {module: name for name, module in parts.decoder.named_modules()}
        self._blocks = {id(block): names[block] for block in parts.blocks}
        for block in parts.blocks:
            hooks.follow(block, self)
        self._in_batch = 0
        # For each step, summed over the blocks: the tokens of the script's batches, and those that were computed.
        self._counts = [[0, 0] for _ in range(_STEPS)]

    def before_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (name := self._blocks.get(id(module))) is None:
            tokens = tokens_of(by_name(self._names, args, kwargs))
            self._in_batch = 0 if tokens is None else tokens.shape[:2].numel()
        elif _is_training_pass():
            self._counts[self._updates][0] += self._in_batch
            self._counts[self._updates][1] += _computed_by(name, args, kwargs)

    def _report(self) -> None:
        counts = torch.tensor(runtime.all_gather_object("reporting saved tokens", self._counts), device="cpu")
        (given, computed), (most_given, most_computed) = counts.sum((0, 1)).tolist(), counts.amax(0).sum(0).tolist()
        if given:
            busiest = f", and {1 - most_computed / most_given:.0%} on the busiest rank" * (len(counts) > 1)
            log.inform(f"Tokens saved in the first {_STEPS} steps: {1 - computed / given:.0%} of the batches{busiest}.")


def _computed_by(block: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The tokens of a block's call, other ranks' rows included. Slices share tokens out, and save none."""
    if (layouts := kwargs.get(KEYWORD)) is None:
        hidden = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        return hidden.shape[-3:-1].numel()
    used = [] if block in layouts.whole_modules else [each for each in layouts.stack if not isinstance(each, Slices)]
    return math.prod(used[-1].local_shape if used else layouts.shape)


class FastHint(_FirstSteps):
    """Suggests `--fast` if much of the first batches is padding or repeated. The host waits once, at the report."""

    def __init__(self, parts: ModelParts) -> None:
        super().__init__(parts)
        # Token ids, with -1 for padding.
        self._batches: list[Tensor] = []

    def before_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = by_name(self._names, args, kwargs)
        tokens, mask = tokens_of(arguments), arguments.get("attention_mask")
        if tokens is None or tokens.ndim < 2 or not tokens.numel():
            return
        if len(self._batches) == _BATCHES or not _is_training_pass():
            return
        shape = tokens.shape[:2]
        ids = tokens if tokens.ndim == 2 else torch.arange(shape.numel(), device=tokens.device).view(shape)
        if isinstance(mask, Tensor) and mask.shape == shape:
            ids = ids.masked_fill(mask.to(ids.device) == 0, -1)
        self._batches.append(ids.clone())

    def _report(self) -> None:
        batches, self._batches = self._batches, []
        mine = sum(map(Tensor.numel, batches)), sum(map(_distinct_tokens, batches))
        given, distinct = map(sum, zip(*runtime.all_gather_object("reporting wasted tokens", mine), strict=True))
        if distinct < (1 - _WASTE) * given:
            log.inform(
                f"{1 - distinct / given:.0%} of this run's tokens are padding or a repeated prompt. To skip them, "
                'start it with `truezero run --fast`, or add "truezero": {"fast": true} to the config.'
            )


def _distinct_tokens(ids: Tensor) -> int:
    keys = ids.cpu().long().numpy()
    return TokenTree.of(keys, keys >= 0, keys >= 0, share=True).tokens
