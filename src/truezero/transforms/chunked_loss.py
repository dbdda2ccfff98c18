"""`truezero.chunked_loss`: the head and the model's own loss function run on a chunk of tokens at a time.

The head returns `Logits`, which only note what the model does to them, such as a soft cap or a scale. The loss
function then repeats that on each chunk. If the model does anything else with them, they are computed whole.
`remove_padding` uses the same way to leave out the tokens that have no label.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truezero import generators, log, torch_private
from truezero.semantics.patching import patched
from truezero.sharding.chain import Link, Order, own_method
from truezero.transforms.base.model_parts import ModelParts, argument_names, by_name
from truezero.transforms.base.proof import Proof
from truezero.transforms.base.proof_batch import ProofBatch
from truezero.transforms.base.script_hooks import has_gradient_hooks, is_declared_tokenwise
from truezero.transforms.base.transform import Transform, is_proving
from truezero.transforms.base.trial import Subject
from truezero.transforms.labels import LabelCount, select_labelled_in_trl
from truezero.transforms.layout.token_layout import LocalTokens
from truezero.transforms.logits import Logits
from truezero.transforms.tiles import Tiles, in_tiles

_LOSS_ARGUMENTS = ["logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels"]
# The proof of a head computes this many logits at once, or two chunks if those are more.
_LOGITS_IN_A_PROOF = 1 << 23
# Selecting the labelled tokens does not pay if they are more than this share of the batch.
_MOST_LABELLED = 7 / 8


@dataclasses.dataclass
class _Reads:
    """How often the script reads deferred logits, and so has the head computed twice."""

    deferred: int = 0
    read: int = 0

    def note(self) -> None:
        self.read += 1

    @property
    def is_usual(self) -> bool:
        return self.read > max(1, self.deferred / 2)


class ChunkedLoss(Transform):
    """The state that the links on the model and on its head share."""

    cost = "holds the whole logits"

    def __init__(self, parts: ModelParts, proof: Proof, cleanup: contextlib.ExitStack, *, only_labels: bool) -> None:
        super().__init__()
        self.only_labels = only_labels
        self.set_chunks(0)
        # With and without gradients: scripts often read logits only to evaluate.
        self.reads = {True: _Reads(), False: _Reads()}
        self.model, self.proof, self.vocabulary = parts.model, proof, parts.config.vocab_size
        self._has_warned = False
        # While a forward pass with labels runs: the logits that it has made, each from the one before.
        self.deferred: list[Logits] | None = None
        # And the count of its labels, if the head is to compute only those.
        self.labels: LabelCount | None = None
        assert parts.head is not None
        if only_labels:
            select_labelled_in_trl(cleanup)
        torch_private.hide_from_compiler(Logits)
        self.switch(parts.head)
        _Model(self, argument_names(type(parts.model).forward)).install(cleanup, parts.model)
        _Head(self).install(cleanup, parts.head)

    def set_chunks(self, tokens: int) -> None:
        """0 turns chunking off. Under sequence parallelism each rank still takes only its own slice."""
        self.tokens = tokens
        self.setting = "remove_padding" if self.only_labels and not tokens else "chunked_loss"

    def fall_back(self, reason: str, like: Tensor, advice: str = "") -> None:
        if not self._has_warned:
            self._has_warned = True
            size = 4 * like.shape[:2].numel() * self.vocabulary
            log.warn_once(
                f"{type(self.model).__name__} {reason}, so {self.setting} cannot help with the head, and each rank "
                f"holds the whole logits: {size / 1e6:,.1f} MB in fp32 for this batch, and twice that again in "
                f"backward.{advice}"
            )


class _Model(Link):
    order = Order.CHUNKED_LOSS

    def __init__(self, state: ChunkedLoss, names: list[str]) -> None:
        self._state, self._names, self._loss = state, names, _Loss(state)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if (arguments := by_name(self._names, args, kwargs)).get("labels") is None:
            return self.inner(*args, **kwargs)
        with self._deferring(self._count_labels(arguments) if self._state.only_labels else None):
            return self.inner(*args, **kwargs)

    @torch_private.never_compiled
    def _count_labels(self, arguments: dict[str, Any]) -> LabelCount | None:
        """None unless the loss is known to leave out tokens with no label. One of the script's may count them."""
        labels = arguments["labels"] if arguments.get("shift_labels") is None else arguments["shift_labels"]
        if not isinstance(labels, Tensor) or not _is_own_loss(own_method(self.module, "loss_function")):
            return None
        if self._state.reads[torch.is_grad_enabled()].is_usual and not self._state.tokens:
            return None
        return LabelCount(labels, arguments.get("ignore_index", -100))

    @contextlib.contextmanager
    def _deferring(self, labels: LabelCount | None) -> Iterator[None]:
        """The loss function is looked up and wrapped for each call, since a script may replace it at any step."""
        state, function = self._state, self._state.model.loss_function
        with contextlib.ExitStack() as stack:
            own = own_method(self.module, "loss_function")
            if (_is_own_loss(own) or is_declared_tokenwise(own)) and function is not self._loss:
                self._loss.inner = function
                stack.enter_context(patched(self.module, "_loss_function", self._loss))
            stack.callback(setattr, state, "deferred", state.deferred)
            stack.callback(setattr, state, "labels", state.labels)
            state.deferred, state.labels = [], labels
            yield
            if state.deferred:
                self._hand_over(state.deferred)

    @torch_private.never_compiled
    def _hand_over(self, deferred: list[Logits]) -> None:
        if self._state.tokens and not all(logits.is_untouched for logits in deferred):
            self._state.fall_back("does more with its logits than to scale them", deferred[0])
        for logits in deferred:
            logits.deferred = None
        if deferred[-1].is_untouched:
            deferred[-1].prepare_for_reading()


def _is_own_loss(function: Any) -> bool:
    """Whether this is transformers' causal loss, unpatched."""
    losses = vars(sys.modules["transformers.loss.loss_utils"])
    own = (losses["ForCausalLMLoss"], losses["fixed_cross_entropy"])
    return function is own[0] and all(getattr(each, "__globals__", None) is losses for each in own)


class _Head(Link):
    order = Order.CHUNKED_LOSS

    def __init__(self, state: ChunkedLoss) -> None:
        self._state = state

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._state.deferred is None or kwargs or len(args) != 1 or args[0].ndim != 3:
            return self.inner(*args, **kwargs)
        hidden = args[0]
        positions = max(self._state.tokens // max(len(hidden), 1), 1) if self._state.tokens else hidden.shape[1]
        if positions >= hidden.shape[1] and not isinstance(hidden, LocalTokens) and not self._has_few_labels(hidden):
            return self.inner(hidden)
        return self._defer(hidden, positions) if self._may_defer(hidden, positions) else self.inner(hidden)

    @torch_private.never_compiled
    def _has_few_labels(self, hidden: Tensor) -> bool:
        labels = self._state.labels
        return labels is not None and int(labels) <= _MOST_LABELLED * hidden.shape[:2].numel()

    @torch_private.never_compiled
    def _may_defer(self, hidden: Tensor, positions: int) -> bool:
        state, head = self._state, self.module
        if is_proving():
            return False
        if not isinstance(state.model.loss_function, _Loss):
            advice = " If it is a sum over tokens divided by num_items_in_batch, wrap it in truezero.tokenwise."
            state.fall_back("has a loss_function that is not transformers' own causal loss", hidden, advice)
            return False
        is_hooked = any(map(has_gradient_hooks, head.parameters()))
        if isinstance(hidden, LocalTokens) and hidden.layouts.on_any_rank(is_hooked, "the head's hooks"):
            state.fall_back("has a gradient hook on a weight of its head, which would see only one slice", hidden)
            return False
        if getattr(own_method(head), "__func__", None) is not nn.Linear.forward:
            most = max(2 * state.tokens, _LOGITS_IN_A_PROOF // state.vocabulary)
            # The proof gathers the hidden states, so a whole group must need it, whatever each rank's budget chose.
            for layout in hidden.layouts.stack if isinstance(hidden, LocalTokens) else ():
                most = max(layout.from_each_rank(most, "the size of a chunk"))
            length = min(hidden.shape[1], most)
            subject = Subject(head, functools.partial(self._in_a_proof, min(positions, -(-length // 2))))
            state.proof.check(subject, [state], length, lambda: _part_of(hidden, most // length, length))
        return state.allows(head)

    def _in_a_proof(self, positions: int, hidden: Tensor) -> Tensor:
        is_on = self._state.switch(self.module).is_on
        return in_tiles(self.module, self.inner, [hidden], 1, positions) if is_on else self.inner(hidden)

    @torch_private.never_compiled
    def _defer(self, hidden: Tensor, positions: int) -> Tensor:
        assert self._state.deferred is not None
        with generators.starting_from({}, hidden.device), torch.no_grad():
            sample = self.inner(torch.zeros(1, 1, hidden.shape[2], dtype=hidden.dtype, device=hidden.device))
        tiles = Tiles(self.module, self.inner, hidden.device, 1, positions)
        (reads := self._state.reads[torch.is_grad_enabled()]).deferred += 1
        return Logits.of(hidden, tiles, sample, self._state.deferred, reads.note)


def _part_of(hidden: Tensor, rows: int, length: int) -> ProofBatch:
    values = hidden.plain_values() if isinstance(hidden, LocalTokens) else hidden
    return ProofBatch((values[:rows, :length].detach().requires_grad_(),), {})


class _Loss:
    """Stands in for the model's `loss_function` during a forward pass."""

    inner: Callable[..., Tensor]

    def __init__(self, state: ChunkedLoss) -> None:
        self._state = state

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        logits = args[0] if args else kwargs.get("logits")
        if isinstance(logits, Logits) and logits.is_untouched and (loss := self._chunked(args, kwargs)) is not None:
            return loss
        args, kwargs = torch_private.map_instances(Logits, Logits.whole, (args, kwargs))
        return self.inner(*args, **kwargs)

    @torch_private.never_compiled
    def _chunked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        keywords = by_name(_LOSS_ARGUMENTS, args, kwargs)
        logits, labels = keywords.pop("logits"), keywords.pop("labels", None)
        keywords = {name: value for name, value in keywords.items() if value is not None}
        given = keywords.get("shift_labels", labels)
        if not isinstance(given, Tensor) or given.shape != logits.shape[:2]:
            return None
        targets, loss_of = _for_chunks(self.inner, given.to(logits.device), keywords)
        tiles, hidden = logits.tiles, logits.hidden
        head, count = tiles.function, self._state.labels

        def of_chunk(states: Tensor, chunk_targets: Tensor) -> Tensor:
            return loss_of(head(states), chunk_targets)

        def summed(inputs: list[Tensor]) -> Tensor:
            size = tiles.size
            if count is not None and count.is_of(given, keywords.get("ignore_index", -100)):
                inputs, size = count.labelled(*inputs), size * len(hidden)
            return in_tiles(tiles.module, of_chunk, inputs, 1, size, self.inner)

        if isinstance(hidden, LocalTokens):
            layouts = hidden.layouts
            with layouts.computing("the head"):
                loss = layouts.sum(summed([layouts.select(each, 1) for each in (hidden, targets)]), "the loss")
        else:
            loss = summed([hidden, targets])
        return logits.behind(loss, lambda values: loss_of(values, targets.contiguous()))


def _for_chunks(function: Callable[..., Tensor], labels: Tensor, keywords: dict[str, Any]) -> tuple[Tensor, Any]:
    """The shifted labels, and the function that gives a chunk's share of the loss."""
    ignored = keywords.get("ignore_index", -100)
    targets = labels if "shift_labels" in keywords else nn.functional.pad(labels[:, 1:], (0, 1), value=ignored)
    keywords = {"num_items_in_batch": (targets != ignored).sum()} | keywords

    def loss_of(logits: Tensor, chunk: Tensor) -> Tensor:
        return function(logits, chunk, **keywords | {"shift_labels": chunk})

    return targets, loss_of
