"""The update by any other optimizer: each parameter is put together on one rank, updated there and sent back."""

import contextlib
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from truezero import log
from truezero.errors import UsageError
from truezero.execution.runtime import info_of, runtime
from truezero.optim.kinds import TENSOR_WISE, is_patched, steps_like
from truezero.optim.trial import seeing_only, treats_tensors_alone
from truezero.optim.updates import Members, Updater, written_back
from truezero.params.flat_param import ParamInfo
from truezero.params.pieces import assemble, scatter
from truezero.params.rewrite import by_flat, rewrite
from truezero.params.storage import fetch, is_bulky

_Key = TypeVar("_Key")


def deal_out(sizes: Mapping[_Key, int], loads: list[int]) -> dict[_Key, int]:
    """Give each, the largest first, to the rank with the least load so far. `loads` grows accordingly."""
    holders = {}
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        holders[key] = holder = loads.index(min(loads))
        loads[holder] += sizes[key]
    return holders


class WholeUpdater(Updater):
    """Calls `step` once, and on the parameters themselves: an unknown optimizer may count calls and know them by id."""

    whole_tensors = True

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._holders: dict[ParamInfo, int] = {}
        self._loads: list[int] = []
        # If not, one rank of those that share the masters runs the optimizer exactly as one process would.
        self._divided = True

    def adopt_state(self, members: Members) -> None:
        if not steps_like(self.optimizer, (*TENSOR_WISE, torch.optim.SparseAdam)):
            world, sharded = runtime.world, any(info.flat.shard_group.size > 1 for info in members)
            verdict = sharded and not is_patched(self.optimizer) and treats_tensors_alone(self.optimizer, world.device)
            self._divided = all(runtime.all_gather_object("sharding the optimizer", verdict))
            if sharded and not self._divided:
                log.warn(
                    f"{type(self.optimizer).__name__} may need all parameters at once, so rank 0 keeps all of its "
                    "state and does all of its work. If it clips by a global norm, use gradient_clipping instead."
                )
        super().adopt_state(members)

    def holder_of(self, info: ParamInfo) -> int:
        """The index, in the group that shares the masters, of the rank that updates this parameter."""
        if not self._divided:
            return 0
        if info not in self._holders:
            params = (param for group in self.optimizer.param_groups for param in group["params"])
            unassigned = [new for param in params if (new := info_of(param)) and new not in self._holders]
            sizes = {new: new.shape.numel() for new in sorted(unassigned, key=lambda new: new.order)}
            self._loads = self._loads or [0] * info.flat.shard_group.size
            self._holders |= deal_out(sizes, self._loads)
        return self._holders[info]

    def share_of(self, info: ParamInfo) -> slice | None:
        return slice(0, info.shape.numel()) if self.holder_of(info) == info.flat.shard_group.index else None

    def update(self, members: Members, divisor: float) -> None:
        flats = by_flat(members)
        offloaded = any(flat.master.tier != flat.context.storage.on_device for flat in flats)
        # Where that changes nothing, offloaded state passes through the device one flat at a time.
        for infos in flats.values() if offloaded and steps_like(self.optimizer, TENSOR_WISE) else [members]:
            self._update_at_once({info: members[info] for info in infos}, divisor)

    def _update_at_once(self, members: Members, divisor: float) -> None:
        held: dict[ParamInfo, tuple[Tensor, Tensor]] = {}
        for infos in by_flat(members).values():
            gradient = infos[0].flat.grad
            for info in infos:
                weight = assemble(info, info.master_piece(), on=self.holder_of(info))
                grad = assemble(info, gradient.piece(info.index), on=self.holder_of(info))
                if weight is not None and grad is not None:
                    grad.div_(divisor)
                    sparse = isinstance(self.optimizer, torch.optim.SparseAdam)
                    held[info] = weight, grad.to_sparse(1) if sparse else grad
            gradient.clear()
        with runtime.failing_together("running the optimizer"):
            weights = self._step_on(held) if self._divided or held else {}
        held.clear()
        self._reconcile_groups()
        for infos, master in rewrite(members):
            for info in infos:
                scatter(info, weights.pop(info, None), self.holder_of(info), master[info.piece.in_shard])

    def _step_on(self, held: Mapping[ParamInfo, tuple[Tensor, Tensor]]) -> dict[ParamInfo, Tensor]:
        """The new weights, given the old ones and their gradients."""
        stored, given = {info: dict(self.state_of(info)) for info in held}, {}
        with contextlib.ExitStack() as stack:
            params = {
                info: stack.enter_context(runtime.registry.unmanaged(info, *tensors)) for info, tensors in held.items()
            }
            if self._divided:
                stack.enter_context(seeing_only(self.optimizer, set(params.values())))
            for info, state in stored.items():
                given[info] = {name: fetch(v).to(info.flat.device) for name, v in state.items() if is_bulky(v)}
                self.state_of(info).update(given[info])
            try:
                self.optimizer.step()
            except Exception as error:
                raise UsageError(f"{type(self.optimizer).__name__}.step() raised {error!r}") from error
            weights = {info: param.data for info, param in params.items()}
        for info, old in stored.items():
            new = self.state_of(info).items()
            self.set_state(info, {name: written_back(old.get(name), given[info].get(name), v) for name, v in new})
        return weights

    def _reconcile_groups(self) -> None:
        """An optimizer may write into its groups, such as a step size that it derives from all parameters."""
        groups = self.optimizer.param_groups
        kinds = float if self._divided else int | float
        mine = [{key: value for key, value in group.items() if isinstance(value, kinds)} for group in groups]
        everyone = runtime.all_gather_object("running the optimizer", mine)
        if not self._divided:
            for group, values in zip(groups, everyone[0], strict=True):
                group.update(values)
            return
        for theirs in everyone:
            for first, other in zip(everyone[0], theirs, strict=True):
                if keys := [key for key in first.keys() & other.keys() if repr(first[key]) != repr(other[key])]:
                    raise UsageError(
                        f"{type(self.optimizer).__name__} has another {min(keys)!r} on each rank. If it computes that "
                        "from all parameters at once, it cannot be sharded: use ZeRO stage 0."
                    )
