"""`truezero.chunked_loss`: the head and the model's own loss function run on a chunk of tokens at a time.

The head returns `Logits`, which only note what the model does to them, such as a soft cap or a scale. The loss
function then repeats that on each chunk. If the model does anything else with them, they are computed whole.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truezero import log, torch_private
from truezero.intercept.patching import patched
from truezero.parallel import survey
from truezero.parallel.anatomy import Anatomy, argument_names, by_name
from truezero.parallel.deferred import Deferred, Operation
from truezero.parallel.randomness import RandomState
from truezero.parallel.script_hooks import script_hooks_off
from truezero.parallel.sequence.slices import Sliced
from truezero.parallel.tiles import Tiles, in_tiles
from truezero.sharding.chain import Link, Order

_LOSS_ARGUMENTS = ["logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels"]
# In bytes. Hidden states up to this size are gathered at once, so that one rank of a group can read logits alone.
_MOST_GATHERED = 1 << 30


class ChunkedLoss:
    """The state that the wrappers of the model, its head and its loss function share."""

    def __init__(self, anatomy: Anatomy, cleanup: contextlib.ExitStack) -> None:
        # Tokens per chunk. 0 turns chunking off; under sequence parallelism each rank still takes only its own slice.
        self.tokens = 0
        self._has_warned = False
        self.name = type(anatomy.model).__name__
        # While a forward pass with labels runs: the logits that it has made, each from the one before.
        self.deferred: list[Logits] | None = None
        assert anatomy.head is not None
        torch_private.hide_from_compiler(Logits)
        _Model(self, argument_names(type(anatomy.model).forward)).install(cleanup, anatomy.model)
        _Head(self, anatomy.head).install(cleanup, anatomy.head)
        _Loss(self).install(cleanup, anatomy.model, "loss_function")

    def fall_back(self, reason: str) -> None:
        if self.tokens and not self._has_warned:
            self._has_warned = True
            log.warn_once(f"{self.name} {reason}, so chunked_loss cannot help, and the logits are held whole.")


class _Model(Link):
    order = Order.CHUNKED_LOSS

    def __init__(self, state: ChunkedLoss, names: list[str]) -> None:
        self._state, self._names = state, names

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if by_name(self._names, args, kwargs).get("labels") is None:
            return self.inner(*args, **kwargs)
        outer, self._state.deferred = self._state.deferred, []
        try:
            output = self.inner(*args, **kwargs)
            if self._state.deferred:
                self._hand_over(self._state.deferred)
            return output
        finally:
            self._state.deferred = outer

    @torch_private.never_compiled
    def _hand_over(self, deferred: "list[Logits]") -> None:
        if not all(logits.is_untouched for logits in deferred):
            self._state.fall_back("does more with its logits than to scale them, or its loss_function was replaced")
        for logits in deferred:
            logits.deferred = None
        if deferred[-1].is_untouched:
            deferred[-1].prepare_for_reading()


class _Head(Link):
    order = Order.CHUNKED_LOSS

    def __init__(self, state: ChunkedLoss, head: nn.Module) -> None:
        self._state, self._head = state, head
        self._is_tokenwise: bool | None = None

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._state.deferred is None or kwargs or len(args) != 1 or args[0].ndim != 3:
            return self.inner(*args, **kwargs)
        hidden = args[0]
        positions = max(self._state.tokens // max(len(hidden), 1), 1) if self._state.tokens else hidden.shape[1]
        if positions >= hidden.shape[1] and not isinstance(hidden, Sliced):
            return self.inner(hidden)
        return self._defer(hidden, positions)

    @torch_private.never_compiled
    def _defer(self, hidden: Tensor, positions: int) -> Tensor:
        if self._is_tokenwise is None:
            self._is_tokenwise = self._try_head(hidden)
        if not self._is_tokenwise:
            self._state.fall_back("has a head that mixes tokens")
            return self.inner(hidden)
        with RandomState(hidden.device).replayed(), torch.no_grad():
            sample = self.inner(torch.zeros(1, 1, hidden.shape[2], dtype=hidden.dtype, device=hidden.device))
        return Logits.of(
            hidden, Tiles(self._head, self.inner, hidden.device, 1, positions), sample, self._state.deferred
        )

    def _try_head(self, like: Tensor) -> bool:
        length, width = survey.SHORTEST, like.shape[2]
        autocast = torch.get_autocast_dtype(like.device.type) if torch.is_autocast_enabled(like.device.type) else None
        with (
            patched(self, "is_on", False),
            survey.trial_runs(self._head, autocast),
            script_hooks_off(self._head),
        ):
            hidden = torch.arange(length * width, device=like.device).sin().to(like.dtype).view(1, length, width)
            return survey.is_tokenwise(self._head, survey.Call((hidden,), {}, self.inner(hidden)), length)


class Logits(Deferred):
    hidden: Tensor
    # From hidden states to these logits.
    tiles: Tiles
    # The logits of one token, for their width and dtype.
    sample: Tensor
    # `ChunkedLoss.deferred`, until the forward pass ends.
    deferred: "list[Logits] | None"

    @staticmethod
    def of(hidden: Tensor, tiles: Tiles, sample: Tensor, deferred: "list[Logits] | None") -> Tensor:
        assert deferred is not None
        deferred.append(logits := _DeferLogits.apply(tiles, sample, hidden, *tiles.params))
        logits.hidden, logits.tiles, logits.sample, logits.deferred = hidden, tiles, sample, deferred
        return logits

    def compute(self) -> Tensor:
        with self.tiles.as_at_first():
            return self.tiles.compute([_plain(self.hidden)])

    def then(self, operation: Operation) -> Tensor | None:
        if self.deferred is None:
            return None
        before = self.tiles.function
        tiles = Tiles(self.tiles.module, lambda hidden: operation(before(hidden)), self.device, 1, self.tiles.size)
        return Logits.of(self.hidden, tiles, operation(self.sample), self.deferred)

    def prepare_for_reading(self) -> None:
        """Scripts read logits after the step, to report an accuracy, and on one rank only."""
        self.tiles.keep_present_values()
        if isinstance(self.hidden, Sliced) and self.hidden.numel() * self.hidden.dtype.itemsize <= _MOST_GATHERED:
            self.hidden.plain_values()


def _plain(hidden: Tensor) -> Tensor:
    return hidden.plain_values() if isinstance(hidden, Deferred) else hidden


class _DeferLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: Tiles, sample: Tensor, hidden: Tensor, *params: Tensor) -> Tensor:
        ctx.tiles, ctx.hidden = tiles, hidden
        return Logits.like((*hidden.shape[:2], *sample.shape[2:]), sample.dtype, sample.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.tiles.gradients([_plain(ctx.hidden)], ctx.needs_input_grad[2:3], gradient)


class _Loss(Link):
    order = Order.CHUNKED_LOSS

    def __init__(self, state: ChunkedLoss) -> None:
        self._state = state
        # The verdict holds while the keywords' names and their coefficients and switches stay as they were.
        self._checked_for: dict[str, Any] | None = None
        self._is_additive = False

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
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
        options = {name: isinstance(value, float | bool | str) and value for name, value in keywords.items()}
        if options != self._checked_for:
            self._checked_for, self._is_additive = options, self._adds_up_over_tokens(logits, keywords)
        if not self._is_additive:
            return None
        targets, loss_of = self._for_chunks(given.to(logits.device), keywords)
        tiles, hidden = logits.tiles, logits.hidden
        head = tiles.function

        def of_chunk(states: Tensor, chunk_targets: Tensor) -> Tensor:
            return loss_of(head(states), chunk_targets)

        if not (isinstance(hidden, Sliced) and hidden.is_untouched):
            whole = hidden.whole() if isinstance(hidden, Sliced) else hidden
            return in_tiles(tiles.module, of_chunk, [whole, targets], 1, tiles.size)
        slicing = hidden.slicing
        with slicing.own_random_numbers():
            share = in_tiles(tiles.module, of_chunk, [hidden.local, slicing.own(targets, 1)], 1, tiles.size)
        return slicing.sum(share, "the loss").clone()  # Models add their auxiliary loss in place.

    def _for_chunks(self, labels: Tensor, keywords: dict[str, Any]) -> tuple[Tensor, Callable[..., Tensor]]:
        """The shifted labels, and the function that gives a chunk's share of the loss."""
        ignored = keywords.get("ignore_index", -100)
        targets = labels if "shift_labels" in keywords else nn.functional.pad(labels[:, 1:], (0, 1), value=ignored)
        keywords = {"num_items_in_batch": (targets != ignored).sum()} | keywords

        def loss_of(logits: Tensor, chunk: Tensor) -> Tensor:
            return self.inner(logits, chunk, **keywords | {"shift_labels": chunk})

        return targets, loss_of

    def _adds_up_over_tokens(self, like: Logits, keywords: dict[str, Any]) -> bool:
        """Compares the function's own result on ten tokens with the sum over two chunks."""
        width, device = like.shape[2], like.device
        logits = (3 * torch.arange(10 * width, device=device).sin()).view(2, 5, width)
        labels = (7 * torch.arange(10, device=device) % width).view(2, 5)
        labels[0, 1:3] = keywords.get("ignore_index", -100)
        made_up = {"shift_labels": labels, "num_items_in_batch": torch.full((), 7, device=device)}
        keywords = {name: made_up.get(name, value) for name, value in keywords.items()}
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"), RandomState(device).replayed():
                whole = self.inner(logits, labels, **keywords)
                targets, loss_of = self._for_chunks(labels, keywords)
                chunks = zip(logits.split(3, 1), targets.split(3, 1), strict=True)
                summed = sum(loss_of(chunk.contiguous(), wanted.contiguous()) for chunk, wanted in chunks)
                differs = bool(((summed - whole).abs() / whole.abs()).nan_to_num(1.0) > 1e-5)
        except Exception:  # Whatever the function raises. If it is no fault of the chunks, it does so again.
            differs = True
        if differs:
            self._state.fall_back("has a loss_function that is not a sum over tokens divided by num_items_in_batch")
        return not differs
