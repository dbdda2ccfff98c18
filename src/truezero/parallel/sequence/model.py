"""Splits one model's sequences: decides for each forward pass whether to split, and restores its outputs.

A pass goes through up to three modules, and the script may call any of them. Where two are the same module, one call
does the work of both.

                            whole batches                     sliced batches (Ulysses)
    model (head and loss)   compare the ranks' batches        exchange the slices' lengths
    backbone (and towers)                                     gather the inputs; return this rank's slice
    decoder (blocks)        hand the blocks their `Slicing`   the same
"""

import contextlib
import enum
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truezero import log, torch_private
from truezero.errors import UsageError
from truezero.execution.runtime import runtime
from truezero.parallel.anatomy import Anatomy, argument_names
from truezero.parallel.sequence import batches, blocks
from truezero.parallel.sequence.forward_call import ForwardCall
from truezero.parallel.sequence.losses import SHARE_OF_LABELS
from truezero.parallel.sequence.other_models import other_models
from truezero.parallel.sequence.planning import SplitPlan
from truezero.parallel.sequence.slices import KEYWORD, Sliced, Slicing
from truezero.sharding.chain import Link, Order

# transformers collects other outputs inside the blocks, where we could not make them whole.
_GATHERED_OUTPUTS = ("output_hidden_states", "output_router_logits")


class _Pass(enum.Enum):
    NONE = enum.auto()
    UNSPLIT = enum.auto()
    # Split, and what the inputs are at this point.
    INPUTS_SLICED = enum.auto()
    INPUTS_WHOLE = enum.auto()


class SequenceSplit:
    """What both kinds of batches share. Subclasses begin a pass."""

    def __init__(
        self, anatomy: Anatomy, ranks: tuple[int, ...], plan: SplitPlan, cleanup: contextlib.ExitStack
    ) -> None:
        self.anatomy, self.ranks, self._cleanup = anatomy, ranks, cleanup
        self.split_blocks = {block for block, each in zip(anatomy.blocks, plan.blocks, strict=True) if each.is_split}
        self._pass, self._slicing = _Pass.NONE, Slicing(ranks, 0, (), {})
        self._embedding = blocks.SplitEmbedding()
        self._empty_caches: weakref.WeakSet[Any] = weakref.WeakSet()
        torch_private.hide_from_compiler(Sliced)
        if plan.splits_embedding:
            self._embedding.install(cleanup, anatomy.decoder.get_input_embeddings())
        for name in plan.tokenwise:
            blocks.OnSlice().install(cleanup, anatomy.decoder.get_submodule(name))
        for block, each in zip(anatomy.blocks, plan.blocks, strict=True):
            (blocks.SplitBlock(block) if each.is_split else blocks.WholeBlock()).install(cleanup, block)
            for name in each.gathered_layers:
                blocks.GatheredMixer().install(cleanup, block.get_submodule(name))
        for module in dict.fromkeys((anatomy.decoder, anatomy.backbone, anatomy.model)):
            _Entry(self, module).install(cleanup, module)
            other_models.split_modules.add(module)
            cleanup.callback(other_models.split_modules.discard, module)
        if hasattr(anatomy.model, "generate"):
            _Generate(self).install(cleanup, anatomy.model, "generate")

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
        tokens = batches.tokens_of(forward.arguments)
        if tokens is None or not self._applies(forward.arguments):
            with self.suspended():
                return forward.run()
        return self._begin(forward, tokens)

    def _applies(self, arguments: dict[str, Any]) -> bool:
        raise NotImplementedError

    def _begin(self, forward: ForwardCall, tokens: Tensor) -> Any:
        raise NotImplementedError

    def _continue(self, forward: ForwardCall) -> Any:
        if self._pass is _Pass.INPUTS_WHOLE and forward.module is self.anatomy.decoder:
            return self._run_decoder(forward)
        return forward.run()

    def _run_decoder(self, forward: ForwardCall) -> Any:
        arguments, slicing = forward.arguments, self._slicing
        if (tokens := batches.tokens_of(arguments)) is None or not self._can_split(arguments, tokens):
            return forward.run()
        if tokens.shape[1] != slicing.length:  # The backbone has added tokens.
            slicing = batches.even_slicing(self.ranks, tokens.shape[1])
        for block in filter(blocks.CheckpointOfSlice.is_needed, self.anatomy.blocks):  # Scripts enable it at any time.
            blocks.CheckpointOfSlice().install(self._cleanup, block, "_gradient_checkpointing_func")
        self._embedding.tokens, self._embedding.slicing = arguments.get("input_ids"), slicing
        try:
            output = forward.adding(return_dict=True, **{KEYWORD: slicing}).run()
        finally:
            self._embedding.tokens = None
        self._empty_caches.update(output[name] for name in output if name in blocks.CACHE_NAMES)
        batches.map_output(output, lambda each: _whole_router_logits(each, slicing, len(tokens)), ("router_logits",))
        return forward.as_requested(output)

    def _can_split(self, arguments: dict[str, Any], tokens: Tensor) -> bool:
        flags = {"output_attentions": getattr(self.anatomy.config, "output_attentions", False)} | arguments
        outputs = [name for name, on in flags.items() if name.startswith("output_") and on]
        reasons = [name for name in outputs if name not in _GATHERED_OUTPUTS]
        reasons += [name for name in ("encoder_hidden_states", "cross_attention_states") if flags.get(name) is not None]
        if reasons:
            log.warn_once(f"A forward pass with {reasons[0]} is not split: each rank computes the whole sequence.")
        fills_cache = arguments.get("use_cache") and not torch.is_grad_enabled()
        return not reasons and not fills_cache and tokens.shape[1] >= len(self.ranks)

    def _continues_a_cache(self, arguments: dict[str, Any]) -> bool:
        caches = [arguments[name] for name in blocks.CACHE_NAMES if arguments.get(name) is not None]
        if any(cache is empty for cache in caches for empty in self._empty_caches):
            raise UsageError(
                "This cache is empty, since it comes from a forward pass that sequence_parallel has split. "
                "To fill a cache, pass use_cache=True under torch.no_grad(), or call generate()."
            )
        return bool(caches)


class WholeBatches(SequenceSplit):
    """`truezero.sequence_parallel`: the ranks pass the same batch, and each gets the whole output."""

    def _applies(self, arguments: dict[str, Any]) -> bool:
        has_cache = self._continues_a_cache(arguments)
        if has_cache and torch.is_grad_enabled() and self.anatomy.model.training:
            log.warn_once("A forward pass with a cache is not split: each rank computes the whole sequence.")
        return not has_cache

    def _begin(self, forward: ForwardCall, tokens: Tensor) -> Any:
        batches.check_same_batch(self.ranks, forward.arguments)
        self._slicing = batches.even_slicing(self.ranks, tokens.shape[1])
        with self._in(_Pass.INPUTS_WHOLE):
            output = self._continue(forward.replacing(batches.sharing_gradients(self._slicing, forward.arguments)))
        return batches.map_output(output, lambda each: each.whole() if isinstance(each, Sliced) else each)


class SlicedBatches(SequenceSplit):
    """Ulysses: each rank passes its slice, and gets that slice's logits and loss."""

    def _applies(self, arguments: dict[str, Any]) -> bool:
        expects_whole = runtime.ulysses_attention == "in training" and not self.anatomy.model.training
        if expects_whole and not other_models.is_slice(batches.tokens_of(arguments)):
            return False
        if (has_cache := self._continues_a_cache(arguments)) and torch.is_grad_enabled():
            raise UsageError("Ulysses cannot train with a cache, as prefix tuning does. Use LoRA, or sp_size 1.")
        return not has_cache

    def _begin(self, forward: ForwardCall, tokens: Tensor) -> Any:
        arguments = forward.arguments
        has_labels = self.anatomy.head is not None and arguments.get("labels") is not None
        if has_labels and arguments.get("shift_labels") is None:
            raise UsageError(
                "Under Ulysses the model got labels without shift_labels, so this batch is either no slice, or each "
                "slice would lose its last target. Take batches from UlyssesSPDataLoaderAdapter, or shift the labels "
                "before you slice them and pass them as both. To evaluate whole sequences, set disable_in_eval."
            )
        other_models.note_input_of_split_model(tokens)
        self._slicing = batches.slicing_of_script(self.ranks, tokens)
        with self._in(_Pass.INPUTS_SLICED):
            output = self._continue(forward)
        if has_labels and arguments.get("num_items_in_batch") is None:
            self._note_share_of_labels(output[0], arguments)
        return output

    def _note_share_of_labels(self, loss: Any, arguments: dict[str, Any]) -> None:
        """Mark the loss with its slice's share of the labels. Only transformers' own loss is known to be a mean."""
        source = getattr(self.anatomy.model.loss_function, "__module__", None) or ""
        if loss.grad_fn is not None and source.startswith("transformers."):
            labelled = (arguments["shift_labels"] != arguments.get("ignore_index", -100)).sum()
            of_group = self._slicing.sum(labelled, "the number of labels")
            loss.grad_fn.metadata[SHARE_OF_LABELS] = loss.output_nr, labelled / of_group.clamp(min=1)

    def _continue(self, forward: ForwardCall) -> Any:
        if self._pass is not _Pass.INPUTS_SLICED:
            return super()._continue(forward)
        if forward.module in (self.anatomy.backbone, self.anatomy.decoder):
            return self._run_backbone(forward)
        # The router logits will be those of the whole sequence, and the auxiliary loss masks them.
        names = ("attention_mask",) if hasattr(self.anatomy.config, "output_router_logits") else ()
        forward = forward.replacing(batches.gathered_inputs(self._slicing, forward.arguments, names))
        if not names or any(forward.arguments.get(name) is None for name in ("labels", "num_items_in_batch")):
            return forward.run()
        return forward.as_requested(self._sharing_auxiliary_loss(forward))

    def _sharing_auxiliary_loss(self, forward: ForwardCall) -> Any:
        """Divided by the whole group's labels, the slices' losses add up. So each may hold only a share of this one."""
        output, arguments = forward.adding(return_dict=True).run(), forward.arguments
        sources = (self.anatomy.model, self.anatomy.config)
        factors = (getattr(each, name, None) for each in sources for name in ("router_aux_loss_coef", "aux_loss_coef"))
        factor = next((each for each in factors if each is not None), None)
        if factor and isinstance(getattr(output, "aux_loss", None), Tensor):
            shifted = arguments.get("shift_labels")
            labels = arguments["labels"][..., 1:] if shifted is None else shifted
            of_group = self._slicing.sum((labels != -100).sum(), "the number of labels")
            is_share = of_group <= torch.as_tensor(arguments["num_items_in_batch"]).to(of_group.device)
            output.loss = output.loss - is_share * (factor * (1 - 1 / len(self.ranks))) * output.aux_loss
        return output

    def _run_backbone(self, forward: ForwardCall) -> Any:
        whole = forward.replacing(batches.gathered_inputs(self._slicing, forward.arguments))
        with self._in(_Pass.INPUTS_WHOLE):
            output = self._continue(whole.adding(return_dict=True))
        return forward.as_requested(batches.own_hidden_states(output, self._slicing))


def _whole_router_logits(logits: Tensor, slicing: Slicing, rows: int) -> Tensor:
    """A load-balancing loss is not a sum over tokens, so it needs them all. Rows may be flattened with the tokens."""
    if logits.shape[:-1].numel() != rows * slicing.own_length:
        return logits
    whole = slicing.gather(logits.reshape(rows, slicing.own_length, -1), 1, "router logits")
    return whole.flatten(0, 1) if logits.ndim == 2 else whole


class _Entry(Link):
    order = Order.TOKEN_LAYOUT

    def __init__(self, split: SequenceSplit, module: nn.Module) -> None:
        self._split, self._module, self._names = split, module, argument_names(type(module).forward)

    @torch_private.never_compiled
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._split.run(ForwardCall(self._module, self.inner, self._names, args, kwargs))


class _Generate(Link):
    """Each rank generates for itself."""

    order = Order.TOKEN_LAYOUT

    def __init__(self, split: SequenceSplit) -> None:
        self._split = split

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._split.suspended():
            return self.inner(*args, **kwargs)
