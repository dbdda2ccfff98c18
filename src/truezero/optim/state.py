"""Keeps `optimizer.state` true to one process, while each rank stores only its share.

The share is in `ParamInfo.state`. Between updates the optimizer's own tables hold a proxy for each tensor, and a copy
of each number. A script may change those tables freely, and `absorb` carries its changes into the shares.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from truezero import torch_private
from truezero.core.disk import DiskTensor
from truezero.core.flat_param import OptimizerState, ParamInfo, TensorSpec
from truezero.core.grad_edits import EditSummary, checksum
from truezero.core.runtime import runtime
from truezero.core.storage import StorageTier, copy_to, fetch, is_bulky, is_plain, move_to
from truezero.core.subclasses import is_wrapper
from truezero.optim.kinds import COUNTERS, MOMENTS
from truezero.optim.state_proxy import EditLog, OwnedElsewhere, StateSource, fetched
from truezero.optim.wrapped import family
from truezero.semantics.proxy import Proxy

# One parameter's state. The keys of a wrapped optimizer begin with its path, as in "inner./exp_avg".
State = dict[str, Any]
_PAGED_KEYS = ("state1", "state2")


class _Value(NamedTuple):
    """Immutable and small, so every rank gets a copy."""

    value: Any


class _Object(NamedTuple):
    kind: str


# What one process would have under each key.
Description = dict[str, TensorSpec | _Value | _Object]


class ShardedState:
    """Stores this rank's share of the optimizer's state, and shows the script proxies in its `state` dicts, or tables.

    After an update, `changes` and `publish` refresh the proxies. Before one, `absorb` takes in the script's edits.
    """

    # Set by `divide_by`.
    _owner_of: Callable[[ParamInfo], int | None]
    _replicated: bool

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._described: dict[ParamInfo, Description] = {}
        self._shown: dict[ParamInfo, State] = {}
        # Stored since the last `publish`. A change in place needs no new description.
        self._stored: set[ParamInfo] = set()
        self._replacement_counts: dict[tuple[ParamInfo, str], int] = {}
        self._edits: EditLog = {}

    # This rank's share.

    def divide_by(self, owner_of: Callable[[ParamInfo], int | None], *, replicated: bool) -> None:
        """`owner_of` gives the index in the shard group that keeps a parameter's state whole, or None if it is cut."""
        assert not self._described
        self._owner_of, self._replicated = owner_of, replicated

    def keeps(self, info: ParamInfo) -> bool:
        owner = self._owner_of(info)
        return bool(info.piece.numel) if owner is None else owner == info.flat.shard_group.index

    def store(self, info: ParamInfo, state: Mapping[str, Any], tier: StorageTier | None = None) -> None:
        """Keep this rank's share in `tier`, by default where the gradient shard is. Counters stay as they are."""
        tier = tier or info.flat.grad.tier
        if state:  # `forget` must find it, also if the update fails before it is published.
            self._described.setdefault(info, {})
        self._stored.add(info)
        dtype = info.flat.placement.moment_dtype
        narrowed = {key: fetch(value).to(dtype) for key, value in state.items() if _needs_narrowing(info, key, value)}
        state = {**state, **narrowed}
        moved = {key: move_to(tier, value) for key, value in state.items() if is_bulky(value) and not is_paged(value)}
        info.state.values = state | {key: _paged_again(self._optimizer, key, value) for key, value in moved.items()}

    def mark_replaced(self, info: ParamInfo, key: str) -> None:
        self._replacement_counts[info, key] = self._replacement_counts.get((info, key), 0) + 1

    @contextlib.contextmanager
    def in_tables(self, states: dict[ParamInfo, State]) -> Iterator[None]:
        """Inside, the optimizers have just these states. Afterwards `states` holds what they have left there."""
        params = {info: info.param for info in states}
        outside = {path: _take_parameters(table) for path, table in self._tables().items()}
        tables = self._tables()
        for info, state in states.items():
            for path, part in _split(state, tables).items():
                tables[path][params[info]] = part
        try:
            yield
        finally:
            tables = self._tables()
            inside = {path: _take_parameters(table) for path, table in tables.items()}
            states.update({info: _joined(inside, param) for info, param in params.items()})
            for path, table in tables.items():
                table.update(outside.get(path, {}))

    # From the shares to the script.

    def changes(self, infos: Iterable[ParamInfo]) -> dict[tuple[int, int], Description]:
        """What this rank must tell the others of `infos`, after their shares have changed."""
        found = {}
        for info in filter(self._stored.__contains__, infos):
            is_first = self.keeps(info) and (self._owner_of(info) is not None or info.piece.in_tensor.start == 0)
            if is_first and not self._replicated and info.flat.replica_group.index == 0:
                description = self._describe(info, info.state.values)
                if repr(description) != repr(self._described.get(info, {})):
                    found[info.order] = description
        return found

    def publish(self, infos: Iterable[ParamInfo], changes: Iterable[Mapping[tuple[int, int], Description]]) -> None:
        """Given every rank's `changes`, bring the optimizers' tables up to date."""
        merged, tables = {order: each for found in changes for order, each in found.items()}, self._tables()
        for info in infos:
            self._stored.discard(info)
            if self._replicated:
                self._show(info, self._describe(info, info.state.values), tables)
            elif info.order in merged or self._owner_of(info) is not None:
                self._show(info, merged.get(info.order, self._described.get(info, {})), tables)

    def visible(self, info: ParamInfo) -> State:
        return _joined(self._tables(), info.param)

    def forget(self) -> None:
        """Empty the shares and the tables."""
        for info in self._described:
            info.state = OptimizerState()
        for table in self._tables().values():
            _take_parameters(table)
        self._described.clear()
        self._shown.clear()
        self._edits.clear()

    def unshard(self) -> None:
        """Empty the shares, and leave the whole state in the tables, on the host. All ranks call this."""
        wholes = {info.param: fetched(self.visible(info)) for info in sorted(self._described, key=lambda at: at.order)}
        runtime.all_gather_object("gathering the optimizer's state")  # Slower ranks may still be reading the shares.
        self._leave_in_tables(wholes)

    def hand_back(self) -> None:
        """When the engine has gone, leave this rank's share in the tables, for a later engine to take over."""
        self._leave_in_tables({info.param: self.extras(info) | info.state.values for info in self._described})

    def _leave_in_tables(self, states: Mapping[Any, State]) -> None:
        self.forget()
        tables = self._tables()
        for param, state in states.items():
            for path, part in _split(state, tables).items():
                tables[path][param] = part

    def take_share(self, info: ParamInfo) -> None:
        """The reverse of `hand_back`."""
        self.load(info, _joined(self._tables(), info.param))

    def load(self, info: ParamInfo, state: Mapping[str, Any]) -> None:
        """Take a saved share, with the script's extras. `publish` must follow."""
        extras = {key: value for key, value in state.items() if self._is_extra(info, key, value)}
        if extras:
            self._optimizer.state.setdefault(info.param, {}).update(extras)  # type: ignore[arg-type]
        self._described.setdefault(info, {})
        if self.keeps(info):
            self.store(info, {key: value for key, value in state.items() if key not in extras})

    def _is_extra(self, info: ParamInfo, key: str, value: Any) -> bool:
        is_piece = is_bulky(value) and tuple(value.shape) == (info.piece.numel,) != tuple(info.shape)
        return self._owner_of(info) is None and key not in MOMENTS | COUNTERS and not is_piece

    def _describe(self, info: ParamInfo, state: Mapping[str, Any]) -> Description:
        owner, description = self._owner_of(info), Description()
        for key, value in state.items():
            if isinstance(value, DiskTensor) or is_plain(value):
                is_cut = owner is None and key not in COUNTERS and (key in MOMENTS or is_bulky(value))
                shape = info.shape if is_cut else torch.Size(value.shape)
                on_host = not is_cut and not is_bulky(value) and value.is_cpu  # type: ignore[union-attr]
                first = info.flat.layout.first_owner(info.index)
                serial = self._replacement_counts.get((info, key), 0)
                description[key] = TensorSpec(
                    shape, value.dtype, is_cut, first if owner is None else owner, on_host, serial
                )
            else:
                description[key] = _Value(value) if _is_small(value) else _Object(type(value).__name__)
        return description

    def _show(self, info: ParamInfo, description: Description, tables: Mapping[str, Any]) -> None:
        before, specs, shown = self._shown.get(info, {}), info.state.specs, {}
        is_local = self._replicated or info.flat.shard_group.size == 1
        for key in specs.keys() - description.keys():
            del specs[key]
        for key, entry in description.items():
            if isinstance(entry, TensorSpec):
                is_same = specs.get(key) == entry and key in before
                shown[key] = before[key] if is_same else Proxy(StateSource(info, key, entry, is_local, self._edits))
                specs[key] = shown[key].source.spec
                continue
            specs.pop(key, None)
            if isinstance(entry, _Value) or self.keeps(info):
                shown[key] = entry.value if isinstance(entry, _Value) else info.state.values[key]
            else:
                shown[key] = OwnedElsewhere(info, key, entry.kind)
        parts = _split(self.extras(info, tables) | shown, tables)
        self._described[info], self._shown[info] = description, shown
        for path, table in tables.items():
            if path in parts:  # In place, since the script may hold the dict.
                table.setdefault(info.param, {}).clear()
                table[info.param].update(parts[path])
            else:
                table.pop(info.param, None)

    # From the script to the shares.

    def extras(self, info: ParamInfo, tables: Mapping[str, Any] | None = None) -> State:
        """What a script keeps beside the moments of an element-wise optimizer. It stays whole on every rank."""
        if self._owner_of(info) is not None:
            return {}
        known, state = self._shown.get(info, {}), _joined(tables or self._tables(), info.param)
        return {key: value for key, value in state.items() if key not in MOMENTS | COUNTERS and key not in known}

    def absorb(self, infos: Iterable[ParamInfo]) -> str | None:
        """Take in what the script has put into the tables or removed from them. Names a tensor that does not fit."""
        tables, edited = self._tables(), {}
        for info in infos:
            state, shown = _joined(tables, info.param), self._shown.get(info, {})
            if state.keys() != shown.keys():
                state = {key: state[key] for key in state if key not in self.extras(info, tables)}
            if state.keys() != shown.keys() or any(state[key] is not shown[key] for key in shown):
                # Proxies of other entries are read before any of them changes.
                new = {key: _real(value) for key, value in state.items() if key not in shown or value is not shown[key]}
                if misfit := next((key for key, value in new.items() if not self._fits(info, key, value)), None):
                    return f"{misfit} of {info.name}"
                edited[info] = state, new
        for info, (state, new) in edited.items():
            with torch_private.unobserved():
                self._replace(info, list(state), new, tables)
        return None

    def misfit(self, infos: Iterable[ParamInfo]) -> str | None:
        """Names a tensor in the tables that `absorb` would refuse. It changes nothing."""
        entries = (
            (info, *entry) for info in infos for entry in self.visible(info).items() if not isinstance(entry[1], Proxy)
        )
        return next((f"{key} of {info.name}" for info, key, value in entries if not self._fits(info, key, value)), None)

    def _fits(self, info: ParamInfo, key: str, value: Any) -> bool:
        """The fused kernels check no sizes."""
        is_moment = self._owner_of(info) is None and key in MOMENTS and value is not None
        return not is_moment or (is_plain(value) and value.numel() == info.shape.numel())

    def _replace(self, info: ParamInfo, keys: list[str], new: State, tables: Mapping[str, Any]) -> None:
        own = {key: self._own_part(info, key, value) for key, value in new.items()}
        described = self._described.get(info, {}) | self._describe(info, own)
        description = {key: described[key] for key in keys}
        for key in new:
            info.state.specs.pop(key, None)
        if self.keeps(info):
            self.store(info, {key: own[key] if key in own else info.state.values[key] for key in keys})
        # The CRC of the keys and shapes goes into the summary's `weight`, so ranks that changed other entries disagree.
        outline = repr({key: entry[:2] for key, entry in description.items()})
        sums = [checksum(value).cpu() for value in new.values() if is_plain(value)]
        sums += [torch.zeros(2, dtype=torch.float64, device="cpu")]
        self._edits.setdefault(f"{info.name}\0{zlib.crc32(outline.encode())}", []).extend(sums)
        self._show(info, description, tables)

    def _own_part(self, info: ParamInfo, key: str, value: Any) -> Any:
        if isinstance(value, Tensor) and is_wrapper(value) and self.keeps(info):
            return value.to(info.flat.device)  # Such as torchao's 8-bit moments, which no storage tier takes.
        if not is_plain(value) or key in COUNTERS:
            return value
        grad, values = info.flat.grad, value.detach()
        dtype = info.flat.placement.moment_dtype if is_narrowed(info, key, value) else grad.dtype
        if self._owner_of(info) is None and (key in MOMENTS or value.shape == info.shape):
            return copy_to(grad.tier, values.reshape(-1)[info.piece.in_tensor], dtype)
        return values.to(dtype, copy=True) if values.is_floating_point() and values.ndim else values

    def edit_summaries(self) -> dict[str, EditSummary]:
        """By parameter name. The step compares these, since each rank has applied the edits to its own share."""
        summaries: dict[str, EditSummary] = {}
        for label, sums in self._edits.items():
            name, _, outline = label.partition("\0")
            new = len(sums) + int(outline or 0), *torch.stack(sums).sum(0).tolist()
            summaries[name] = EditSummary(*map(sum, zip(summaries.get(name, (0, 0.0, 0.0)), new, strict=True)))  # type: ignore[arg-type]
        return summaries

    def clear_edits(self) -> None:
        self._edits.clear()

    def _tables(self) -> dict[str, Any]:
        """Each `state` dict of the optimizer and of those that it wraps, once, by the prefix of its keys."""
        tables: dict[str, Any] = {}
        for path, each in family(self._optimizer).items():
            if not any(each.state is table for table in tables.values()):
                tables[path and f"{path}/"] = each.state
        return tables


def is_narrowed(info: ParamInfo, key: str, value: Any) -> bool:
    """Whether an entry is kept in 16 bits. Of an unknown optimizer's, only those with the usual names are."""
    return info.flat.placement.narrow_moments and key in MOMENTS and is_bulky(value) and value.dtype.is_floating_point


def _needs_narrowing(info: ParamInfo, key: str, value: Any) -> bool:
    return is_narrowed(info, key, value) and value.dtype != info.flat.placement.moment_dtype


def is_paged(value: object) -> bool:
    """bitsandbytes' paged state looks like a host tensor, but CUDA moves it by itself, so it must stay as it is."""
    return getattr(value, "is_paged", False) is True


def _paged_again(optimizer: Optimizer, key: str, value: Any) -> Any:
    """Move state that was loaded or assigned into paged memory, if the optimizer would have put it there."""
    if not is_paged(optimizer) or key not in _PAGED_KEYS or not isinstance(value, Tensor) or value.is_cpu:
        return value
    buffer = optimizer.get_state_buffer(value, dtype=value.dtype)  # type: ignore[attr-defined]
    return buffer.copy_(value) if is_paged(buffer) else value


def _take_parameters(table: dict[Any, Any]) -> dict[Tensor, Any]:
    return {key: table.pop(key) for key in list(table) if isinstance(key, Tensor)}


def _joined(tables: Mapping[str, Any], param: Any) -> State:
    return {
        f"{path}{key}" if path else key: value
        for path, table in tables.items()
        for key, value in table.get(param, {}).items()
    }


def _split(state: Mapping[str, Any], tables: Mapping[str, Any]) -> dict[str, State]:
    parts: dict[str, State] = {}
    for key, value in state.items():
        path = next((path for path in tables if path and isinstance(key, str) and key.startswith(path)), "")
        parts.setdefault(path, {})[key.removeprefix(path) if path else key] = value
    return parts


def _real(value: Any) -> Any:
    return value.clone() if isinstance(value, Proxy) else value


def _is_small(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_small, value))
    return value is None or isinstance(value, bool | int | float | str | torch.dtype | np.generic)
