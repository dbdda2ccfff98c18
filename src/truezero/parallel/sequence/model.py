"""Splits one model's sequences: decides for each forward pass whether to split, and restores its outputs."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from truezero import log, torch_private
from truezero.errors import UsageError
from truezero.execution.runtime import runtime
from truezero.parallel.anatomy import Anatomy, argument_names, by_name, replace_arguments
from truezero.parallel.sequence import batches, blocks
from truezero.parallel.sequence.slices import KEYWORD, Sliced, Slicing
from truezero.sharding.wrapping import Wrapper

Arguments = dict[str, Any]
# Runs the wrapped `forward` with some arguments replaced, and with further keywords.
Forward = Callable[..., Any]

_GATHERED_OUTPUTS = ("output_hidden_states", "output_router_logits")


class SequenceSplit:
    """A forward pass goes through up to three modules, and the script may call any of them:

    - the model, with its head and loss;
    - its backbone, which may have a vision tower;
    - the decoder, whose blocks are split.

    Subclasses say what happens around them, for whole batches and for sliced ones.
    """

    def __init__(self, anatomy: Anatomy, ranks: tuple[int, ...]) -> None:
        self.anatomy, self.ranks = anatomy, ranks
        # Whether a forward pass is running, whether it is split, and how.
        self._is_running = self._splits = False
        self._slicing = Slicing(ranks, 0, (), {})
        self._split_blocks: set[nn.Module] = set()
        self._embedding = blocks.SplitEmbedding()
        self._empty_caches: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self, plans: list[list[str] | None], tokenwise: list[str], cleanup: contextlib.ExitStack) -> None:
        """`plans` and `tokenwise` come from `planning`."""
        anatomy, self._cleanup = self.anatomy, cleanup
        torch_private.hide_from_compiler(Sliced)
        wrappers: list[tuple[nn.Module, Wrapper]] = [(anatomy.decoder.get_input_embeddings(), self._embedding)]
        wrappers += [(anatomy.decoder.get_submodule(name), blocks.OnSlice()) for name in tokenwise]
        for block, gathered in zip(anatomy.blocks, plans, strict=True):
            self._split_blocks |= set() if gathered is None else {block}
            wrappers += [(block, blocks.WholeBlock() if gathered is None else blocks.SplitBlock(block))]
            wrappers += [(block.get_submodule(name), blocks.GatheredMixer()) for name in gathered or ()]
        for module in dict.fromkeys((anatomy.decoder, anatomy.backbone, anatomy.model)):
            wrappers += [(module, _Entry(self, module))]
        for module, wrapper in wrappers:
            wrapper.install(cleanup, module)
        if hasattr(anatomy.model, "generate"):
            _Generate(self).install(cleanup, anatomy.model, "generate")

    def is_split(self, block: nn.Module) -> bool:
        return block in self._split_blocks

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside, each rank runs the model by itself."""
        outer, self._is_running, self._splits = (self._is_running, self._splits), True, False
        try:
            yield
        finally:
            self._is_running, self._splits = outer

    def call(self, module: nn.Module, arguments: Arguments, forward: Forward) -> Any:
        if self._is_running:
            return self._inside(module, arguments, forward) if self._splits else forward({})
        tokens = batches.tokens_of(arguments)
        self._is_running, self._splits = True, False
        try:
            if tokens is None or not self._applies(arguments):
                return forward({})
            return self._outermost(module, arguments, tokens, forward)
        finally:
            self._is_running = False

    def _applies(self, arguments: Arguments) -> bool:
        raise NotImplementedError

    def _outermost(self, module: nn.Module, arguments: Arguments, tokens: Tensor, forward: Forward) -> Any:
        raise NotImplementedError

    def _inside(self, module: nn.Module, arguments: Arguments, forward: Forward) -> Any:
        """By now the inputs are whole."""
        tokens = batches.tokens_of(arguments)
        if module is not self.anatomy.decoder or tokens is None or not self._can_split(arguments, tokens):
            return forward({})
        slicing = self._slicing
        if tokens.shape[1] != slicing.length:  # The backbone has added tokens.
            slicing = batches.even_slicing(self.ranks, tokens.shape[1])
        for block in filter(blocks.CheckpointOfSlice.is_needed, self.anatomy.blocks):  # Scripts enable it at any time.
            blocks.CheckpointOfSlice().install(self._cleanup, block, "_gradient_checkpointing_func")
        self._embedding.tokens, self._embedding.slicing = arguments.get("input_ids"), slicing
        try:
            output = forward({}, **{KEYWORD: slicing, "return_dict": True})
        finally:
            self._embedding.tokens = None
        self._empty_caches.update(output[name] for name in output if name in blocks.CACHE_NAMES)
        batches.map_output(output, lambda each: _whole_router_logits(each, slicing, len(tokens)), ("router_logits",))
        return output if _returns_dict(module, arguments) else output.to_tuple()

    def _can_split(self, arguments: Arguments, tokens: Tensor) -> bool:
        config = self.anatomy.config
        flags = {"output_attentions": getattr(config, "output_attentions", False)} | arguments
        wanted = [
            name for name, on in flags.items() if name.startswith("output_") and name not in _GATHERED_OUTPUTS and on
        ]
        wanted += [name for name in ("encoder_hidden_states", "cross_attention_states") if flags.get(name) is not None]
        if wanted:
            log.warn_once(f"A forward pass with {wanted[0]} is not split: each rank computes the whole sequence.")
        fills_cache = arguments.get("use_cache") and not is_grad_enabled()
        return not wanted and not fills_cache and tokens.shape[1] >= len(self.ranks)

    def _continues_a_cache(self, arguments: Arguments) -> bool:
        caches = [arguments[name] for name in blocks.CACHE_NAMES if arguments.get(name) is not None]
        if any(cache is empty for cache in caches for empty in self._empty_caches):
            raise UsageError(
                "This cache is empty, since it comes from a forward pass that sequence_parallel has split. "
                "To fill a cache, pass use_cache=True under torch.no_grad(), or call generate()."
            )
        return bool(caches)


class WholeBatches(SequenceSplit):
    """`truezero.sequence_parallel`: the ranks pass the same batch, and each gets the whole output."""

    def _applies(self, arguments: Arguments) -> bool:
        if (has_cache := self._continues_a_cache(arguments)) and is_grad_enabled() and self.anatomy.model.training:
            log.warn_once("A forward pass with a cache is not split: each rank computes the whole sequence.")
        return not has_cache

    def _outermost(self, module: nn.Module, arguments: Arguments, tokens: Tensor, forward: Forward) -> Any:
        batches.check_same_batch(self.ranks, arguments)
        self._splits, self._slicing = True, batches.even_slicing(self.ranks, tokens.shape[1])
        inputs = batches.sharing_gradients(self._slicing, arguments)
        output = self._inside(module, arguments | inputs, lambda new, **more: forward(inputs | new, **more))
        return batches.map_output(output, lambda each: each.whole() if isinstance(each, Sliced) else each)


class SlicedBatches(SequenceSplit):
    """Ulysses: each rank passes its slice, and gets that slice's logits and loss."""

    def _applies(self, arguments: Arguments) -> bool:
        if runtime.ulysses_attention == "in training" and not self.anatomy.model.training:
            return False
        if (has_cache := self._continues_a_cache(arguments)) and is_grad_enabled():
            raise UsageError("Ulysses cannot train with a cache, as prefix tuning does. Use LoRA, or sp_size 1.")
        return not has_cache

    def _outermost(self, module: nn.Module, arguments: Arguments, tokens: Tensor, forward: Forward) -> Any:
        self._splits, self._slicing = True, batches.slicing_of_script(self.ranks, tokens)
        self._has_gathered = False
        return self._inside(module, arguments, forward)

    def _inside(self, module: nn.Module, arguments: Arguments, forward: Forward) -> Any:
        slicing = self._slicing
        if module is self.anatomy.model and module is not self.anatomy.backbone:
            # The router logits will be those of the whole sequence, and the auxiliary loss masks them.
            has_routers = hasattr(self.anatomy.config, "output_router_logits")
            return forward(batches.gathered_inputs(slicing, arguments, ("attention_mask",)) if has_routers else {})
        if self._has_gathered:
            return super()._inside(module, arguments, forward)
        inputs, self._has_gathered = batches.gathered_inputs(slicing, arguments), True
        try:
            output = super()._inside(
                module,
                arguments | inputs | {"return_dict": True},
                lambda new, **more: forward(inputs | new, **more | {"return_dict": True}),
            )
        finally:
            self._has_gathered = False
        batches.map_output(output, lambda each: slicing.own(each, 1), ("last_hidden_state", "hidden_states"))
        return output if _returns_dict(module, arguments) else output.to_tuple()


def _returns_dict(module: Any, arguments: Arguments) -> bool:
    wish = arguments.get("return_dict")
    return module.config.return_dict if wish is None else wish


def _whole_router_logits(logits: Tensor, slicing: Slicing, rows: int) -> Tensor:
    """A load-balancing loss is not a sum over tokens, so it needs them all. Rows may be flattened with the tokens."""
    if logits.shape[:-1].numel() != rows * slicing.own_length:
        return logits
    whole = slicing.gather(logits.reshape(rows, slicing.own_length, -1), 1, "router logits")
    return whole.flatten(0, 1) if logits.ndim == 2 else whole


class _Entry(Wrapper):
    def __init__(self, split: SequenceSplit, module: nn.Module) -> None:
        self._split, self._module, self._names = split, module, argument_names(type(module).forward)

    @torch_private.never_compiled
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        def forward(replaced: Arguments, **more: Any) -> Any:
            new_args, new_kwargs = replace_arguments(self._names, args, kwargs, replaced)
            return self.inner(*new_args, **new_kwargs | more)

        return self._split.call(self._module, by_name(self._names, args, kwargs), forward)


class _Generate(Wrapper):
    """Each rank generates for itself."""

    def __init__(self, split: SequenceSplit) -> None:
        self._split = split

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._split.suspended():
            return self.inner(*args, **kwargs)
