"""The update by an optimizer that treats each element alone: it runs on this rank's pieces of the masters."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truezero.core.flat_param import ParamInfo
from truezero.core.rewrite import by_flat, rewrite
from truezero.core.storage import fetch, is_bulky, prefetch
from truezero.optim.kinds import steps_like
from truezero.optim.norm import DeviceScaling
from truezero.optim.updates import Members, Updater, for_update, written_back

_Groups = Mapping[int, dict[str, Any]]


class PieceUpdater(Updater):
    """Goes flat by flat, so that offloaded state streams through memory and the cast finds the masters in the cache."""

    whole_tensors = False

    def owner_of(self, info: ParamInfo) -> None:
        return None

    def can_skip_on_device(self, with_grads: Members) -> bool:
        """Whether a fused kernel on the device updates everything. A skipped first update must not leave state."""
        groups, flats = dict(enumerate(self.optimizer.param_groups)), by_flat(with_grads)
        on_device = all(flat.master.is_on_device and flat.grad.tier.device == flat.device for flat in flats)
        has_state = all(info.was_trained and (info.state.values or not info.piece.numel) for info in with_grads)
        kinds = {(flat.device, flat.master.dtype) for flat in flats}
        is_fused = all(self._can_fuse(*kind, groups) for kind in kinds)
        return bool(flats) and on_device and has_state and is_fused

    def update(self, members: Members, with_grads: Members, divisor: float | DeviceScaling) -> BaseException | None:
        upcoming, failure = list(by_flat(with_grads).values())[:0:-1], None
        for infos, master in rewrite(with_grads):
            try:
                if failure is None:
                    if upcoming and infos[0].flat.context.storage.disks:
                        self._prefetch(upcoming.pop())
                    self._update_flat(infos, wide := master.to(infos[0].flat.grad.dtype), with_grads, divisor)
                    if wide is not master:
                        master.copy_(wide)
            except BaseException as error:
                failure = error
            infos[0].flat.grad.clear()
        return failure

    def _update_flat(
        self, infos: list[ParamInfo], master: Tensor, members: Members, divisor: float | DeviceScaling
    ) -> None:
        sharded_grad = infos[0].flat.grad.sharded_grad
        assert sharded_grad is not None
        grad_shard = fetch(sharded_grad).to(master.device)
        stand_ins = {info: master[info.piece.in_shard] for info in infos if info.piece.numel}
        for info, stand_in in stand_ins.items():
            stand_in.grad = grad_shard[info.piece.in_shard]
        # Only this flat's groups, so that a step's time does not grow with flats times groups.
        groups = {at: self.optimizer.param_groups[at] for at in sorted({members[info] for info in infos})}
        # Averaging, unscaling and clipping are one division, which torch's fused kernel folds into the update.
        scaling: dict[str, Tensor] = {}
        if isinstance(divisor, DeviceScaling):
            scaling = divisor._asdict()
        elif self._can_fuse(master.device, master.dtype, groups):
            scaling = {"grad_scale": torch.full((), divisor, dtype=torch.float32, device=master.device)}
        else:
            grad_shard.div_(divisor)
        self._step(stand_ins, members, groups, scaling)

    def _can_fuse(self, device: torch.device, dtype: torch.dtype, groups: _Groups) -> bool:
        usual = all(group.get("fused") is not False and not group.get("differentiable") for group in groups.values())
        has_kernel = device.type in ("cpu", "cuda", "xpu") or all(each.get("fused") for each in groups.values())
        return usual and has_kernel and self._is_adam and dtype == torch.float32

    @functools.cached_property
    def _is_adam(self) -> bool:
        """A script that wraps `step` later gets another updater."""
        return steps_like(self.optimizer, (torch.optim.Adam, torch.optim.AdamW))

    def _step(
        self, stand_ins: Mapping[ParamInfo, Tensor], members: Members, groups: _Groups, scaling: dict[str, Tensor]
    ) -> None:
        """With `scaling`, the attributes that a `GradScaler` would set on the optimizer, the step is fused."""
        optimizer, overrides = self.optimizer, {"fused": True, "foreach": False} if scaling else {}
        all_groups, state = optimizer.param_groups, optimizer.state
        saved = [{key: group[key] for key in ("params", *overrides)} for group in groups.values()]
        for group in groups.values():
            group.update(params=[], **overrides)
        optimizer.param_groups, optimizer.state = list(groups.values()), defaultdict(dict)
        vars(optimizer).update(scaling)
        try:
            handed = self._hand_over(stand_ins, members, groups, is_fused=bool(scaling))
            optimizer.step()
        finally:
            results, optimizer.state, optimizer.param_groups = optimizer.state, state, all_groups
            for group, before in zip(groups.values(), saved, strict=True):
                group.update(before)
            for name in scaling:
                delattr(optimizer, name)
        for info, stand_in in stand_ins.items():
            stored, given, new = info.state.values, handed[info], results[stand_in]
            if new.keys() != stored.keys() or any(new[key] is not stored[key] for key in new):
                self.state.store(info, {key: written_back(stored.get(key), given.get(key), new[key]) for key in new})

    def _hand_over(
        self, stand_ins: Mapping[ParamInfo, Tensor], members: Members, groups: _Groups, *, is_fused: bool
    ) -> dict[ParamInfo, dict[str, Any]]:
        optimizer = self.optimizer
        for info, stand_in in stand_ins.items():
            if stand_in.grad is not None:
                for observer in info.flat.observers:
                    observer.gradient_handed_over(info, stand_in.grad, getattr(optimizer, "grad_scale", None))
            groups[members[info]]["params"].append(stand_in)
            optimizer.state[stand_in] = state = dict(info.state.values)
            is_narrow, device = info.flat.placement.narrow_moments, stand_in.device
            for key, value in state.items():
                is_ready = type(value) is Tensor and value.device == device and not is_narrow
                if not is_ready and (is_bulky(value) or (key == "step" and is_fused)):
                    state[key] = for_update(info, key, value, device)
        return {info: dict(optimizer.state[stand_in]) for info, stand_in in stand_ins.items()}

    def _prefetch(self, infos: list[ParamInfo]) -> None:
        for info in infos:
            prefetch(info.flat.grad.sharded_grad if info is infos[0] else None)
            for value in info.state.values.values():
                prefetch(value)
