"""Matches saved optimizer state to the engine's optimizer by parameter name, and loads this rank's share."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from truezero import torch_private
from truezero.checkpoint import codec, live
from truezero.checkpoint.contents import OBJECTS, OWN_STATE, Checkpoint, GroupRecord, StateRecord, optimizer_key
from truezero.checkpoint.objects import Trusted
from truezero.core.disk import DiskTensor
from truezero.core.flat_param import ParamInfo
from truezero.core.storage import StoredTensor, fetch
from truezero.errors import CheckpointError
from truezero.log import warn
from truezero.optim import own_state
from truezero.optim.sharded import ShardedOptimizer

# DeepSpeed and Trainer do not record which optimizer they saved, so it is recognised by the names of its tensors.
_TENSORS = {
    "Adam": {"exp_avg", "exp_avg_sq"},
    "Lamb": {"exp_avg", "exp_avg_sq"},
    "Lion": {"exp_avg"},
    "SGD": {"momentum_buffer"},
    "Adagrad": {"sum"},
    "RMSprop": {"square_avg"},
    "Muon": {"momentum_buffer"},
}
_ADVICE = (
    "To start the optimizer afresh, pass load_optimizer_states=False, or under Trainer load only the weights, "
    "with from_pretrained."
)


class OptimizerLoad:
    def __init__(self, optimizer: ShardedOptimizer, checkpoint: Checkpoint, names: dict[ParamInfo, str]) -> None:
        """`names` gives the name under which each weight is stored. Refuses what does not fit, and changes nothing."""
        self.optimizer, self.checkpoint, self.names = optimizer, checkpoint, names
        self.members = optimizer.members()
        self.states: dict[ParamInfo, StateRecord] = {}
        self.settings: dict[int, dict[str, Any]] = {}
        self.objects: dict[ParamInfo, dict[str, Any]] = {}
        self.own_state: dict[str, Any] = {}
        if checkpoint.optimizer_fault:
            raise CheckpointError(
                f"The optimizer's state in {checkpoint.folder} cannot be read: {checkpoint.optimizer_fault}. {_ADVICE}"
            )
        self.record = record = checkpoint.run.optimizer
        if record is None:
            warn(f"{checkpoint.folder} holds no optimizer state, so the optimizer starts afresh.")
            return
        saved = {info: names[info] for info in self.members if info in names}
        self.states = {info: record.state[name] for info, name in saved.items() if name in record.state}
        self._check_kind(record.kind)
        self._check_shapes()
        updater, trusted = optimizer.updater, live.trusted_classes(optimizer)
        wanted = (info for info, state in self.states.items() if state.has_objects)
        keys = {info: OBJECTS + names[info] for info in wanted if updater.share_of(info) or not updater.whole_tensors}
        with torch_private.as_in_a_script():
            self.objects = {info: self._decoded(key, trusted) for info, key in keys.items()}
            self.own_state = self._decoded(OWN_STATE, trusted) if OWN_STATE in checkpoint.tensors else {}
        if fault := own_state.mismatch(updater, self.own_state):
            raise CheckpointError(
                f"The optimizer does not fit {checkpoint.folder}. {fault} Build it as it was saved. Or: {_ADVICE}"
            )
        self._match_groups(record.groups, saved)
        if dropped := sorted(record.state.keys() & set(names.values()) - set(saved.values())):
            warn(f"The optimizer lacks {len(dropped)} weights, such as {dropped[0]}, so their state is not loaded.")

    def _decoded(self, key: str, trusted: Trusted) -> Any:
        if key not in self.checkpoint.tensors:
            raise CheckpointError(f"{self.checkpoint.folder} lacks {key}. {_ADVICE}")
        return codec.decode(self.checkpoint.read_bytes(key), f"{key} in {self.checkpoint.folder}", trusted)

    def _check_kind(self, saved: str | None) -> None:
        own = self.optimizer.updater.optimizer
        kind = live.optimizer_kind(own)
        has_tensors = all(_tensors_kept(own, info) <= set(state.tensors) for info, state in self.states.items())
        if not (saved == kind if saved else has_tensors):
            raise CheckpointError(
                f"{self.checkpoint.folder} holds the state of {saved or 'another optimizer'}, but the engine has "
                f"{kind}. {_ADVICE}"
            )

    def _check_shapes(self) -> None:
        for info, state in self.states.items():
            for key in (optimizer_key(self.names[info], name) for name in state.tensors):
                tensor_info = self.checkpoint.tensors.get(key)
                if tensor_info is None or (
                    not self.optimizer.updater.whole_tensors and tensor_info.shape != tuple(info.shape)
                ):
                    raise CheckpointError(f"{key} in {self.checkpoint.folder} does not fit its weight. {_ADVICE}")

    def _match_groups(self, groups: list[GroupRecord], saved: dict[ParamInfo, str]) -> None:
        """Match saved groups to the optimizer's by their parameters, not their order: DeepSpeed drops empty groups."""
        group_of = {name: group for group in groups for name in group.parameters}
        first: dict[int, str] = {}
        for info, name in saved.items():
            if name in group_of:
                index = self.members[info]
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
        for info, state in self.states.items():
            if share := self.optimizer.updater.share_of(info):
                for key in (optimizer_key(self.names[info], name) for name in state.tensors):
                    whole = self.optimizer.updater.whole_tensors
                    yield (key, 0, self.checkpoint.tensors[key].numel) if whole else (key, share.start, share.stop)

    def apply(self) -> None:
        optimizer, updater = self.optimizer, self.optimizer.updater
        states = {info: self._state(info) for info in self.states}
        for info in self.members:
            if info not in states and _is_unused(info.state.values):
                states[info] = info.state.values
        updater.state.forget()
        if self.record is not None:
            with optimizer.unguarded(), torch_private.as_in_a_script():
                own_state.restore(updater, self.own_state)
        for index, settings in self.settings.items():
            _update_group(optimizer.param_groups[index], settings)
        for info, state in states.items():
            updater.state.load(info, state)
        if self.record is not None:
            optimizer.state.update(self.record.own)
        if self.checkpoint.run.loss_scale is not None:
            optimizer.loss_scaler.load_state_dict(self.checkpoint.run.loss_scale)

    def _state(self, info: ParamInfo) -> dict[str, Any]:
        record, gradient, updater = self.states[info], info.flat.grad, self.optimizer.updater
        group, device = self.optimizer.param_groups[self.members[info]], gradient.tier.device
        step_device = device if group.get("capturable") or group.get("fused") else torch.device("cpu")
        state = {
            name: _moved(value, step_device if name == "step" else device) for name, value in record.values.items()
        }
        state |= self.objects.get(info, {})
        share = updater.share_of(info)
        for name in record.tensors if share else ():
            assert share is not None
            key = optimizer_key(self.names[info], name)
            tensor_info = self.checkpoint.tensors[key]
            if updater.whole_tensors:
                shape, dtype, start = tensor_info.shape, tensor_info.dtype, 0
            else:
                shape, start = (share.stop - share.start,), share.start
                dtype = gradient.dtype if tensor_info.dtype.is_floating_point else tensor_info.dtype
            stored = info.state.values.get(name)
            if not _is_reusable(stored, shape, dtype):
                stored = gradient.tier.empty(shape, dtype)
            self.checkpoint.fill(key, start, fetch(stored).view(-1))  # type: ignore[arg-type]
            state[name] = stored
        return state


def _tensors_kept(optimizer: torch.optim.Optimizer, info: ParamInfo) -> set[str]:
    """The names of some tensors that this optimizer must have in its state for this weight."""
    if (kind := live.optimizer_kind(optimizer)) != "Adafactor":
        return _TENSORS.get(kind, set())
    # Adafactor factors the moment of a matrix. torch and transformers have other names for it.
    is_torchs = isinstance(optimizer, torch.optim.Adafactor)
    of_vector, of_matrix = ("variance", "row_var") if is_torchs else ("exp_avg_sq", "exp_avg_sq_row")
    return {of_matrix if len(info.shape) > 1 else of_vector}


def _is_unused(state: dict[str, Any]) -> bool:
    """State that the optimizer made when it was built, as Adagrad does, and may not make again."""
    return "step" in state and float(state["step"]) == 0


def _is_reusable(stored: StoredTensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    whole = isinstance(stored, DiskTensor) or (isinstance(stored, Tensor) and stored.is_contiguous())
    return stored is not None and whole and (tuple(stored.shape), stored.dtype) == (shape, dtype)


def _moved(value: Any, device: torch.device) -> Any:
    return torch_private.map_instances(Tensor, lambda tensor: tensor.to(device), value)


def _update_group(group: dict[str, Any], settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if key in own_state.LOCAL_SETTINGS:
            continue
        if isinstance(group.get(key), Tensor):  # a compiled update or a schedule may hold on to it
            group[key].copy_(torch.as_tensor(value))
        else:
            group[key] = value.item() if isinstance(value, Tensor) and isinstance(group.get(key), float) else value
