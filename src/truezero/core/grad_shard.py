"""One flat's gradient: what this rank has not reduced yet, and its shard of the sum over ranks."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from truezero.core.step_state import StepState
from truezero.core.storage import Storage, StorageTier, StoredTensor, fetch, move_to
from truezero.distributed.mesh import Mesh
from truezero.distributed.reducers import LocalGrad, Reducer, ReplicaSum
from truezero.distributed.transfer import Transfer
from truezero.plan.layout import ALIGNMENT, ExpertLayout, Layout
from truezero.plan.shard_plan import FlatPlan

# On CPU, sums go through pieces of this many elements, which stay in the cache from one term to the next.
_CPU_CHUNK = 1 << 17
# cuBLAS counts elements in 32 bits.
_DEVICE_CHUNK = 1 << 30


@dataclass
class Reduction:
    """How one flat's gradients travel."""

    reducer: Reducer
    replica_sum: ReplicaSum | None
    # `communication_data_type`.
    reduce_dtype: torch.dtype | None
    # For a flat of experts: among the ranks that own the same expert shard.
    expert_reducer: Reducer | None = None


class ReduceRequest(NamedTuple):
    # One bit for each parameter of which the rank has an unreduced gradient.
    mask: int
    # Whether any of them has been accumulated locally, and so is wider than the weights.
    is_wide: bool


class GradShard:
    """Accumulates and reduces. Parameters are named by their index in the flat.

    `sharded_grad` is a plain sum: the update alone averages, unscales and clips. So reducing early, late or several
    times changes nothing but the rounding.
    """

    def __init__(
        self, plan: FlatPlan, mesh: Mesh, storage: Storage, reduction: Reduction, step_state: StepState
    ) -> None:
        self.step_state = step_state
        self.dtype = plan.placement.grad_dtype
        self.tier = storage.tiers[plan.placement.optimizer_tier]
        self._weights_dtype = plan.placement.dtype
        self._layout, self._shard_index = plan.layout(mesh.shape), mesh.group(plan.placement.shard_axes).index
        self._mesh, self._storage, self.reduction = mesh, storage, reduction
        # About what a reduction takes: one buffer in fp32, or two in 16 bits.
        self.bytes_in_flight = self._layout.numel * self.dtype.itemsize
        self._seed_prefix = f"{mesh.world.rank} {next(iter(plan.shapes))}"
        # The reduction that `start_reduce_for_later` has launched.
        self._unfinished: Transfer | None = None
        self.clear()

    def clear(self) -> None:
        self.finish_reduce()
        self.unreduced_grads: dict[int, Tensor] = {}
        # From backward passes inside a loss. They wait for the factor of the pass that follows.
        self.provisional: dict[int, Tensor] = {}
        self._sum: StoredTensor | None = None
        # The parameters to which any rank has contributed in `sharded_grad`, or has said that it will.
        self.present: set[int] = set()
        self.reductions = 0
        self._squares: Tensor | None = None

    @property
    def sharded_grad(self) -> StoredTensor | None:
        self.finish_reduce()
        return self._sum

    def tensors(self) -> list[object]:
        """Every gradient tensor of this flat on this rank, without waiting for a reduction."""
        return [self._sum, *self.unreduced_grads.values(), *self.provisional.values()]

    @property
    def divisor(self) -> float:
        """`sharded_grad` divided by this is the gradient of one process."""
        return self._mesh.gradient_divisor(self.step_state.loss_scale)

    def accumulate(self, index: int, gradient: Tensor, factor: float = 1.0, *, provisional: bool = False) -> None:
        sums = self.provisional if provisional else self.unreduced_grads
        if gradient.layout != torch.strided:
            gradient = gradient.to_dense()
        gradient = gradient.reshape(-1)
        if factor != 1:
            gradient = gradient.to(self.dtype) * factor
        earlier = sums.get(index)
        sums[index] = gradient if earlier is None else earlier.to(self.dtype).add_(gradient)

    def adopt_provisional(self, *, average: bool = True) -> None:
        factor = 1 / self.step_state.length if average else 1.0
        while self.provisional:
            self.accumulate(*self.provisional.popitem(), factor)

    def piece(self, index: int) -> Tensor:
        """This rank's piece of a parameter's reduced gradient, for reading."""
        piece = self._layout.piece(index, self._shard_index)
        if self.sharded_grad is None:
            return torch.zeros(piece.numel, dtype=self.dtype, device=self.tier.device)
        return fetch(self.sharded_grad)[piece.in_shard]

    def replace_piece(self, index: int, values: Tensor | float) -> None:
        self.finish_reduce()
        if self._sum is None:
            self._sum = self.tier.empty((self._layout.shard_numel,), self.dtype)
            fetch(self._sum).zero_()
        shard, part = fetch(self._sum), self._layout.piece(index, self._shard_index).in_shard
        shard[part] = values
        # Under qgZ a non-finite value takes its whole block along, with the padding after the tensor.
        shard[part.stop : part.stop + -part.stop % ALIGNMENT].zero_()
        self.present.add(index)
        self._squares = None

    def remove_piece(self, index: int) -> None:
        self.replace_piece(index, 0.0)
        self.present.remove(index)
        if not self.present:
            self._sum = None

    def move(self, tier: StorageTier) -> None:
        """Move `sharded_grad` temporarily, for `offload_states`. `move(self.tier)` moves it back."""
        if self.sharded_grad is not None:
            self._sum = move_to(tier, self.sharded_grad)

    def set_tier(self, tier: StorageTier) -> None:
        """Keep `sharded_grad` in `tier` from now on."""
        self.finish_reduce()
        self.tier = tier
        self.move(tier)

    @property
    def wire_itemsize(self) -> float:
        """The bytes that one element of one micro-batch's gradient takes on its way."""
        return self.reduction.reducer.itemsize(self.reduction.reduce_dtype or self._weights_dtype)

    def squares(self) -> Tensor:
        """The sum of the squares of `sharded_grad`, in float64."""
        self.finish_reduce()
        if self._squares is None:
            assert self.sharded_grad is not None
            self._squares = _sum_of_squares(fetch(self.sharded_grad))
        return self._squares

    def request(self) -> ReduceRequest:
        is_wide = any(gradient.dtype != self._weights_dtype for gradient in self.unreduced_grads.values())
        return ReduceRequest(sum(1 << index for index in self.unreduced_grads), is_wide)

    def start_reduce(self, requests: Sequence[ReduceRequest]) -> Transfer:
        """All ranks call this with the same requests, and contribute what they have of the gradients asked for."""
        self.finish_reduce()
        dtype = self.dtype if any(request.is_wide for request in requests) else self._weights_dtype
        asked, grads = self.mark_present(requests), self.unreduced_grads
        # A gradient that has grown wide since it was asked for waits for its next request.
        ready = [index for index in asked if index in grads and grads[index].dtype in (dtype, self._weights_dtype)]
        return self._start(self.reduction.reducer, self._layout, {index: grads.pop(index) for index in ready}, dtype)

    def start_reduce_expert_shards(self, expert_shards: Mapping[int, Tensor], factor: float) -> Transfer:
        """All ranks call this in step, with the gradients of their own expert shard of the same parameters."""
        assert isinstance(self._layout, ExpertLayout) and self.reduction.expert_reducer
        self.finish_reduce()
        self.present.update(expert_shards)
        self.reductions += 1
        dtype = self._weights_dtype if factor == 1 else self.dtype
        grads = {
            at: (each if factor == 1 else each.to(dtype) * factor).reshape(-1) for at, each in expert_shards.items()
        }
        return self._start(self.reduction.expert_reducer, self._layout.expert_shard, grads, dtype)

    def _start(self, reducer: Reducer, layout: Layout, grads: dict[int, Tensor], dtype: torch.dtype) -> Transfer:
        parts = [(offset, grads[index][run]) for index in grads for offset, run in layout.runs(index)]
        grads.clear()  # The reducer frees each gradient as soon as it can.
        parts.sort(key=lambda part: part[0])
        seed = xxhash.xxh32_intdigest(f"{self._seed_prefix} {self.step_state.steps} {self.reductions}".encode())
        local = LocalGrad(parts, layout.numel, self.reduction.reduce_dtype or dtype, self._storage.device, seed)
        return Transfer((self._reduce_in_place if self._is_direct else self._reduce_then_add)(reducer, local))

    def mark_present(self, requests: Sequence[ReduceRequest]) -> list[int]:
        """Note that `sharded_grad` gets the gradients asked for, and return their indexes."""
        mask = functools.reduce(int.__or__, (request.mask for request in requests))
        asked = [index for index in range(mask.bit_length()) if mask >> index & 1]
        self.present.update(asked)
        self.reductions += bool(asked)
        return asked

    @property
    def _is_direct(self) -> bool:
        return self.reduction.replica_sum is None and self.tier.device == self._storage.device

    @property
    def can_finish_alone(self) -> bool:
        """Whether a reduction needs no other rank once it is launched, so that each may finish it when it likes."""
        return self._is_direct and self.reduction.reducer.is_one_launch

    def start_reduce_for_later(self, requests: Sequence[ReduceRequest]) -> None:
        """`start_reduce`, if `can_finish_alone`. Whatever next uses `sharded_grad` finishes it."""
        self._unfinished = self.start_reduce(requests)

    def finish_reduce(self) -> None:
        if unfinished := self._unfinished:
            self._unfinished = None
            with self._mesh.world.home_stream.entered(), self._mesh.world.watchdog.fatal_on_error():
                unfinished.finish()

    def _reduce_in_place(self, reducer: Reducer, local: LocalGrad) -> Iterator[None]:
        claim_once = functools.cache(self._claim)

        def add(start: int, terms: Sequence[Tensor]) -> None:
            if self._sum is None and len(terms) == 1 and self._could_be_the_sum(terms[0], local):
                self._sum = terms[0]
            else:
                _add(claim_once, start, terms)

        yield from reducer(local, add)
        self._squares = None
        if self.step_state.is_boundary:
            self._squares = _sum_of_squares(self._claim()[0])  # Now, while the shard is in the processor's cache.

    def _could_be_the_sum(self, term: Tensor, local: LocalGrad) -> bool:
        """Whether a reducer has made a tensor just like `sharded_grad`, which need not be copied."""
        nbytes = self._layout.shard_numel * self.dtype.itemsize
        is_alike = term.dtype == self.dtype and term.nbytes == term.untyped_storage().nbytes() == nbytes
        return is_alike and not local.parts and self.tier == self._storage.on_device

    def _reduce_then_add(self, reducer: Reducer, local: LocalGrad) -> Iterator[None]:
        """For a shard that must first be summed among its replicas, or downloaded to the host."""
        increment = local.empty(self._layout.shard_numel, self.dtype)
        yield from reducer(local, functools.partial(_add, lambda: (increment, True)))
        local.parts.clear()
        if self.reduction.replica_sum:
            yield from self.reduction.replica_sum(increment, local.seed)
        arrived, arrived_in, squares = increment, self._storage.on_device, None
        if self.tier.device != increment.device:
            squares = _sum_of_squares(increment) if self._sum is None else None  # Saves the host a pass.
            arrived_in = self._storage.staging
            arrived = arrived_in.empty(increment.shape, self.dtype)
            with self._storage.side_stream("download") as download:
                arrived.copy_(increment, non_blocking=True)
            yield
            download.wait_on_host()
        self._squares = squares if self._sum is None else None
        if self._sum is None and self.tier == arrived_in:
            self._sum = arrived
        else:
            _add(self._claim, 0, [arrived])

    def _claim(self) -> tuple[Tensor, bool]:
        """`sharded_grad`, and whether it is still uninitialised. It is allocated only when gradients arrive."""
        is_new = self._sum is None
        if self._sum is None:
            self._sum = self.tier.empty((self._layout.shard_numel,), self.dtype)
        elif self.tier.device == self._storage.device:
            self._sum = move_to(self.tier, self._sum)  # `offload_states` may have taken it away.
        return fetch(self._sum), is_new


class PendingReductions:
    """A queue of launched reductions whose wait is put off. It stays empty until an extension gives it `room`."""

    def __init__(self) -> None:
        # Bytes for the buffers of reductions in flight.
        self.room = 0
        self._waiting: deque[tuple[GradShard, int]] = deque()
        self._nbytes = 0

    def add(self, grad: GradShard, nbytes: int) -> None:
        self._waiting.append((grad, nbytes))
        self._nbytes += nbytes

    def make_room(self, nbytes: int) -> None:
        while self._waiting and self._nbytes + nbytes > self.room:
            self._finish_oldest()

    def finish(self) -> None:
        while self._waiting:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        grad, nbytes = self._waiting.popleft()
        self._nbytes -= nbytes
        grad.finish_reduce()


def _add(claim: Callable[[], tuple[Tensor, bool]], start: int, terms: Sequence[Tensor]) -> None:
    """Add a reduction's terms to the tensor that `claim` returns, with whether it was uninitialised before them."""
    total, fresh = claim()
    target = total[start : start + terms[0].numel()]
    # The shard may have been moved to the host since the reduction began.
    terms = [term.to(target.device) for term in terms]
    for part, first, *others in zip(_chunks(target), *map(_chunks, terms), strict=True):
        (part.copy_ if fresh else part.add_)(first)
        for term in others:
            part.add_(term)


def _chunks(values: Tensor) -> Sequence[Tensor]:
    size = _CPU_CHUNK * torch.get_num_threads() if values.is_cpu else _DEVICE_CHUNK
    return values.split(size) if values.numel() > size else (values,)


def _sum_of_squares(values: Tensor) -> Tensor:
    sums = [torch.vdot(part, part).real for part in _chunks(values)]
    return sums[0].double() if len(sums) == 1 else torch.stack(sums).double().sum()
