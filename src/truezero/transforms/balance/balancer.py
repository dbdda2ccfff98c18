"""One call of the decoder under `balance_tokens`."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from truezero import generators, log, torch_private
from truezero.core.extension import Extension
from truezero.core.runtime import runtime
from truezero.distributed.coordinator import Phase
from truezero.distributed.group import Group
from truezero.distributed.mesh import DATA_PARALLEL, Mesh
from truezero.errors import TruezeroError
from truezero.semantics.patching import patched
from truezero.sharding.model import ShardedModel
from truezero.transforms.balance.computation import Computation
from truezero.transforms.balance.conditions import Checked, Conditions
from truezero.transforms.balance.inputs import MustStay, RowInputs, scaling_length
from truezero.transforms.balance.planner import Costs, Plan, Row, plan_rows
from truezero.transforms.balance.rehearsal import Rehearsal
from truezero.transforms.balance.routes import Routes
from truezero.transforms.balance.trip import Trip, meet
from truezero.transforms.base.forward_call import CallLink, ForwardCall, map_output, tokens_of
from truezero.transforms.base.model_parts import ModelParts
from truezero.transforms.base.proof import proof_of
from truezero.transforms.base.proof_batch import part_of_batch
from truezero.transforms.base.transform import Transform, is_proving
from truezero.transforms.base.trial import Subject
from truezero.transforms.layout.blocks import CACHE_NAMES
from truezero.transforms.layout.decoder import LayoutDecoder
from truezero.transforms.tokens.inputs import DecoderInputs, HostBatch
from truezero.transforms.tokens.setup import padded_pair
from truezero.transforms.tokens.source import CompactTokens

# Rows move among this many consecutive ranks at most. More would gain little, and NCCL keeps buffers for each pair.
_LARGEST_POOL = 16
# Above the tags of the rendezvous' notes.
_TAG = (1 << 30) + 1
# The proof widens its rows to this length, and needs a batch of the second.
_PROOF_LENGTH, _SHORTEST_FOR_PROOF = 32, 8
# A kind of pass that has failed so often on a host stays at home. Once may be a bad batch, which the script skips.
_MOST_FAILURES = 2
_trip_numbers = itertools.count(1)


class _Offer(NamedTuple):
    """What a rank tells the others before it reads its batch."""

    rows: int
    width: int
    # Whether only its real tokens cost, so that a wider batch costs no more.
    is_compact: bool


class Balancer(Transform, Extension):
    """Runs around the decoder's token layouts, and gives them the batch that this rank hosts in place of its own.

    meet the others -> read the batch -> plan -> compare conditions -> send rows -> compute -> meet -> bring back

    If anything stands in the way up to the second meeting, on any rank, all ranks compute their own batches.
    """

    setting, cost = "balance_tokens", "leaves every row on its rank"
    depends_on_length = False

    def __init__(
        self,
        model: ShardedModel,
        parts: ModelParts,
        compact: CompactTokens,
        layouts: LayoutDecoder,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """All ranks call this."""
        super().__init__()
        self._parts, self._compact, self._layouts, self._proof = parts, compact, layouts, proof_of(model)
        self._flats, self._collector, self._step_state = model.flats, model.grads, model.step_state
        self._options, self._is_stage3 = model.settings.truezero, model.is_stage3
        self._number, self._group = next(runtime.executor.flat_numbers), _pool(model.mesh)
        self._group.connect_pairs(model.world.device)
        self._conditions, self._switch = Conditions(parts.decoder, model.world.device), self.switch(parts.decoder)
        self._failures: collections.Counter[tuple[bool, bool]] = collections.Counter()
        # Whether some pass has moved no rows: in this step, and in the last.
        self._has_stayed = self._had_stayed = False
        CallLink(self._run, parts.decoder).install(cleanup, parts.decoder)

    def after_update(self) -> None:
        self._had_stayed, self._has_stayed = self._has_stayed, False

    @property
    def _kind_of_pass(self) -> tuple[bool, bool]:
        return self._parts.decoder.training, torch.is_grad_enabled()

    def _run(self, call: ForwardCall) -> Any:
        if (tokens := tokens_of(call.arguments)) is None or not self._may_wait(tokens, call.arguments):
            return call.run()
        own = output = None
        with runtime.calls.scope(Phase.AFTER_FORWARD, "balancing tokens"):
            inputs, offers = self._offer(call, tokens)
            if inputs and offers:
                readable = DecoderInputs.of(tokens, call.arguments, self._compact.masks)
                assert readable is not None
                with self._conditions.tensors.fetching():
                    own = self._compact.read(readable)
                    agreed = self._agree(call, inputs, self._compact.for_travel(own, tokens), offers)
                output = agreed and self._travel(*agreed)
        if output is not None:
            return call.as_requested(output)
        self._has_stayed = True
        with patched(self._compact, "primed", own):
            return call.run()

    def _may_wait(self, tokens: Tensor, arguments: dict[str, Any]) -> bool:
        """Whether this call looks for the other ranks. Generation does not, nor a pass that must need no other rank."""
        if is_proving() or torch_private.in_backward() or any(flat.open_blocks for flat in self._flats):
            return False
        if tokens.ndim < 2 or not self._compact.applies(*tokens.shape[:2]):
            return False
        if any(arguments.get(name) is not None for name in CACHE_NAMES):
            return False
        # Below stage 3, one rank may evaluate while the others wait for its file. A reference model, which never has a
        # backward pass, must get the policy's batches for the same rounding.
        evaluates = not self._parts.decoder.training and self._step_state.passes > 0 and not self._is_stage3
        if (fills_cache := arguments.get("use_cache")) is None:  # `fast` lets a script's own decoding loop have one.
            fills_cache = self._options.fast and getattr(self._parts.config, "use_cache", False)
        return torch.is_grad_enabled() or not (evaluates or fills_cache)

    def _offer(self, call: ForwardCall, tokens: Tensor) -> tuple[RowInputs | None, list[_Offer]]:
        """Every rank's offer, if all have come and rows could move. The ranks are then in step."""
        inputs: RowInputs | None = None
        offer: _Offer | str | None = None
        try:
            if runtime.calls.has_outer_hooks() or not torch_private.saved_hooks_allowed():
                raise MustStay("the decoder runs inside a checkpoint, saved-tensor hooks or a torch.func transform")
            inputs = RowInputs.of(call.arguments, self._parts.config)
        except MustStay as reason:
            offer = str(reason)
        if inputs and self._failures[self._kind_of_pass] < _MOST_FAILURES and self._passes_proof(call, tokens):
            offer = _Offer(*inputs.shape, self._options.remove_padding and self._compact.has_causal_blocks)
        offers = meet("offering its rows to other ranks", (self._number, *self._kind_of_pass), offer) or [None]
        if _has_reason(offers) or None in offers or max(each.rows for each in offers) == 1:
            return None, []
        rows, widths, are_compact = map(set, zip(*offers, strict=True))
        return inputs, offers if all(are_compact) or len(widths) == 1 < len(rows) else []

    def _passes_proof(self, call: ForwardCall, tokens: Tensor) -> bool:
        """A rank with one short row leaves the proof to those that have something to send."""
        parts, (rows, width) = self._parts, tokens.shape[:2]
        if rows > 1 and (length := min(width, _PROOF_LENGTH, scaling_length(parts.config) - 1)) >= _SHORTEST_FOR_PROOF:
            rehearsal = Rehearsal(call.function, parts, self._switch, self._conditions)
            subject = Subject(parts.decoder, rehearsal, parts.blocks, parts.decoder.get_input_embeddings())
            part = functools.partial(part_of_batch, call.arguments, tokens, length // 2, parts.config)
            with self._layouts.suspended():
                self._proof.check(subject, [self], length, lambda: padded_pair(part()))
        return self._switch.is_on

    def _agree(
        self, call: ForwardCall, inputs: RowInputs, own: HostBatch, offers: list[_Offer]
    ) -> tuple[Computation, Routes, HostBatch] | None:
        """The call, the rows' routes and the batch that this rank hosts. None on all ranks if no row is to move."""
        world, ranks = runtime.world, self._group.ranks
        needed = np.zeros_like(own.real) if own.needed is None else own.needed != 0
        batches = world.coordinator.channel.start_among(ranks, _TAG, own._replace(needed=needed))()
        obstacle = next((each.obstacle for each in batches if each.obstacle), None)
        plan = self._plan(batches, is_compact=all(each.is_compact for each in offers), may_share=not obstacle)
        moves = plan.moves if len(ranks) == world.size else any(world.coordinator.all_gather_in_step(plan.moves))
        reads_padding = self._compact.padding_reads_its_row and (needed & ~own.real).any()
        may_widen = any(each.width > inputs.shape[1] for each in offers)
        if not moves or (checked := self._compare_conditions(inputs, reads_padding and may_widen)) is None:
            return None
        routes = Routes(self._group, plan.hosts, [offers[rank].width for rank in ranks], world.device)
        real, keys, needed = map(
            routes.hosted, zip(*((each.real, each.keys, each.needed) for each in batches), strict=True)
        )
        work = Computation(call.function, self._compact, self._conditions, checked, inputs, own)
        return work, routes, HostBatch(real, keys, None, needed, obstacle)

    def _plan(self, batches: list[HostBatch], *, is_compact: bool, may_share: bool) -> Plan:
        rows = [
            [
                Row(int(real.argmax()), keys[real | (not is_compact)])
                for keys, real in zip(each.keys, each.real, strict=True)
            ]
            for each in batches
        ]
        # In a block, a token's products cost about 24 h^2 and a row's attention 2 h L^2.
        costs = Costs(12 * self._parts.config.hidden_size, self._options.share_prefixes and is_compact and may_share)
        return plan_rows(rows, costs, [rank // runtime.world.node_size for rank in self._group.ranks])

    def _compare_conditions(self, inputs: RowInputs, would_read_more_padding: bool) -> Checked | None:
        """None unless every rank would compute any row as its own rank would."""
        form: int | str
        try:
            if would_read_more_padding:
                raise MustStay("the loss reads padding, whose value under this kernel depends on the batch's width")
            checked, width = self._conditions.check(), max(inputs.shape[1], scaling_length(self._parts.config) - 1)
            form = xxhash.xxh3_64_intdigest(repr([inputs.form, checked.form, width]).encode())
        except MustStay as reason:
            form = str(reason)
        forms = runtime.world.coordinator.all_gather_in_step(form)
        if len(set(forms)) > 1:
            forms.append("the ranks' adapters, modes, buffers or arguments differ, or their widths under dynamic RoPE")
        return None if _has_reason(forms) else checked

    def _travel(self, work: Computation, routes: Routes, batch: HostBatch) -> Any:
        """The decoder's output for this rank's rows, or None if all ranks are to compute their own after all."""
        world, inputs, number = runtime.world, work.inputs, next(_trip_numbers)
        if self._had_stayed:  # The meetings in the middle of this pass would leave a forecast of one that had none.
            world.coordinator.forecast.forget()
        with world.watchdog.fatal_on_error():
            hosted = {name: routes.send(each) for name, each in inputs.tensors.items()}
        leaves = [hosted[name].requires_grad_() for name in inputs.differentiable]
        failure, output, results = None, None, list[Tensor]()
        random, digest = generators.capture_torch(world.device), generators.torch_digest(world.device)
        try:
            output, results = work.run(hosted, batch)
            if generators.torch_digest(world.device) != digest:
                raise MustStay("the decoder draws random numbers, as dropout does, which no other rank could repeat")
        except TruezeroError:
            raise
        except Exception as error:  # A bad row must raise on its own rank.
            failure = str(error) if isinstance(error, MustStay) else f"the decoder has raised {error!r} on some rank"
        reports = meet("returning other ranks' rows", (), failure or tuple(each.requires_grad for each in results))
        if not reports or _has_reason(reports) or len(set(reports)) > 1:
            self._failures[self._kind_of_pass] += 1
            generators.restore(random, world.device)
            return None
        trip = Trip(number, routes, self._collector, work, leaves, results, _tied_embedding(self._parts))
        returned = iter(trip.brought_back())
        return map_output(output, lambda each: next(returned).flatten(0, 1) if each.ndim == 2 else next(returned))


def _pool(mesh: Mesh) -> Group:
    """The ranks that this one exchanges rows with. A pool should not cut through a node."""
    if mesh.sequence.size > 1:  # The ranks that share a batch then make the same plan, each in its own pool.
        return mesh.outer_group(DATA_PARALLEL, mesh.sequence.size)
    node, sizes = mesh.world.node_size, [size for size in range(2, _LARGEST_POOL + 1) if mesh.world.size % size == 0]
    size = max(sizes, key=lambda size: (size % node == 0 or node % size == 0, size), default=1)
    if size == 1:
        log.warn(f"balance_tokens moves no rows, since {mesh.world.size} ranks form no pools of 2 to {_LARGEST_POOL}.")
    return mesh.inner_group(DATA_PARALLEL, size)


def _tied_embedding(parts: ModelParts) -> nn.Module | None:
    embedding = parts.decoder.get_input_embeddings()
    weights = list(map(id, embedding.parameters()))
    return embedding if parts.head is not None and weights == [id(getattr(parts.head, "weight", None))] else None


def _has_reason(answers: Iterable[Any]) -> bool:
    """Whether some rank has answered with a reason for its rows to stay. The first is printed."""
    if reason := next((each for each in answers if isinstance(each, str)), None):
        log.warn_once(f"balance_tokens moves no rows in some passes, since {reason}.")
    return bool(reason)
