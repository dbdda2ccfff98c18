"""Finds the place of a parameter in a flat buffer, without sticking anything on the parameter."""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING

from torch import Tensor, nn

from truezero.sharding.places import fetch
from truezero.torch_private import version_of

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
        self.shape = param.shape
        self.piece = flat.layout.piece(index, flat.group.index)
        self.plain_class: type[nn.Parameter] = earlier.plain_class if earlier else type(param)
        # In-place operations that the master has taken in.
        self.seen_version = version_of(param)
        # The rank whose edits count, while a script says so.
        self.modifier: int | None = None
        # What `.data` and `detach()` gave out. These must keep their values when `.data` is rebound.
        self.aliases: list[weakref.ref[Tensor]] = []
        self._param: weakref.ref[nn.Parameter] | None = weakref.ref(param, lambda _: _slots.pop(key, None))
        if earlier:
            earlier.vacate()
        _slots[key] = self

    @property
    def param(self) -> nn.Parameter | None:
        """None once the parameter has been deleted, or has moved elsewhere."""
        return self._param() if self._param else None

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
        return fetch(self.flat.master)[self.piece.in_shard]

    def vacate(self) -> None:
        """Leave the parameter to itself. The caller gives it new data."""
        if (param := self.param) is not None:
            param.__class__ = self.plain_class
            del _slots[id(param)]
        self._param = None
        self.flat.free_if_vacant()


def slot_of(param: object) -> Slot | None:
    return _slots.get(id(param))
