"""The update by any other optimizer, which gets whole fp32 tensors.

If it is tensor-wise, each parameter is put together on one rank, updated there and sent back. If not, it is replicated:
every rank runs it on all parameters, exactly as one process would, and keeps its own piece of the result.
"""

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truezero import generators, torch_private
from truezero.core.flat_param import ParamInfo
from truezero.core.pieces import assemble
from truezero.core.rewrite import by_flat, rewrite
from truezero.core.runtime import info_of, runtime
from truezero.core.storage import is_bulky
from truezero.errors import UsageError
from truezero.optim.kinds import ELEMENT_WISE, KNOWN_WHOLE, steps_like
from truezero.optim.owners import Owners, from_owners, in_batches, to_owners
from truezero.optim.state import ShardedState
from truezero.optim.updates import Members, Updater, for_update, written_back
from truezero.optim.wrapped import all_groups, family, seeing_only
from truezero.plan.placement import ON_DEVICE

_Key = TypeVar("_Key")
_ACTIVITY = "running the optimizer"


def deal_out(sizes: Mapping[_Key, int], loads: list[int]) -> dict[_Key, int]:
    """Give each, the largest first, to the rank with the least load so far. `loads` grows accordingly."""
    owners = {}
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        owners[key] = owner = loads.index(min(loads))
        loads[owner] += sizes[key]
    return owners


class WholeUpdater(Updater):
    """Steps the optimizer on the real parameters, bound to whole fp32 tensors.

    An unknown class gets exactly one call, since it may count calls and know its parameters by id.
    """

    whole_tensors = True

    def __init__(
        self, optimizer: Optimizer, model: nn.Module, *, replicated: bool, state: ShardedState | None = None
    ) -> None:
        super().__init__(optimizer, replicated=replicated, state=state)
        self._owners: dict[ParamInfo, int] = {}
        # By the size of the shard group.
        self._loads: dict[int, list[int]] = {}
        self._is_known = steps_like(optimizer, KNOWN_WHOLE)
        self._sparse_tables = sparse_tables(optimizer, model)
        sparse = self._sparse_tables | given_to_sparse_adam(optimizer)
        for param in model.parameters():
            if id(param) in sparse and param.requires_grad:
                weakref.finalize(self, Tensor.register_hook(param, _keeping_rows).remove)

    def owner_of(self, info: ParamInfo) -> int:
        if self.replicated:
            return info.flat.shard_group.index
        if info not in self._owners:
            # Groups that were added later are dealt one by one, so that it does not matter when a rank first asks.
            groups = [group["params"] for group in self.optimizer.param_groups]
            for params in groups if self._owners else [list(itertools.chain(*groups))]:
                self._deal([new for param in params if (new := info_of(param))])
            self._deal([info])
        return self._owners[info]

    def _deal(self, infos: list[ParamInfo]) -> None:
        unassigned = sorted(set(infos) - self._owners.keys(), key=lambda info: info.order)
        for ranks in {info.flat.shard_group.size for info in unassigned}:
            sizes = {info: info.shape.numel() for info in unassigned if info.flat.shard_group.size == ranks}
            self._owners |= deal_out(sizes, self._loads.setdefault(ranks, [0] * ranks))

    def update(self, members: Members, with_grads: Members, divisor: float) -> None:
        flats = by_flat(with_grads)
        if not self._is_known:  # It may move a parameter that has no gradient, as Lookahead does.
            self.run(self.optimizer.step, trainable(members, with_grads), with_grads, divisor)
        elif any(flat.placement.optimizer_tier != ON_DEVICE for flat in flats):
            for infos in flats.values():  # Offloaded state passes through the device one flat at a time.
                self.run(self.optimizer.step, infos, with_grads, divisor)
        else:
            self.run(self.optimizer.step, list(with_grads), with_grads, divisor)

    def run(
        self,
        method: Callable[[], Any],
        infos: list[ParamInfo],
        with_grads: Container[ParamInfo] = (),
        divisor: float = 1,
    ) -> Any:
        """Call a method of the optimizer on the whole masters of `infos`. All ranks call this in step."""
        batches = list(in_batches({info: self.owner_of(info) for info in infos}))
        held = self._assemble(batches, with_grads, divisor)
        same_draws = _drawing_like_rank_zero() if self.replicated else contextlib.nullcontext()
        with same_draws, runtime.failing_together(_ACTIVITY):
            result, weights = self._call(method, held)
        held.clear()
        self._reconcile_groups()
        pieces: dict[ParamInfo, Tensor] = {}
        for batch in batches:
            wholes = {info: weights.pop(info) for info in batch if info in weights}
            if self.replicated:
                pieces |= {info: whole.reshape(-1)[info.piece.in_tensor] for info, whole in wholes.items()}
            else:
                pieces |= from_owners(batch, wholes)
        for own, master in rewrite(infos):
            for info in own:
                self._write_back(info, pieces.pop(info), master[info.piece.in_shard])
        return result

    def _assemble(
        self, batches: list[Owners], with_grads: Container[ParamInfo], divisor: float
    ) -> dict[ParamInfo, tuple[Tensor, Tensor | None]]:
        """The weights that this rank owns, with their gradients. Gradient shards are freed as they are sent."""
        held: dict[ParamInfo, tuple[Tensor, Tensor | None]] = {}
        sparse = self._sparse_tables | given_to_sparse_adam(self.optimizer)
        unsent = Counter(info.flat for batch in batches for info in batch)
        for batch in batches:
            weights = self._at_owners(batch, lambda info: info.master_piece().to(info.flat.grad.dtype))
            having = {info: owner for info, owner in batch.items() if info in with_grads}
            grads = self._at_owners(having, lambda info: info.flat.grad.piece(info.index))
            for info, weight in weights.items():
                if (grad := grads.get(info)) is not None:
                    grad = grad.div_(divisor).to_sparse(1) if id(info.param) in sparse else grad.div_(divisor)
                held[info] = weight, grad
            for info in batch:
                unsent[info.flat] -= 1
                if with_grads and not unsent[info.flat]:
                    info.flat.grad.clear()
        return held

    def _at_owners(self, batch: Owners, piece_of: Callable[[ParamInfo], Tensor]) -> Mapping[ParamInfo, Tensor]:
        if self.replicated:
            return {info: cast(Tensor, assemble(info, piece_of(info))) for info in batch}
        return to_owners(batch, piece_of)

    def _write_back(self, info: ParamInfo, values: Tensor, piece: Tensor) -> None:
        piece.copy_(values)
        if not self._is_known and (replicas := info.flat.replica_group).size > 1:  # It may draw random numbers.
            replicas.broadcast(values := piece.to(info.flat.device), replicas.ranks[0])()
            piece.copy_(values)

    def _call(
        self, method: Callable[[], Any], held: Mapping[ParamInfo, tuple[Tensor, Tensor | None]]
    ) -> tuple[Any, dict[ParamInfo, Tensor]]:
        """Its result and the new weights, given the old ones and their gradients."""
        given = {
            info: {
                key: for_update(info, key, value, info.flat.device) if is_bulky(value) else value
                for key, value in info.state.values.items()
            }
            for info in held
        }
        states = {info: dict(state) for info, state in given.items()}
        with contextlib.ExitStack() as stack:
            params = {
                info: stack.enter_context(runtime.registry.unmanaged(info, *tensors)) for info, tensors in held.items()
            }
            if not self.replicated:
                stack.enter_context(seeing_only(self.optimizer, set(params.values())))
            stack.enter_context(self.state.in_tables(states))
            try:
                with torch_private.as_in_a_script():
                    result = method()
            except Exception as error:
                name = getattr(method, "__name__", "step")
                raise UsageError(f"{type(self.optimizer).__name__}.{name}() raised {error!r}") from error
            weights = {info: param.data for info, param in params.items()}
        for info, new in states.items():
            for key in (key for key in given[info].keys() & new.keys() if given[info][key] is not new[key]):
                self.state.mark_replaced(info, key)
            old = info.state.values
            self.state.store(info, {key: written_back(old.get(key), given[info].get(key), new[key]) for key in new})
        return result, weights

    def _reconcile_groups(self) -> None:
        """An optimizer may write into its groups, such as a step size that it derives from all parameters."""
        groups = all_groups(self.optimizer)
        mine = [{key: value for key, value in group.items() if isinstance(value, float)} for group in groups]
        everyone = runtime.all_gather_object(_ACTIVITY, mine)
        if self.replicated:  # They can differ only by rounding.
            for group, values in zip(groups, everyone[0], strict=True):
                group.update(values)
            return
        for theirs in everyone:
            for first, other in zip(everyone[0], theirs, strict=True):
                if keys := [key for key in first.keys() & other.keys() if repr(first[key]) != repr(other[key])]:
                    raise UsageError(
                        f"{type(self.optimizer).__name__} computed a different {min(keys)!r} on each rank, so it looks "
                        "at several parameters at once. Do not pass its class to declare_tensor_wise()."
                    )


def trainable(members: Members, also: Container[ParamInfo] = ()) -> list[ParamInfo]:
    infos = [
        info for info in members if info in also or info.was_trained or getattr(info.param, "requires_grad", False)
    ]
    for info in infos:
        info.flat.widen_master()
    return infos


def _drawing_like_rank_zero() -> contextlib.AbstractContextManager[None]:
    """All ranks call this, to make the same update. One whose generators differ gets its own back afterwards."""
    own = generators.capture(runtime.world.device)
    first = runtime.all_gather_object(_ACTIVITY, own if runtime.world.rank == 0 else None)[0]
    if generators.are_equal(first, own):
        return contextlib.nullcontext()
    return generators.starting_from(first, runtime.world.device)


def _keeping_rows(gradient: Tensor) -> Tensor:
    """Mark the rows of a sparse gradient that are all zero with a tiny value, so that they survive the dense sum.

    A sparse optimizer goes on moving a row that was looked up, also if no loss depends on it.
    """
    if not gradient.is_sparse:
        return gradient
    gradient = gradient.coalesce()
    rows, tiny = gradient.values(), 2.0**-24 if gradient.dtype == torch.float16 else 2.0**-100
    marked = rows.masked_fill(~rows.any(-1, keepdim=True), tiny)
    return torch.sparse_coo_tensor(gradient.indices(), marked, gradient.shape, check_invariants=False)


def sparse_tables(optimizer: Optimizer, model: nn.Module) -> set[int]:
    """The ids of the embeddings whose gradients an unknown optimizer expects as sparse tensors."""
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse)
    return set() if steps_like(optimizer, ELEMENT_WISE + KNOWN_WHOLE) else {id(table.weight) for table in tables}


def given_to_sparse_adam(optimizer: Optimizer) -> set[int]:
    kinds = (each for each in family(optimizer).values() if steps_like(each, [torch.optim.SparseAdam]))
    return {id(param) for each in kinds for group in each.param_groups for param in group["params"]}
