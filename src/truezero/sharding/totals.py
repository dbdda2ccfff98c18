"""One flat's gradient: what waits on this rank, and its shard of the sum over ranks.

Reducing early, late or several times changes nothing but the rounding. Totals are plain sums: the update alone
averages, unscales and clips.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from truezero import torch_private
from truezero.sharding.backward import tracker
from truezero.sharding.flat import Flat, traced
from truezero.sharding.layout import ALIGNMENT
from truezero.sharding.places import Kept, Place, beside_compute, fetch, move_to, staging
from truezero.sharding.registry import Slot
from truezero.sharding.sums import Sum, sum_of_squares
from truezero.sharding.window import Window
from truezero.transport.agreement import Verb, serves
from truezero.transport.group import Group, Transfer
from truezero.transport.reduce import Contribution, Reducer, ReplicaSum


@dataclass
class Reduction:
    """How one engine's gradients travel."""

    reducer: Reducer
    # The ranks that own the same shard, and so need the same total.
    replicas: Group
    replica_sum: ReplicaSum
    window: Window
    # Elements to collect before asking for a reduction.
    bucket: int
    # Stages 0 and 1 communicate only in the micro-batch that closes the window.
    once_per_step: bool
    needs_scaled_loss: bool
    wire_dtype: torch.dtype | None
    # Whether a gather follows soon, whose round a request can share.
    rides_with_gathers: bool


class Edits(NamedTuple):
    """A script's changes to a total, which must be alike on all ranks."""

    # Grows with each change, and by more the later it came.
    weight: int
    # The sums of the values that it has written in place, and of their magnitudes.
    total: float
    size: float


class FlatGradient:
    def __init__(self, flat: Flat, reduction: Reduction) -> None:
        self.flat, self._reduction = flat, reduction
        self.number = flat.placement.world.agreement.enroll(self)
        self.dtype = torch.promote_types(flat.dtype, torch.float32)
        self.place: Place = flat.master_place if flat.trainable else flat.placement.optimizer_place
        # This rank's contributions that have not been reduced.
        self.waiting: dict[int, Tensor] = {}
        # How often the script has dropped each slot's gradient, and under None, all of them.
        self._drops: Counter[int | None] = Counter()
        self.clear()

    def clear(self) -> None:
        self.waiting.clear()
        # This rank's shard of the sum over ranks, and the slots to which any rank has contributed.
        self.total: Kept | None = None
        self.present: set[int] = set()
        self._squares: Tensor | None = None
        self._reductions = 0
        self._edits = 0
        self._written: list[Tensor] = []
        # Slots whose gradients came from a backward pass with `create_graph`.
        self.had_graph: set[int] = set()
        self._passes_at_clear = tracker.passes

    def reset(self) -> None:
        """`clear` by the script."""
        if self.flat.observer:
            self.flat.observer.gradients_dropped(self.flat.slots)
        self._drops[None] += 1
        if self._ahead:
            self.waiting.clear()
        else:
            edits = self._edits + (1 + self._reductions) * bool(self.present)
            self.clear()
            self._edits = edits

    def reach(self) -> None:
        """Note that this rank has caught up with the others, though it may have run no backward pass."""
        self._passes_at_clear = -1

    @property
    def _ahead(self) -> bool:
        """Whether the total comes only from ranks that are ahead of this one, whose script must not see it yet."""
        return self._passes_at_clear == tracker.passes

    @property
    def update_follows(self) -> bool:
        return self._reduction.window.closes

    @property
    def divisor(self) -> float:
        """The total divided by this is the gradient of one process."""
        return self.flat.placement.world.size * self.loss_scale

    @property
    def loss_scale(self) -> float:
        return self._reduction.window.loss_scale

    def generation(self, slot: Slot) -> tuple[int, int]:
        """Changes whenever one process would have another tensor as the slot's `.grad`."""
        return self._reduction.window.steps, self._drops[None] + self._drops[slot.index]

    def edits(self) -> Edits | None:
        sums = torch.stack(self._written).sum(0).tolist() if self._written else (0.0, 0.0)
        return Edits(self._edits, *sums) if self._edits else None

    def has(self, slot: Slot) -> bool:
        self.flat.placement.world.agreement.catch_up()
        return slot.index in self.waiting or self._in_total(slot)

    def _in_total(self, slot: Slot) -> bool:
        return slot.index in self.present and not self._ahead

    def contribute(self, slot: Slot, gradient: Tensor, factor: float = 1.0) -> None:
        if gradient.layout != torch.strided:
            gradient = gradient.to_dense()
        gradient = gradient.reshape(-1)
        if factor != 1:
            gradient = gradient.to(self.dtype) * factor
        earlier = self.waiting.get(slot.index)
        self.waiting[slot.index] = gradient if earlier is None else earlier.to(self.dtype).add_(gradient)

    def piece(self, slot: Slot) -> Tensor:
        """This rank's piece of the slot's total, for reading."""
        if self.total is None:
            return torch.zeros(slot.piece.numel, dtype=self.dtype, device=self.place.device)
        return fetch(self.total)[slot.piece.in_shard]

    def set_whole(self, slot: Slot, values: Tensor) -> None:
        """The result of an in-place edit, which every rank has made on its own."""
        real = torch.view_as_real(values) if values.is_complex() else values
        self._written.append(torch.stack([real.sum(dtype=torch.float64), real.abs().sum(dtype=torch.float64)]))
        self.set_piece(slot, values.view(-1)[slot.piece.in_tensor])

    def set_piece(self, slot: Slot, values: Tensor) -> None:
        """Make `values` this rank's piece of the gradient that one process would have."""
        if self.flat.observer:
            self.flat.observer.gradient_piece_set(slot, values)
        self.waiting.pop(slot.index, None)
        with torch_private.unobserved():
            self.replace_piece(slot, values.to(self.place.device, self.dtype) * self.divisor)

    def replace_piece(self, slot: Slot, values: Tensor | float) -> None:
        if self.total is None:
            self.total = self.place.empty((self.flat.layout.shard_numel,), self.dtype)
            fetch(self.total).zero_()
        self.piece(slot)[:] = values
        # Under qgZ a non-finite value takes its whole block along, with the padding after the tensor.
        stop = slot.piece.in_shard.stop
        fetch(self.total)[stop : stop + -stop % ALIGNMENT].zero_()
        self.present.add(slot.index)
        self._squares = None
        self._edits += 1 + self._reductions
        self.reach()

    def zero(self, slot: Slot) -> None:
        if self.flat.observer:
            self.flat.observer.gradients_dropped([slot])
        if slot.index in self.waiting:
            self.waiting[slot.index] = torch.zeros_like(self.waiting[slot.index])
        if self._in_total(slot):
            self.replace_piece(slot, 0.0)

    def discard(self, slot: Slot) -> None:
        self._drops[slot.index] += 1
        self.waiting.pop(slot.index, None)
        self.had_graph.discard(slot.index)
        if self._in_total(slot):
            self.replace_piece(slot, 0.0)
            self.present.remove(slot.index)
            if not self.present:
                self.total = None

    def squares(self) -> Tensor:
        """The sum of the squares of this rank's shard, in float64."""
        if self._squares is None:
            assert self.total is not None
            self._squares = sum_of_squares(fetch(self.total))
        return self._squares

    def request(self) -> tuple[int, bool]:
        """Which slots wait here, as a bit mask, and whether any has grown wider than the weights."""
        wide = any(gradient.dtype != self.flat.dtype for gradient in self.waiting.values())
        return sum(1 << index for index in self.waiting), wide

    def reduce(self, requests: Sequence[tuple[int, bool]]) -> None:
        """All ranks call this with the same requests, and contribute what they have of the slots asked for."""
        flat, reduction, world = self.flat, self._reduction, self.flat.placement.world
        mask = functools.reduce(int.__or__, (mask for mask, _ in requests))
        dtype = self.dtype if any(wide for _, wide in requests) else flat.dtype
        asked = [index for index in range(len(flat.slots)) if mask >> index & 1]
        ready = [index for index in asked if index in self.waiting and self.waiting[index].dtype in (dtype, flat.dtype)]
        parts = [(flat.layout.offsets[index], self.waiting.pop(index)) for index in ready]
        self.present.update(asked)
        self._reductions += 1
        seed = xxhash.xxh32_intdigest(
            f"{world.rank} {flat.slots[0].name} {reduction.window.steps} {self._reductions}".encode()
        )
        mine = Contribution(parts, flat.layout.numel, reduction.wire_dtype or dtype, flat.device, seed)
        with traced("reduce", [flat]):
            world.agreement.follow(Transfer(self._summing(mine)))

    def _summing(self, mine: Contribution) -> Iterator[None]:
        reduction, shape = self._reduction, (self.flat.layout.shard_numel,)
        if reduction.replicas.size == 1 and self.place.device == self.flat.device:
            yield from reduction.reducer(mine, Sum(self._claim_total).add)
            self._squares = None
            if reduction.window.closes:
                self.squares()  # Now, while the total is in the cache.
            return
        increment = mine.empty(shape[0], self.dtype)
        yield from reduction.reducer(mine, Sum(lambda: (increment, True)).add)
        mine.parts.clear()
        if reduction.replicas.size > 1:
            yield from reduction.replica_sum(increment, mine.seed)
        arrived, arrived_in, squares = increment, self.flat.placement.on_device, None
        if self.place.device != self.flat.device:
            squares = sum_of_squares(increment) if self.total is None else None  # Saves the host a pass.
            arrived_in = staging(self.flat.device)
            arrived = fetch(arrived_in.empty(shape, self.dtype))
            with beside_compute(self.flat.device, "download") as download:
                arrived.copy_(increment, non_blocking=True)
            yield
            download.wait_on_host()
        self._squares = squares if self.total is None else None
        if self.total is None and self.place == arrived_in:
            self.total = arrived
        else:
            Sum(self._claim_total).add(0, [arrived])

    def _claim_total(self) -> tuple[Tensor, bool]:
        """The total, and whether it is new and so holds nothing yet. It is allocated only when gradients arrive."""
        fresh = self.total is None
        if self.total is None:
            self.total = self.place.empty((self.flat.layout.shard_numel,), self.dtype)
        elif self.place.device == self.flat.device:
            self.total = move_to(self.place, self.total)  # `offload_states` may have taken it away.
        return fetch(self.total), fresh


@serves(Verb.REDUCE)
def _serve_reduce(gradient: FlatGradient, requests: list[tuple[int, bool]]) -> None:
    gradient.reduce(requests)
