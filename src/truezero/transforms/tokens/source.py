"""Decides, at each call of the decoder, which tokens to compute."""

import contextlib
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truezero import log, torch_private
from truezero.config.blocks import OwnSettings
from truezero.core.extension import Extension
from truezero.semantics.patching import patched
from truezero.sharding.chain import Order
from truezero.transforms.base.forward_call import CallLink, ForwardCall, tokens_of
from truezero.transforms.base.model_parts import ModelParts
from truezero.transforms.base.transform import is_proving
from truezero.transforms.layout.decoder import continues_a_cache
from truezero.transforms.layout.plan import LayoutPlan
from truezero.transforms.layout.token_layout import TokenLayout
from truezero.transforms.tokens.guard import PaddingGuard
from truezero.transforms.tokens.inputs import DecoderInputs, HostBatch
from truezero.transforms.tokens.layout import Compact
from truezero.transforms.tokens.masks import Masks
from truezero.transforms.tokens.sharing import EmbeddedIds, obstacle, randomness
from truezero.transforms.tokens.tree import TokenTree

KEYS = ("remove_padding", "share_prefixes", "balance_tokens")
_OWN_GRADIENT = "inputs_embeds needs a gradient, which each row must get for itself"


class CompactTokens(Extension):
    """The source of a decoder's `Compact` layouts.

    The decoder is not told which positions the loss will read. So links on the modules around it keep their calls,
    which have the labels. They also record the masks that are made meanwhile.
    """

    def __init__(
        self,
        root: nn.Module,
        parts: ModelParts,
        plan: LayoutPlan,
        options: OwnSettings,
        guard: PaddingGuard | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.setting = " with ".join([key for key in KEYS[:2] if getattr(options, key)] or KEYS[2:])
        self._root, self._parts, self._options, self._guard = root, parts, options, guard
        self._is_local = all(each.is_local and not each.whole_layers for each in plan.blocks)
        names = {module: name for name, module in parts.decoder.named_modules()}
        self.masks = Masks({names[block]: each for block, each in zip(parts.blocks, plan.blocks, strict=True)})
        # The plan of the decoder's last call, if that was read.
        self.tree: TokenTree | None = None
        # Each is told a call's slots, and the tokens that are left of them, before any block runs.
        self.watchers: list[Callable[[int, int], None]] = []
        # Set around a call of the decoder whose batch is on the host already.
        self.primed: HostBatch | None = None
        self._calls: list[ForwardCall] = []
        self._is_generating = False
        self._random_modules: set[str] = set()
        for module in dict.fromkeys((parts.decoder, parts.backbone, parts.model, root)):
            _Entry(self._enter, module).install(cleanup, module)
        self._embedded = EmbeddedIds()
        self._embedded.install(cleanup, parts.decoder.get_input_embeddings())
        if hasattr(parts.model, "generate"):
            _Entry(self._generate, parts.model).install(cleanup, parts.model, "generate")

    @property
    def has_causal_blocks(self) -> bool:
        """Whether blocks have run, and all have mixed tokens only by attention under a mask that we know."""
        return self._is_local and bool(self.masks.windows) and None not in self.masks.windows

    def _enter(self, call: ForwardCall) -> Any:
        if self._is_generating:
            return call.run()
        if call.module is self._parts.decoder:
            continues_a_cache(call.arguments)  # It refuses an empty one. A single token never gets as far as a layout.
        recording = contextlib.nullcontext() if self._calls else self.masks.recording()
        with recording, patched(self, "_calls", [*self._calls, call]), patched(self.masks, "has_layout", False):
            output = call.run()
        if self._guard and call.module is self._parts.decoder and call.arguments.get("attention_mask") is not None:
            self._guard.watch(output)
        return output

    def _generate(self, call: ForwardCall) -> Any:
        with patched(self, "_is_generating", True):
            return call.run()

    def applies(self, rows: int, length: int) -> bool:
        return not self._is_generating and rows > 0 and length > 1

    def average(self, values: Tensor) -> Tensor:
        return values

    def layout_for(
        self, arguments: dict[str, Any], earlier: Sequence[TokenLayout], rows: int, length: int
    ) -> Compact | None:
        tokens, options = tokens_of(arguments), self._options
        assert tokens is not None and not earlier
        inputs, self.tree = DecoderInputs.of(tokens, arguments, self.masks), None
        if inputs is None:
            log.warn_once(f"A forward pass with a mask or a per-row input of its own runs without {self.setting}.")
        elif inputs.real is not None or (options.share_prefixes and rows > 1):
            batch = self.primed or self.read(inputs)
            self.tree = None if self._may_be_continued(arguments, batch) else self.tree_for(arguments, inputs, batch)
        count = self.tree.tokens if self.tree and self.tree.tokens else rows * length
        for watcher in () if is_proving() else self.watchers:
            watcher(rows * length, count)
        if inputs is None or self.tree is None or count == rows * length:
            return None
        layout = Compact(self.tree, tokens.device, self.masks, self._guard, self._random_modules)
        self.masks.has_layout = True
        layout.trust(inputs.unknown_masks)
        if layout.shares_tokens and self._ids_given_to_model(tokens.shape[:2]) is None:
            self._embedded.refuse_gradient_by_row(tokens)
        return layout

    def _may_be_continued(self, arguments: dict[str, Any], batch: HostBatch) -> bool:
        """Whether this may begin a script's own decoding loop, which `fast` must not deprive of its cache."""
        options, parts = self._options, self._parts
        if is_proving() or any(getattr(options, key) and not options.is_implied(key) for key in KEYS[:2]):
            return False
        # The outermost call has the script's own wish. A model may hand its config's default on to its decoder.
        own = (call for call in self._calls if call.module in (parts.model, parts.backbone, parts.decoder))
        if any(call.arguments.get("use_cache") for call in itertools.islice(own, 1)):
            log.warn_once(f"A forward pass with use_cache=True runs without {self.setting}.")
            return True
        has_cache = arguments.get("use_cache") is None and getattr(parts.config, "use_cache", False)
        has_labels = any(call.arguments.get("labels") is not None for call in self._calls)
        if not has_cache or has_labels or not batch.real[:, -1].all():
            return False
        # A script may repeat a pass with a graph and the same seed, as GradCache does. Both must draw the same masks.
        return not torch.is_grad_enabled() or randomness(parts.decoder, self._random_modules) is not None

    def read(self, inputs: DecoderInputs) -> HostBatch:
        """The pass's one wait for the device."""
        share = self._options.share_prefixes
        if not is_proving():  # Its batch is not the one that the calls around it have.
            self._note_what_is_read(inputs)
            if share and inputs.tokens.requires_grad and torch.is_grad_enabled():
                # Equal values alone may come from different weights.
                if (ids := self._ids_given_to_model(inputs.tokens.shape[:2])) is not None:
                    inputs.blank = ~inputs.tokens.detach().flatten(2).any(2)
                elif (ids := self._embedded.ids_of(inputs.tokens)) is None:
                    return inputs.read(with_keys=share)._replace(obstacle=_OWN_GRADIENT)
                inputs.per_token.append(ids)
        return inputs.read(with_keys=share)

    def for_travel(self, batch: HostBatch, tokens: Tensor) -> HostBatch:
        """The batch as other ranks are to compute it. They cannot see whether the script asks for a row's gradient."""
        if tokens.requires_grad and torch.is_grad_enabled() and self._ids_given_to_model(tokens.shape[:2]) is None:
            return batch._replace(obstacle=_OWN_GRADIENT)
        return batch

    def tree_for(self, arguments: dict[str, Any], inputs: DecoderInputs, batch: HostBatch) -> TokenTree:
        kept = self._kept(batch)
        tree = TokenTree.of(batch.keys, batch.real, kept, share=self._options.share_prefixes, reach=batch.reach)
        reason = tree.is_shared and (batch.obstacle or obstacle(self._parts, arguments, inputs, self._random_modules))
        if reason:
            if not is_proving():
                log.warn_once(f"share_prefixes is left out while {reason}.")
            tree = TokenTree.of(batch.keys, batch.real, kept, share=False)
        return tree

    def _note_what_is_read(self, inputs: DecoderInputs) -> None:
        shape, parts = inputs.tokens.shape[:2], self._parts
        for call in self._calls:
            arguments = call.arguments
            for name in ("labels", "shift_labels"):
                if isinstance(labels := arguments.get(name), Tensor) and labels.shape == shape:
                    inputs.note_labels(labels, is_shifted=name == "shift_labels")
            if _may_read_any_column(call):
                inputs.note_all_needed()
            elif call.module is parts.model and parts.head is None and parts.model is not parts.backbone:
                # A sequence classifier reads the last id that is not its config's padding, whatever the mask says.
                ids, pad = arguments.get("input_ids"), getattr(parts.config, "pad_token_id", None)
                columns = torch.arange(shape[1], device=inputs.tokens.device).expand(shape)
                is_known = isinstance(ids, Tensor) and ids.shape == shape and pad is not None
                last = (columns * (ids != pad) if is_known else columns).amax(1, keepdim=True)
                inputs.note_needed(columns == last)
        if self._guard and inputs.needed is None and not inputs.tokens.requires_grad and self._is_frozen_below_a_head():
            log.warn_once("remove_padding is left out of calls with no labels while the decoder is frozen.")
            inputs.note_all_needed()

    def _is_frozen_below_a_head(self) -> bool:
        """No gradient would then tell the guard that the loss reads padding."""
        with torch_private.subclasses_off():
            return not _trains(self._parts.decoder) and _trains(self._root)

    def _ids_given_to_model(self, shape: torch.Size) -> Tensor | None:
        """A vision-language model makes its decoder's embeddings itself, from these."""
        for call in self._calls:
            if call.module in (self._parts.model, self._parts.backbone) and call.arguments.get("inputs_embeds") is None:
                ids = call.arguments.get("input_ids")
                return ids if isinstance(ids, Tensor) and ids.shape == shape else None
        return None

    def _kept(self, batch: HostBatch) -> np.ndarray:
        if not self._options.remove_padding:
            return np.ones_like(batch.real)
        if batch.needed is None:
            return batch.real
        needed = (batch.needed != 0) & ~batch.real
        return batch.real | (needed.any(1, keepdims=True) if self.padding_reads_its_row else needed)

    @property
    def padding_reads_its_row(self) -> bool:
        """With every key masked, some kernels give zeros. Others average over the whole row, padding included."""
        kernel = self._parts.config._attn_implementation or ""
        has_cudnn = self._parts.decoder.device.type == "cuda" and torch.backends.cuda.cudnn_sdp_enabled()
        gives_zeros = "flash" in kernel or (kernel == "sdpa" and not has_cudnn)
        return not (gives_zeros and self._is_local)


def _may_read_any_column(call: ForwardCall) -> bool:
    """A question-answering head takes a softmax over all columns. A text tower may pool padding, as SigLIP's does."""
    result = getattr(type(call.module).forward, "__annotations__", {}).get("return")
    return "start_positions" in call.names or bool(re.search(r"WithPooling\b", str(result)))


def _trains(module: nn.Module) -> bool:
    return any(param.requires_grad for param in module.parameters())


class _Entry(CallLink):
    order = Order.BATCH
