"""Splits one model's sequences: decides for each forward pass whether to split, and restores its outputs.

A pass goes through up to three modules, and the script may call any of them. Where two are the same module, one call
does the work of both.

                            whole batches                       sliced batches (Ulysses)
    model (head and loss)   compare the ranks' batches          exchange the slices' lengths
    backbone (and towers)                                       gather the inputs; return this rank's slice
    decoder (blocks)        `LayoutDecoder` asks for `Slices`   the same
"""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from truezero import log
from truezero.errors import UsageError
from truezero.sharding.chain import Link, Order
from truezero.transforms.base.forward_call import CallLink, ForwardCall, map_output, tokens_of
from truezero.transforms.base.model_parts import ModelParts
from truezero.transforms.layout.decoder import continues_a_cache
from truezero.transforms.layout.token_layout import LocalTokens, TokenLayout
from truezero.transforms.sequence import batches, fused_heads
from truezero.transforms.sequence.groups import groups
from truezero.transforms.sequence.losses import SHARE_OF_LABELS
from truezero.transforms.sequence.other_models import other_models
from truezero.transforms.sequence.random_draws import adopt_first_state, drawing_alike
from truezero.transforms.sequence.slices import Slices


class _Pass(enum.Enum):
    NONE = enum.auto()
    UNSPLIT = enum.auto()
    # Split, and what the inputs are at this point.
    INPUTS_SLICED = enum.auto()
    INPUTS_WHOLE = enum.auto()


class SequenceSplit:
    """The source of a decoder's `Slices`. It follows a pass from the model down, and its subclasses begin one."""

    setting = Slices.setting
    # The present pass's.
    _slices: Slices

    def __init__(self, parts: ModelParts, ranks: tuple[int, ...], cleanup: contextlib.ExitStack) -> None:
        self.parts, self.ranks, self._pass = parts, ranks, _Pass.NONE
        for module in dict.fromkeys((parts.decoder, parts.backbone, parts.model)):
            _Entry(self.run, module).install(cleanup, module)
            other_models.split_modules.add(module)
            cleanup.callback(other_models.split_modules.discard, module)
        if hasattr(parts.model, "generate"):
            _Generate(self).install(cleanup, parts.model, "generate")

    def applies(self, rows: int, length: int) -> bool:
        return self._pass is _Pass.INPUTS_WHOLE and length >= len(self.ranks)

    def layout_for(
        self, arguments: dict[str, Any], earlier: Sequence[TokenLayout], rows: int, length: int
    ) -> Slices | None:
        if length < len(self.ranks):
            return None
        if (rows, length) == self._slices.shape:  # Under Ulysses they are the script's, and may be uneven.
            return self._slices
        return Slices.even(self.ranks, rows, length, has_whole_loss=self._slices.has_whole_loss)

    def average(self, values: Tensor) -> Tensor:
        if self._pass is not _Pass.INPUTS_WHOLE:
            return values
        return self._slices.sum(values, "the results of a proof") / len(self.ranks)

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        """Inside, each rank runs the model by itself."""
        return self._in(_Pass.UNSPLIT)

    @contextlib.contextmanager
    def _in(self, state: _Pass) -> Iterator[None]:
        outer, self._pass = self._pass, state
        try:
            yield
        finally:
            self._pass = outer

    def run(self, forward: ForwardCall) -> Any:
        if self._pass is not _Pass.NONE:
            return self._continue(forward)
        tokens = tokens_of(forward.arguments)
        if tokens is None or not self._splits(forward.arguments):
            with self.suspended():
                return forward.run()
        return self._begin(forward, tokens)

    def _splits(self, arguments: dict[str, Any]) -> bool:
        raise NotImplementedError

    def _begin(self, forward: ForwardCall, tokens: Tensor) -> Any:
        raise NotImplementedError

    def _continue(self, forward: ForwardCall) -> Any:
        return forward.run()


class WholeBatches(SequenceSplit):
    """`truezero.sequence_parallel`: the ranks pass the same batch, and each gets the whole output."""

    def _splits(self, arguments: dict[str, Any]) -> bool:
        has_cache = continues_a_cache(arguments)
        if has_cache and torch.is_grad_enabled() and self.parts.model.training:
            log.warn_once("A forward pass with a cache is not split: each rank computes the whole sequence.")
        return not has_cache

    def _begin(self, forward: ForwardCall, tokens: Tensor) -> Any:
        batches.check_same_batch(self.ranks, forward.arguments)
        self._slices = slices = Slices.even(self.ranks, *tokens.shape[:2])
        adopt_first_state(slices)
        sharing_head = fused_heads.sharing_tokens(fused_heads.IN_FORWARD, self.ranks, self.parts.head)
        with self._in(_Pass.INPUTS_WHOLE), sharing_head:
            output = forward.replacing(batches.sharing_gradients(slices, forward.arguments)).run()
        return map_output(output, lambda each: each.whole() if isinstance(each, LocalTokens) else each)


class SlicedBatches(SequenceSplit):
    """Ulysses: each rank passes its slice, and gets that slice's logits and loss."""

    def _splits(self, arguments: dict[str, Any]) -> bool:
        expects_whole = groups.ulysses_attention == "in training" and not self.parts.model.training
        if expects_whole and not other_models.is_slice(tokens_of(arguments)):
            return False
        if (has_cache := continues_a_cache(arguments)) and torch.is_grad_enabled():
            raise UsageError("Ulysses cannot train with a cache, as prefix tuning does. Use LoRA, or sp_size 1.")
        return not has_cache

    def _begin(self, forward: ForwardCall, tokens: Tensor) -> Any:
        arguments = forward.arguments
        has_labels = self.parts.head is not None and arguments.get("labels") is not None
        if has_labels and arguments.get("shift_labels") is None:
            raise UsageError(
                "Under Ulysses the model got labels without shift_labels, so this batch is either no slice, or each "
                "slice would lose its last target. Take batches from UlyssesSPDataLoaderAdapter, or shift the labels "
                "before you slice them and pass them as both. To evaluate whole sequences, set disable_in_eval."
            )
        other_models.note_input_of_split_model(tokens)
        self._slices = batches.slices_of_script(self.ranks, tokens)
        with self._in(_Pass.INPUTS_SLICED):
            output = self._continue(forward)
        if has_labels and arguments.get("num_items_in_batch") is None:
            self._note_share_of_labels(output[0], arguments)
        return output

    def _note_share_of_labels(self, loss: Any, arguments: dict[str, Any]) -> None:
        """Mark the loss with its slice's share of the labels. Only transformers' own loss is known to be a mean."""
        source = getattr(self.parts.model.loss_function, "__module__", None) or ""
        if loss.grad_fn is not None and source.startswith("transformers."):
            labelled = (arguments["shift_labels"] != arguments.get("ignore_index", -100)).sum()
            of_group = self._slices.sum(labelled, "the number of labels")
            loss.grad_fn.metadata[SHARE_OF_LABELS] = loss.output_nr, labelled / of_group.clamp(min=1)

    def _continue(self, forward: ForwardCall) -> Any:
        if self._pass is not _Pass.INPUTS_SLICED:
            return forward.run()
        if forward.module in (self.parts.backbone, self.parts.decoder):
            return self._run_backbone(forward)
        # The router logits will be those of the whole sequence, and the auxiliary loss masks them.
        names = ("attention_mask",) if hasattr(self.parts.config, "output_router_logits") else ()
        forward = forward.replacing(batches.gathered_inputs(self._slices, forward.arguments, names))
        if not names or any(forward.arguments.get(name) is None for name in ("labels", "num_items_in_batch")):
            return forward.run()
        return forward.as_requested(self._sharing_auxiliary_loss(forward))

    def _sharing_auxiliary_loss(self, forward: ForwardCall) -> Any:
        """Divided by the whole group's labels, the slices' losses add up. So each may hold only a share of this one."""
        output, arguments = forward.adding(return_dict=True).run(), forward.arguments
        sources = (self.parts.model, self.parts.config)
        factors = (getattr(each, name, None) for each in sources for name in ("router_aux_loss_coef", "aux_loss_coef"))
        factor = next((each for each in factors if each is not None), None)
        if factor and isinstance(getattr(output, "aux_loss", None), Tensor):
            shifted = arguments.get("shift_labels")
            labels = arguments["labels"][..., 1:] if shifted is None else shifted
            of_group = self._slices.sum((labels != -100).sum(), "the number of labels")
            is_share = of_group <= torch.as_tensor(arguments["num_items_in_batch"]).to(of_group.device)
            output.loss = output.loss - is_share * (factor * (1 - 1 / len(self.ranks))) * output.aux_loss
        return output

    def _run_backbone(self, forward: ForwardCall) -> Any:
        whole = forward.replacing(batches.gathered_inputs(self._slices, forward.arguments))
        with self._in(_Pass.INPUTS_WHOLE), drawing_alike(self._slices):
            output = whole.adding(return_dict=True).run()
        return forward.as_requested(batches.own_hidden_states(output, self._slices))


class _Entry(CallLink):
    order = Order.BATCH


class _Generate(Link):
    """Each rank generates for itself."""

    order = Order.BATCH

    def __init__(self, split: SequenceSplit) -> None:
        self._split = split

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._split.suspended():
            return self.inner(*args, **kwargs)
