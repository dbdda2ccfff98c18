"""Applies token layouts at the decoder, the one module that every trainer calls."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from truezero import log, torch_private
from truezero.errors import UsageError
from truezero.semantics.patching import patched
from truezero.transforms.base.forward_call import CallLink, ForwardCall, map_output, tokens_of
from truezero.transforms.base.model_parts import ModelParts
from truezero.transforms.base.proof_batch import ProofBatch
from truezero.transforms.base.script_hooks import has_gradient_hooks, has_inner_hooks, has_own_hooks
from truezero.transforms.base.transform import Transform, is_proving
from truezero.transforms.layout import blocks as layout_blocks
from truezero.transforms.layout.blocks import CACHE_NAMES
from truezero.transforms.layout.plan import LayoutPlan
from truezero.transforms.layout.token_layout import KEYWORD, Layouts, LocalTokens, TokenLayout

# transformers collects other outputs inside the blocks, where we could not make them whole.
_RESTORED_OUTPUTS = ("output_hidden_states", "output_router_logits")
# On a cache that a pass with a layout has returned unfilled, and so on its copies: the setting that is the cause.
_LEFT_EMPTY = "_truezero_left_empty_by"


class LayoutSource(Protocol):
    """A feature that makes a layout for each batch. Ranks that share a batch must get matching answers."""

    # The config's key, for messages.
    setting: str

    def applies(self, rows: int, length: int) -> bool:
        """Whether it takes part in the decoder's call that begins now."""

    def layout_for(
        self, arguments: dict[str, Any], earlier: Sequence[TokenLayout], rows: int, length: int
    ) -> TokenLayout | None:
        """A layout for the `rows` and `length` that the `earlier` ones have left. `arguments` are the whole ones."""

    def average(self, values: Tensor) -> Tensor:
        """The mean of a small tensor over the ranks that share the present batch."""


class LayoutDecoder(Transform):
    """Asks its sources for layouts at each call of the decoder, and hands them to the embedding, blocks and last norm.

    Those compute on the local tokens unless the plan, the proof or a hook of the script's says that they must get the
    whole batch. The decoder's outputs have the whole shape.
    """

    cost = "saves nothing there"
    is_shared = True

    def __init__(
        self,
        parts: ModelParts,
        plan: LayoutPlan,
        sources: Sequence[LayoutSource],
        cleanup: contextlib.ExitStack,
        vary: Callable[[ProofBatch], ProofBatch] | None = None,
    ) -> None:
        """`vary` makes the proof's batch from a real one, which may give the sources nothing to do."""
        super().__init__()
        self._parts, self._sources, self._cleanup, self._vary = parts, sources, cleanup, vary
        self.setting = " with ".join(source.setting for source in sources)
        decoder = parts.decoder
        self._names = {module: name for name, module in decoder.named_modules()}
        self._blocks = frozenset(self._names[block] for block in parts.blocks)
        self._always_whole = set(self._blocks)
        # One of these makes the decoder's output.
        self._last_modules = {self._names[parts.blocks[-1]], *plan.tokenwise}
        self._embedding = layout_blocks.LocalEmbedding(self._names.get(embedding := decoder.get_input_embeddings(), ""))
        torch_private.hide_from_compiler(LocalTokens)
        if plan.has_local_embedding:
            self._embedding.install(cleanup, embedding)
            self.switch(embedding)
        for block, each in zip(parts.blocks, plan.blocks, strict=True):
            layout_blocks.LayoutBlock(self._names[block], block).install(cleanup, block)
            if each.is_local:
                self._always_whole.remove(self._names[block])
                self.switch(block)
            for name in each.whole_layers:
                layout_blocks.WholeLayer().install(cleanup, block.get_submodule(name))
        for name in plan.tokenwise:
            layout_blocks.TokenwiseModule(name).install(cleanup, module := decoder.get_submodule(name))
            self.switch(module)
        CallLink(self._run, decoder).install(cleanup, decoder)

    def applies(self, rows: int, length: int) -> bool:
        return any(source.applies(rows, length) for source in self._sources)

    def average(self, values: Tensor) -> Tensor:
        for source in self._sources:
            values = source.average(values)
        return values

    def for_proof(self, batch: ProofBatch) -> ProofBatch:
        return batch if self._vary is None else self._vary(batch)

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        return patched(self, "_sources", ())

    def _run(self, call: ForwardCall) -> Any:
        arguments = call.arguments
        if not (stack := self._stack_for(arguments)):
            return call.run()
        layouts = self._choose_modules(stack, self._asks_for("output_hidden_states", arguments))
        has_local_blocks = not self._blocks <= layouts.whole_modules
        if not has_local_blocks and all(layout.is_compact for layout in stack):
            return call.run()
        if not is_proving():  # Scripts turn checkpointing on at any time.
            for block in filter(layout_blocks.LocalCheckpoint.is_needed, self._parts.blocks):
                layout_blocks.LocalCheckpoint().install(self._cleanup, block, "_gradient_checkpointing_func")
        self._embedding.tokens, self._embedding.layouts = arguments.get("input_ids"), layouts
        try:
            output = call.adding(return_dict=True, **{KEYWORD: layouts}).run()
        finally:
            self._embedding.tokens = None
        for cache in (output[name] for name in output if name in CACHE_NAMES):
            setattr(cache, _LEFT_EMPTY, self.setting)
        map_output(output, lambda each: _whole_router_logits(each, layouts), ("router_logits",))
        if has_local_blocks and stack[0].is_compact:
            map_output(output, lambda each: _compact_output(each, layouts), ("last_hidden_state",))
        return call.as_requested(output)

    def _stack_for(self, arguments: dict[str, Any]) -> tuple[TokenLayout, ...]:
        if (tokens := tokens_of(arguments)) is None or tokens.ndim < 2:
            return ()
        rows, length = tokens.shape[:2]
        sources = [source for source in self._sources if source.applies(rows, length)]
        if not sources or not self._accepts(arguments):
            return ()
        stack: list[TokenLayout] = []
        for source in sources:
            if (layout := source.layout_for(arguments, stack, rows, length)) is not None:
                stack.append(layout)
                rows, length = layout.local_shape
        return tuple(stack)

    def _accepts(self, arguments: dict[str, Any]) -> bool:
        flags = [name for name in (*arguments, "output_attentions") if name.startswith("output_")]
        reasons = [name for name in flags if name not in _RESTORED_OUTPUTS and self._asks_for(name, arguments)]
        reasons += [
            name for name in ("encoder_hidden_states", "cross_attention_states") if arguments.get(name) is not None
        ]
        if reasons:
            log.warn_once(f"A forward pass with {reasons[0]} runs without {self.setting}, on the whole batch.")
        fills_cache = arguments.get("use_cache") and not torch.is_grad_enabled()
        return not (reasons or fills_cache or continues_a_cache(arguments))

    def _asks_for(self, output: str, arguments: dict[str, Any]) -> bool:
        given = arguments.get(output)
        return bool(getattr(self._parts.config, output, False) if given is None else given)

    def _choose_modules(self, stack: tuple[TokenLayout, ...], returns_hidden_states: bool) -> Layouts:
        """A hook may be on one rank only, and the ranks that share the batch must all treat its module alike."""
        off = self._always_whole | {self._names[module] for module, switch in self.switches.items() if not switch.is_on}
        if all(layout.is_chosen_by_script for layout in stack):
            return Layouts(stack, frozenset(off))
        hooked = {self._names[module] for module in self.switches if self._has_hooks_inside(module)}
        watched = {self._names[module] for module in self.switches if returns_hidden_states or has_own_hooks(module)}
        parts = self._parts
        if any(each is not None and has_own_hooks(each) for each in (parts.decoder, parts.backbone, parts.head)):
            watched |= self._last_modules
        for layout in stack:
            of_ranks = layout.from_each_rank((sorted(hooked), sorted(watched)), "the script's hooks")
            hooked, watched = (set().union(*names) for names in zip(*of_ranks, strict=True))
        return Layouts(stack, frozenset(off | hooked), frozenset(watched))

    def _has_hooks_inside(self, module: nn.Module) -> bool:
        if has_inner_hooks(module):
            self.note_hooks(module)
            return True
        if is_hooked := any(map(has_gradient_hooks, module.parameters())):
            log.warn_once(
                f"A weight of {type(module).__name__} has a gradient hook, which must see the whole gradient. So that "
                f"module gets whole tensors, and {self.setting} {self.cost}. To avoid this, edit .grad after backward.",
                any_rank=True,
            )
        return is_hooked


def continues_a_cache(arguments: dict[str, Any]) -> bool:
    caches = [arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None]
    for cache in caches:
        if setting := getattr(cache, _LEFT_EMPTY, None):
            raise UsageError(
                f"This cache is empty, since it comes from a forward pass with {setting}. "
                "To fill a cache, pass use_cache=True under torch.no_grad(), or call generate()."
            )
    return bool(caches)


def _whole_router_logits(logits: Tensor, layouts: Layouts) -> Tensor:
    """A load-balancing loss is not a sum over tokens, so it needs them all. Rows may be flattened with the tokens."""
    rows, length = layouts.local_shape
    if logits.shape[:-1].numel() != rows * length:
        return logits
    whole = layouts.as_whole(logits.reshape(rows, length, -1), 1).whole()
    return whole.flatten(0, 1) if logits.ndim == 2 else whole


def _compact_output(hidden: Tensor, layouts: Layouts) -> Tensor:
    """A plain tensor, with zeros in the dropped slots even if the last module has computed the whole batch.

    Only slices stay deferred, for the chunked loss, and only if each of their tokens has one label.
    """
    if isinstance(hidden, LocalTokens):
        return hidden.whole() if len(layouts.stack) == 1 or layouts.shares_tokens else hidden
    first = Layouts(layouts.stack[:1])
    return first.as_whole(first.select(hidden, 1), 1).whole() if hidden.shape[:2] == first.shape else hidden
