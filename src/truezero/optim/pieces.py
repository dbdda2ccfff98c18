"""The update by an optimizer that treats each element alone: it runs on this rank's pieces of the masters."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truezero import log
from truezero.optim.kinds import MOMENTS, is_patched, steps_like
from truezero.optim.updates import Members, Updater, gradient_of, written_back
from truezero.sharding.places import copy_to, fetch, is_bulky, prefetch
from truezero.sharding.registry import Slot
from truezero.sharding.store import by_flat, rewrite


class PieceUpdater(Updater):
    """Goes flat by flat, so that offloaded state streams through memory and the cast finds the masters in the cache."""

    whole_tensors = False

    def share_of(self, slot: Slot) -> slice | None:
        return slot.piece.in_tensor if slot.piece.numel else None

    def fit_state(self, members: Members) -> str | None:
        """The fused kernels check no sizes."""
        for slot in members:
            state, gradient = self.state_of(slot), gradient_of(slot)
            wanted = (slot.piece.numel,), gradient.dtype
            for name in MOMENTS & state.keys():
                if not slot.piece.numel:
                    del state[name]
                elif (value := state[name]) is not None and (value.shape, value.dtype) != wanted:
                    if value.shape.numel() not in (slot.shape.numel(), slot.piece.numel):
                        return f"{name} of {slot.name}"
                    values = fetch(value).detach().reshape(-1)
                    piece = values if len(values) == slot.piece.numel else values[slot.piece.in_tensor]
                    state[name] = copy_to(gradient.place, piece, gradient.dtype)
        return None

    def update(self, members: Members, divisor: float) -> None:
        if is_patched(self.optimizer):
            log.warn_once(
                "The optimizer's step was replaced after initialize(), and sees only this rank's pieces of a few "
                "parameters in each call. If it needs whole tensors, replace it before initialize()."
            )
        upcoming = list(by_flat(members).values())[:0:-1]
        for slots, master in rewrite(members):
            self._prefetch(upcoming.pop() if upcoming else [])
            gradient = gradient_of(slots[0])
            assert gradient.total is not None
            total = fetch(gradient.total).to(master.device)
            stand_ins = {slot: master[slot.piece.in_shard] for slot in slots if slot.piece.numel}
            for slot, stand_in in stand_ins.items():
                stand_in.grad = total[slot.piece.in_shard]
            if self._can_fuse(master):
                self._fused_step(stand_ins, members, torch.full((), divisor, dtype=torch.float32, device=master.device))
            else:
                total.div_(divisor)
                self._step(stand_ins, members)
            gradient.clear()

    def _can_fuse(self, master: Tensor) -> bool:
        groups = self.optimizer.param_groups
        usual = all(group.get("fused") is not False and not group.get("differentiable") for group in groups)
        has_kernel = master.dtype == torch.float32 and master.device.type in ("cpu", "cuda", "xpu")
        return usual and has_kernel and steps_like(self.optimizer, (torch.optim.Adam, torch.optim.AdamW))

    def _fused_step(self, stand_ins: Mapping[Slot, Tensor], members: Members, divisor: Tensor) -> None:
        """Averaging, unscaling and clipping are one division, which torch's kernel folds into the update."""
        self.optimizer.grad_scale = divisor  # type: ignore[attr-defined]
        try:
            self._step(stand_ins, members, fused=True, foreach=False)
        finally:
            del self.optimizer.grad_scale  # type: ignore[attr-defined]

    def _step(self, stand_ins: Mapping[Slot, Tensor], members: Members, **overrides: Any) -> None:
        optimizer = self.optimizer
        groups, state = optimizer.param_groups, optimizer.state
        saved = [{key: group[key] for key in ("params", *overrides)} for group in groups]
        for group in groups:
            group.update(params=[], **overrides)
        optimizer.state = defaultdict(dict)
        for slot, stand_in in stand_ins.items():
            if slot.flat.observer and stand_in.grad is not None:
                slot.flat.observer.gradient_handed_over(slot, stand_in.grad, getattr(optimizer, "grad_scale", None))
            groups[members[slot]]["params"].append(stand_in)
            optimizer.state[stand_in] = {
                name: fetch(value).to(stand_in.device) if is_bulky(value) or (name == "step" and overrides) else value
                for name, value in state.get(slot.param, {}).items()  # type: ignore[arg-type]
            }
        lent = {slot: dict(optimizer.state[stand_in]) for slot, stand_in in stand_ins.items()}
        try:
            optimizer.step()
        finally:
            results, optimizer.state = optimizer.state, state
            for group, before in zip(groups, saved, strict=True):
                group.update(before)
        for slot, stand_in in stand_ins.items():
            kept, given, new = self.state_of(slot), lent[slot], results[stand_in]
            self.set_state(slot, {name: written_back(kept.get(name), given.get(name), new[name]) for name in new})

    def _prefetch(self, slots: list[Slot]) -> None:
        for slot in slots:
            prefetch(gradient_of(slot).total if slot is slots[0] else None)
            for value in self.state_of(slot).values():
                prefetch(value)
