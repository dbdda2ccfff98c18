"""Runs a module again as it was: in backward, after a trial, or on another rank."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import nn

from truezero.transforms.base.snapshot import ATOMS, Path, Snapshot

_BOOKKEEPING = frozenset({*vars(nn.Module()), "__dict__"})


class ModuleState(Snapshot):
    """All that a call of a module depends on, beside its arguments and the values of its tensors.

    That is the attributes of all its submodules with the containers in them, which tensors are its weights, what the
    script's code in it names, the generators and autocast. A script may change any of these before backward.
    """

    def __init__(self, module: nn.Module, device: torch.device, uses: Any = None) -> None:
        """`uses` is any further code or object that the call depends on."""
        super().__init__(dict.fromkeys(module.modules()), uses, device)
        self._device = device
        is_on = torch.is_autocast_enabled(device.type)
        self.autocast_dtype = torch.get_autocast_dtype(device.type) if is_on else None

    def autocast(self) -> torch.autocast:
        """`replayed` leaves this out, since a backward pass must run outside autocast."""
        return autocast_to(self.autocast_dtype, self._device)

    def values(self) -> dict[Path, Any]:
        """The tensors, containers and objects that were reached, without the tables that every object has."""
        return {path: value for value, path, _ in self.reached if path[-1] not in _BOOKKEEPING}

    def constants(self) -> list[torch.Tensor]:
        """The tensors that were reached and have no gradient, such as buffers and a loss's class weights."""
        tensors = (value for value, _, _ in self.reached if type(value) is torch.Tensor)
        return [each for each in tensors if not each.requires_grad and not each.is_inference()]

    def plain_values(self) -> bytes:
        """The numbers, flags, strings and lists of them, for `assign` on another rank. Equal values pickle alike."""
        found = {table.path: plain for table, entries in self.tables if (plain := self._plain_entries(entries))}
        pickler = pickle.Pickler(packed := io.BytesIO())
        pickler.fast = True  # Its memo would tell one object from two equal ones.
        pickler.dump(found)
        return packed.getvalue()

    def assign(self, plain_values: bytes) -> None:
        """Take on the `plain_values` of the same module at another time, or on another rank. Use it in `replayed`."""
        theirs = pickle.loads(plain_values)
        for table, entries in self.tables:
            if (own := self._plain_entries(entries)) or table.path in theirs:
                others = {key: value for key, value in table.read().items() if key not in own}
                table.write(others | theirs.get(table.path, {}))

    def _plain_entries(self, entries: dict[Any, Any]) -> dict[str, Any]:
        """Private names count only if the script's code has them: transformers marks modules differently by rank."""
        named = (name for name in entries if type(name) is str and (name in self.names or not name.startswith("_")))
        return {name: entries[name] for name in sorted(named) if _is_plain(entries[name])}


def autocast_to(dtype: torch.dtype | None, device: torch.device) -> torch.autocast:
    """Without the cache of casts, which would outlive the stand-ins."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in ATOMS - {torch.device} or isinstance(value, np.generic | np.ndarray)
