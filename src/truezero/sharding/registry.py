"""Finds the place of a parameter in a flat buffer, without sticking anything on the parameter."""

from __future__ import annotations

import contextlib
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import Tensor, nn

from truezero.sharding.halves import Halves
from truezero.sharding.hidden import new_placeholder, point_at, raw_data, raw_grad
from truezero.sharding.places import fetch
from truezero.torch_private import subclasses_off, version_of

if TYPE_CHECKING:
    from truezero.sharding.flat import Flat

_slots: dict[int, Slot] = {}
_uids = itertools.count()


class Slot:
    """One parameter in a flat buffer. It lives as long as the parameter, with or without an engine."""

    def __init__(self, param: nn.Parameter, name: str, flat: Flat, index: int) -> None:
        key, earlier = id(param), slot_of(param)
        self.uid = next(_uids)
        self.name, self.flat, self.index = name, flat, index
        # Sorts slots alike on all ranks.
        self.order = flat.number, index
        self.shape = param.shape
        self.piece = flat.layout.piece(index, flat.group.index)
        self.plain_class: type[nn.Parameter] = earlier.plain_class if earlier else type(param)
        # In-place operations that the master has taken in.
        self.seen_version = version_of(param)
        # The rank whose edits count, while a script says so.
        self.modifier: int | None = None
        # Whether `.data` was used since then. A write through it may leave the values as they were.
        self.handed_out = False
        # What `.data` and `detach()` gave out. These must keep their values when `.data` is rebound.
        self.aliases: list[weakref.ref[Tensor]] = []
        self._placeholder: Tensor | None = None
        exiting = sys.is_finalizing  # Bound now: at exit, the module's globals may go before the parameter.

        def forget(_: object) -> None:
            if not exiting() and (slot := _slots.pop(key, None)):
                slot.flat.free_if_vacant()

        self._param: weakref.ref[nn.Parameter] | None = weakref.ref(param, forget)
        if earlier:
            earlier.vacate()
        _slots[key] = self

    @property
    def param(self) -> nn.Parameter | None:
        """None once the parameter has been deleted, or has moved elsewhere."""
        return self._param() if self._param else None

    @property
    def placeholder(self) -> Tensor:
        """The parameter's data while it is hidden."""
        if self._placeholder is None or self._placeholder.dtype != self.flat.dtype:
            self._placeholder = new_placeholder(self.name, self.shape, self.flat.dtype, self.flat.device)
        return self._placeholder

    @property
    def partitioned(self) -> bool:
        return self.flat.placement.partitioned

    @property
    def gathered(self) -> bool:
        return self.flat.shown is not None

    @property
    def shard_numel(self) -> int:
        return self.piece.numel

    def local_weight(self) -> Tensor:
        """This rank's piece of the master, for reading only."""
        master, part = self.flat.master, self.piece.in_shard
        return master.read(part) if isinstance(master, Halves) else fetch(master)[part]

    @contextlib.contextmanager
    def detached(self, values: Tensor, gradient: Tensor) -> Iterator[nn.Parameter]:
        """Inside, the parameter is an ordinary one with these values and this gradient."""
        param = self.param
        assert param is not None
        with subclasses_off():
            kind, own_values = type(param), raw_data.__get__(param)
        del _slots[id(param)]
        try:
            point_at(param, values, self.plain_class)
            raw_grad.__set__(param, gradient)
            yield param
        finally:
            raw_grad.__set__(param, None)
            point_at(param, own_values, self.plain_class)
            param.__class__, self.seen_version, _slots[id(param)] = kind, version_of(param), self

    def vacate(self) -> None:
        """Leave the parameter to itself. The caller gives it new data."""
        if (param := self.param) is not None:
            param.__class__ = self.plain_class
            del _slots[id(param)]
        self._param = None
        self.flat.free_if_vacant()


def slot_of(param: object) -> Slot | None:
    return _slots.get(id(param))
