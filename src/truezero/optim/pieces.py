"""The update by an optimizer that treats each element alone: it runs on this rank's pieces of the masters."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truezero import log
from truezero.optim.kinds import MOMENTS, is_patched, steps_like
from truezero.optim.updates import Members, Updater, written_back
from truezero.params.flat_param import ParamInfo
from truezero.params.rewrite import by_flat, rewrite
from truezero.params.storage import copy_to, fetch, is_bulky, prefetch


class PieceUpdater(Updater):
    """Goes flat by flat, so that offloaded state streams through memory and the cast finds the masters in the cache."""

    whole_tensors = False

    def share_of(self, info: ParamInfo) -> slice | None:
        return info.piece.in_tensor if info.piece.numel else None

    def fit_state(self, members: Members) -> str | None:
        """The fused kernels check no sizes."""
        for info in members:
            state, gradient = self.state_of(info), info.flat.grad
            wanted = (info.piece.numel,), gradient.dtype
            for name in MOMENTS & state.keys():
                if not info.piece.numel:
                    del state[name]
                elif (value := state[name]) is not None and (value.shape, value.dtype) != wanted:
                    if value.shape.numel() not in (info.shape.numel(), info.piece.numel):
                        return f"{name} of {info.name}"
                    values = fetch(value).detach().reshape(-1)
                    piece = values if len(values) == info.piece.numel else values[info.piece.in_tensor]
                    state[name] = copy_to(gradient.tier, piece, gradient.dtype)
        return None

    def update(self, members: Members, divisor: float) -> None:
        if is_patched(self.optimizer):
            log.warn_once(
                "The optimizer's step was replaced after initialize(), and sees only this rank's pieces of a few "
                "parameters in each call. If it needs whole tensors, replace it before initialize()."
            )
        upcoming = list(by_flat(members).values())[:0:-1]
        for infos, master in rewrite(members):
            self._prefetch(upcoming.pop() if upcoming else [])
            gradient = infos[0].flat.grad
            assert gradient.sharded_grad is not None
            grad_shard = fetch(gradient.sharded_grad).to(master.device)
            stand_ins = {info: master[info.piece.in_shard] for info in infos if info.piece.numel}
            for info, stand_in in stand_ins.items():
                stand_in.grad = grad_shard[info.piece.in_shard]
            if self._can_fuse(master):
                self._fused_step(stand_ins, members, torch.full((), divisor, dtype=torch.float32, device=master.device))
            else:
                grad_shard.div_(divisor)
                self._step(stand_ins, members)
            gradient.clear()

    def _can_fuse(self, master: Tensor) -> bool:
        groups = self.optimizer.param_groups
        usual = all(group.get("fused") is not False and not group.get("differentiable") for group in groups)
        has_kernel = master.dtype == torch.float32 and master.device.type in ("cpu", "cuda", "xpu")
        return usual and has_kernel and steps_like(self.optimizer, (torch.optim.Adam, torch.optim.AdamW))

    def _fused_step(self, stand_ins: Mapping[ParamInfo, Tensor], members: Members, divisor: Tensor) -> None:
        """Averaging, unscaling and clipping are one division, which torch's kernel folds into the update."""
        self.optimizer.grad_scale = divisor  # type: ignore[attr-defined]
        try:
            self._step(stand_ins, members, fused=True, foreach=False)
        finally:
            del self.optimizer.grad_scale  # type: ignore[attr-defined]

    def _step(self, stand_ins: Mapping[ParamInfo, Tensor], members: Members, **overrides: Any) -> None:
        optimizer = self.optimizer
        groups, state = optimizer.param_groups, optimizer.state
        saved = [{key: group[key] for key in ("params", *overrides)} for group in groups]
        for group in groups:
            group.update(params=[], **overrides)
        optimizer.state = defaultdict(dict)
        for info, stand_in in stand_ins.items():
            if stand_in.grad is not None:
                info.flat.observer.gradient_handed_over(info, stand_in.grad, getattr(optimizer, "grad_scale", None))
            groups[members[info]]["params"].append(stand_in)
            optimizer.state[stand_in] = {
                name: fetch(value).to(stand_in.device) if is_bulky(value) or (name == "step" and overrides) else value
                for name, value in state.get(info.param, {}).items()  # type: ignore[arg-type]
            }
        handed = {info: dict(optimizer.state[stand_in]) for info, stand_in in stand_ins.items()}
        try:
            optimizer.step()
        finally:
            results, optimizer.state = optimizer.state, state
            for group, before in zip(groups, saved, strict=True):
                group.update(before)
        for info, stand_in in stand_ins.items():
            stored, given, new = self.state_of(info), handed[info], results[stand_in]
            self.set_state(info, {name: written_back(stored.get(name), given.get(name), new[name]) for name in new})

    def _prefetch(self, infos: list[ParamInfo]) -> None:
        for info in infos:
            prefetch(info.flat.grad.sharded_grad if info is infos[0] else None)
            for value in self.state_of(info).values():
                prefetch(value)
