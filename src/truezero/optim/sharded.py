"""The optimizer that `initialize` returns: the user's own, stepped on the ranks' shards."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from truezero import log, torch_private
from truezero.cores import usable_cores
from truezero.errors import UsageError
from truezero.execution.build import check_disk, reserve_disk
from truezero.execution.runtime import info_of, runtime
from truezero.optim import checks
from truezero.optim.kinds import ELEMENT_WISE, steps_like
from truezero.optim.pieces import PieceUpdater
from truezero.optim.scaler import LossScaler
from truezero.optim.updates import SHARD_MARK, Members, Updater
from truezero.optim.whole import WholeUpdater
from truezero.params.disk import DiskTensor
from truezero.params.flat_param import ParamInfo
from truezero.sharding.model import ShardedModel

__all__ = ["ShardedOptimizer"]


class ShardedOptimizer(Optimizer):
    """Shares its groups, state and defaults with the user's optimizer, which is `optimizer`.

    At stage 3 there is one even without an optimizer, because libraries look for the model through it.
    """

    def __init__(self, model: ShardedModel, optimizer: Optimizer | None) -> None:
        # Not `super().__init__`: it would make groups and state of our own.
        self.model, self.optimizer = model, optimizer
        self.loss_scaler = LossScaler(model.settings, model.accumulation)
        self.overflow = False
        self.skipped_steps = 0
        # Of the last step, before clipping.
        self.grad_norm: float | None = None
        # Set by the auditor, to wrap each update.
        self.around_update: Callable[[ShardedOptimizer], contextlib.AbstractContextManager[None]] | None = None
        self._updater: Updater | None = None
        self._step_guard = _StepGuard()
        if optimizer is not None:
            self._updater = (PieceUpdater if steps_like(optimizer, ELEMENT_WISE) else WholeUpdater)(optimizer)
            members = self.members()
            checks.same_members(members, runtime.all_gather_object("sharding the optimizer", checks.digest(members)))
            self.updater.adopt_state(members)
            reserve_disk(model.storage, self.updater.room_for_state(members))
            model.on_close(optimizer.register_step_pre_hook(self._step_guard).remove)
            model.on_close(optimizer.register_load_state_dict_pre_hook(_refuse_direct_load).remove)
            runtime.optimizers.add(self)
            if any(flat.grad.tier.device != flat.device for flat in model.grads.flats):
                _use_host_cores(model.world.node_size)

    @property
    def updater(self) -> Updater:
        if self._updater is None:
            raise UsageError("This engine has no optimizer. Pass one to initialize(), or name one in the config.")
        return self._updater

    @property
    def module(self) -> nn.Module:
        return self.model.module

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer is not None else []

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.updater.optimizer.param_groups = groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optimizer.state if self.optimizer is not None else {}

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults if self.optimizer is not None else {}

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.cur_scale

    cur_scale = loss_scale

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.updater.optimizer.add_param_group(param_group)

    def register_step_pre_hook(self, hook: Any) -> Any:
        return self.updater.optimizer.register_step_pre_hook(hook)

    def register_step_post_hook(self, hook: Any) -> Any:
        return self.updater.optimizer.register_step_post_hook(hook)

    def members(self) -> dict[ParamInfo, int]:
        """The optimizer's parameters, each with the index of its group. Groups may change at any time.

        They come in the model's order, since collectives follow it and ranks may list their parameters differently.
        """
        members = {}
        for position, group in enumerate(self.param_groups):
            for param in group["params"]:
                info = info_of(param)
                if info is not None and self.model.infos.get(info.name) is info:
                    if info.flat.takes_grads:
                        members[info] = position
                elif param.requires_grad:
                    raise UsageError(
                        f"The optimizer has a parameter of shape {list(param.shape)} that is not in the model, so it "
                        "would drift apart between ranks. Make it an attribute of the model before initialize()."
                    )
        return {info: members[info] for info in sorted(members, key=lambda info: info.order)}

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.model.grads.zero_grad(set_to_none=set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Clip, update and clear the gradients. All ranks call this."""
        with torch.enable_grad():
            loss, optimizer = closure() if closure else None, self.updater.optimizer
        self._step_guard.is_open = True
        try:
            with torch_private.step_hooks_run_once(optimizer):
                self._step()
        finally:
            self._step_guard.is_open = False
        return loss

    def _step(self) -> None:
        self.model.check_open()
        model, members = self.model, self.members()
        mine = checks.digest(members), model.grads.edit_summaries(), self.updater.fit_state(members)
        digests, edits, misfits = zip(*model.synchronize("taking an optimizer step", mine, gradients=True), strict=True)
        checks.same_members(members, digests)
        checks.same_edits(edits)
        checks.no_misfit(misfits)
        check_disk(model.storage)
        with self.around_update(self) if self.around_update else contextlib.nullcontext():
            self._update(members)

    def _update(self, members: Members) -> None:
        model, gradients = self.model, self.model.grads
        with torch_private.unobserved():
            used = gradients.keep_only(members)
            squares, culprit = self._measure(used)
            divisor = model.mesh.gradient_divisor(self.loss_scale)
            self.grad_norm, self.overflow = math.sqrt(squares) / divisor, not math.isfinite(squares)
            if not self.overflow:
                if limit := model.settings.gradient_clipping:
                    divisor *= max(1.0, (self.grad_norm + 1e-6) / limit)
                for info in used:
                    info.flat.widen_master()
                self.updater.update({info: group for info, group in members.items() if info in used}, divisor)
        gradients.clear()
        model.accumulation.steps += 1
        if self.overflow:
            self.skipped_steps += 1
            self.loss_scaler.after_skipped_step(culprit)
        else:
            self.loss_scaler.after_good_step()

    def _measure(self, used: dict[ParamInfo, None]) -> tuple[float, str]:
        """The squared norm of the summed gradient, and a parameter whose gradient is not finite. Alike on all ranks."""
        squares, culprit = self.model.grads.squares(), None
        if not math.isfinite(squares):
            pieces = ((info.name, info.flat.grad.piece(info.index)) for info in used)
            culprit = next((name for name, piece in pieces if not piece.norm().isfinite()), None)
        reports = runtime.all_gather_object("taking an optimizer step", (squares, culprit))
        return sum(squares for squares, _ in reports), next((name for _, name in reports if name), "the model")

    def state_dict(self) -> dict[str, Any]:
        """This rank's shard. To resume on other ranks or settings, use the engine's `save_checkpoint`."""
        packed = self.optimizer.state_dict() if self.optimizer is not None else {"state": {}, "param_groups": []}
        packed["state"] = torch_private.map_instances(DiskTensor, lambda stored: stored.map().clone(), packed["state"])
        return {**packed, "loss_scaler": self.loss_scaler.state_dict(), "shard": self._shard()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("shard") != self._shard():
            raise UsageError(
                "This optimizer state was not saved by this rank with these settings. Use the engine's "
                "save_checkpoint and load_checkpoint, or load a plain optimizer's state before initialize()."
            )
        members = self.members()
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({key: value for key, value in saved.items() if key not in ("params", SHARD_MARK)})
            for param, key in zip(group["params"], saved["params"], strict=True):
                if (info := info_of(param)) in members and info is not None:
                    state = torch_private.map_instances(torch.Tensor, torch.clone, state_dict["state"].get(key, {}))
                    self.updater.set_state(info, state)
        self.loss_scaler.load_state_dict(state_dict["loss_scaler"])

    def _shard(self) -> list[list[int]]:
        shares = (self.updater.share_of(info) for info in self.members())
        return [[share.start, share.stop] if share else [] for share in shares]

    def __repr__(self) -> str:
        return f"ShardedOptimizer({self.optimizer!r})"


def updater_of(info: ParamInfo) -> Updater | None:
    """What keeps the optimizer state of a parameter."""
    return next((each.updater for each in runtime.optimizers if each.model.infos.get(info.name) is info), None)


class _StepGuard:
    """A step hook on the user's optimizer, which refuses every step but ours. It must not keep the engine alive."""

    is_open = False

    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self.is_open:
            raise UsageError(
                "This optimizer now works on shards. Call engine.step(), or step the optimizer that initialize() "
                "returned."
            )


def _use_host_cores(ranks_on_node: int) -> None:
    """Launchers leave each rank one thread, on which the offloaded update of a large model takes many seconds."""
    if torch.get_num_threads() == 1 and (threads := usable_cores() // ranks_on_node) > 1:
        torch.set_num_threads(threads)
        log.inform(f"The offloaded update runs on {threads} threads in each rank. To choose, set OMP_NUM_THREADS > 1.")


def _refuse_direct_load(optimizer: Optimizer, state: Any) -> None:
    raise UsageError(
        "This optimizer now works on shards. Load a plain optimizer's state before initialize(). To resume, use the "
        "engine's save_checkpoint and load_checkpoint, or on each rank the optimizer that initialize() returned."
    )
