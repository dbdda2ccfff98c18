"""Matches saved optimizer state to the engine's optimizer by parameter name, and loads this rank's share."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from truezero import torch_private
from truezero.checkpoint import live
from truezero.checkpoint.contents import Checkpoint, GroupRecord, StateRecord, optimizer_key
from truezero.errors import CheckpointError
from truezero.log import warn
from truezero.optim.sharded import ShardedOptimizer
from truezero.sharding.places import Filed, Kept, fetch
from truezero.sharding.registry import Slot

# DeepSpeed does not record which optimizer it saved, so its state is recognised by the names of the tensors.
_TENSORS = {
    "Adam": {"exp_avg", "exp_avg_sq"},
    "Lamb": {"exp_avg", "exp_avg_sq"},
    "Lion": {"exp_avg"},
    "SGD": {"momentum_buffer"},
    "Adagrad": {"sum"},
    "RMSprop": {"square_avg"},
    "Adafactor": {"row_var"},
    "Muon": {"momentum_buffer"},
}
_ADVICE = "Pass load_optimizer_states=False to load the rest and start the optimizer afresh."


class OptimizerLoad:
    def __init__(self, optimizer: ShardedOptimizer, checkpoint: Checkpoint, names: dict[Slot, str]) -> None:
        """`names` gives the name under which each weight is stored. Refuses what does not fit, and changes nothing."""
        self.optimizer, self.checkpoint, self.names = optimizer, checkpoint, names
        self.members = optimizer.members()
        self.states: dict[Slot, StateRecord] = {}
        self.settings: dict[int, dict[str, Any]] = {}
        if checkpoint.optimizer_fault:
            raise CheckpointError(
                f"The optimizer's state in {checkpoint.folder} cannot be read: {checkpoint.optimizer_fault}. {_ADVICE}"
            )
        self.record = record = checkpoint.run.optimizer
        if record is None:
            warn(f"{checkpoint.folder} holds no optimizer state, so the optimizer starts afresh.")
            return
        saved = {slot: names[slot] for slot in self.members if slot in names}
        self.states = {slot: record.state[name] for slot, name in saved.items() if name in record.state}
        self._check_kind(record.kind)
        self._check_shapes()
        self._match_groups(record.groups, saved)
        if dropped := sorted(record.state.keys() & set(names.values()) - set(saved.values())):
            warn(f"The optimizer lacks {len(dropped)} weights, such as {dropped[0]}, so their state is not loaded.")

    def _check_kind(self, saved: str | None) -> None:
        kind = live.optimizer_kind(self.optimizer.updater.optimizer)
        needed = _TENSORS.get(kind, set()) if saved is None else set()
        lacking = any(not needed <= set(state.tensors) for state in self.states.values())
        if lacking or saved not in (None, kind):
            raise CheckpointError(
                f"{self.checkpoint.folder} holds the state of {saved or 'another optimizer'}, but the engine has "
                f"{kind}. {_ADVICE}"
            )

    def _check_shapes(self) -> None:
        for slot, state in self.states.items():
            for key in (optimizer_key(self.names[slot], name) for name in state.tensors):
                info = self.checkpoint.tensors.get(key)
                if info is None or (not self.optimizer.updater.whole_tensors and info.shape != tuple(slot.shape)):
                    raise CheckpointError(f"{key} in {self.checkpoint.folder} does not fit its weight. {_ADVICE}")

    def _match_groups(self, groups: list[GroupRecord], saved: dict[Slot, str]) -> None:
        """By their parameters, not their order: DeepSpeed drops empty groups."""
        group_of = {name: group for group in groups for name in group.parameters}
        first: dict[int, str] = {}
        for slot, name in saved.items():
            if name in group_of:
                index = self.members[slot]
                settings = self.settings.setdefault(index, group_of[name].settings)
                other = first.setdefault(index, name)
                if settings is not group_of[name].settings and repr(settings) != repr(group_of[name].settings):
                    raise CheckpointError(
                        f"{other} and {name} are in one group of the optimizer, but have different settings in "
                        f"{self.checkpoint.folder}. Build the groups as they were saved. Or: {_ADVICE}"
                    )
        if len(groups) == len(self.optimizer.param_groups):
            self.settings = {
                i: group.settings for i, group in enumerate(groups) if not group.parameters
            } | self.settings

    def ranges(self) -> Iterator[tuple[str, int, int]]:
        for slot, state in self.states.items():
            if share := self.optimizer.updater.share_of(slot):
                for key in (optimizer_key(self.names[slot], name) for name in state.tensors):
                    whole = self.optimizer.updater.whole_tensors
                    yield (key, 0, self.checkpoint.tensors[key].numel) if whole else (key, share.start, share.stop)

    def apply(self) -> None:
        optimizer, updater = self.optimizer, self.optimizer.updater
        for index, settings in self.settings.items():
            _update_group(optimizer.param_groups[index], settings)
        for slot in self.members:
            share = updater.share_of(slot)
            if share and slot in self.states:
                updater.set_state(slot, self._state(slot, share))
            elif not _is_unused(updater.state_of(slot)):
                updater.set_state(slot, {})
        if self.record is not None:
            optimizer.state.update(self.record.own)
        if self.checkpoint.run.loss_scale is not None:
            optimizer.loss_scaler.load_state_dict(self.checkpoint.run.loss_scale)

    def _state(self, slot: Slot, share: slice) -> dict[str, Any]:
        record, gradient, updater = self.states[slot], slot.flat.gradient, self.optimizer.updater
        assert gradient is not None
        group, device = self.optimizer.param_groups[self.members[slot]], gradient.place.device
        step_device = device if group.get("capturable") or group.get("fused") else torch.device("cpu")
        state = {
            name: _moved(value, step_device if name == "step" else device) for name, value in record.values.items()
        }
        for name in record.tensors:
            key = optimizer_key(self.names[slot], name)
            info = self.checkpoint.tensors[key]
            if updater.whole_tensors:
                shape, dtype, start = info.shape, info.dtype, 0
            else:
                shape, start = (share.stop - share.start,), share.start
                dtype = gradient.dtype if info.dtype.is_floating_point else info.dtype
            kept = updater.state_of(slot).get(name)
            if not _is_reusable(kept, shape, dtype):
                kept = gradient.place.empty(shape, dtype)
            self.checkpoint.fill(key, start, fetch(kept).view(-1))  # type: ignore[arg-type]
            state[name] = kept
        return state


def _is_unused(state: dict[str, Any]) -> bool:
    """State that the optimizer made when it was built, as Adagrad does, and may not make again."""
    return "step" in state and float(state["step"]) == 0


def _is_reusable(kept: Kept | None, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    whole = isinstance(kept, Filed) or (isinstance(kept, Tensor) and kept.is_contiguous())
    return kept is not None and whole and (tuple(kept.shape), kept.dtype) == (shape, dtype)


def _moved(value: Any, device: torch.device) -> Any:
    return torch_private.map_instances(Tensor, lambda tensor: tensor.to(device), value)


def _update_group(group: dict[str, Any], settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if key in live.LOCAL_SETTINGS:
            continue
        if isinstance(group.get(key), Tensor):  # a compiled update or a schedule may hold on to it
            group[key].copy_(torch.as_tensor(value))
        else:
            group[key] = value.item() if isinstance(value, Tensor) and isinstance(group.get(key), float) else value
