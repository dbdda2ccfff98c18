"""Whole parameters for the length of a `with` block."""

import contextlib
from collections.abc import Iterable
from types import TracebackType
from typing import Any

from torch import Tensor, nn

from truezero.errors import RankError, UsageError
from truezero.sharding import calls, edits
from truezero.sharding.registry import Slot, slot_of
from truezero.transport.agreement import Stance, Verb
from truezero.transport.world import get_world
from truezero.zero.init import partition_early


class GatheredParameters(contextlib.AbstractContextManager[None]):
    """Inside, the parameters are whole and need no other rank. All ranks enter, with the same parameters in any order.

    With `modifier_rank`, that rank's edits go to all ranks at the end. Without, an edit is kept if every rank made it,
    and refused otherwise. Entries that are None or ordinary tensors are ignored.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        listed = [] if not enabled else [params] if params is None or isinstance(params, Tensor) else list(params)
        if modifier_rank:  # What is still whole under `Init` would later take rank 0's values.
            partition_early(listed)
        self._slots = sorted({slot for param in listed if (slot := slot_of(param))}, key=lambda slot: slot.uid)
        self._flats = list(dict.fromkeys(slot.flat for slot in self._slots))
        self._gathered = [flat for flat in self._flats if flat.gatherer]
        self._modifier = modifier_rank
        self._outer_modifiers: list[dict[Slot, int | None]] = []
        if self._slots and modifier_rank is not None and not 0 <= modifier_rank < get_world().size:
            raise UsageError(f"modifier_rank is {modifier_rank}, but the ranks are 0 to {get_world().size - 1}.")

    def __enter__(self) -> None:
        if self._slots and self._modifier is not None:
            # Earlier edits are not this modifier's to overrule.
            edits.synchronize(self._flats, "entering GatheredParameters")
        if self._gathered:
            calls.hold_for_script(self._gathered, f"entering GatheredParameters for {self._slots[0].name}")
        for flat in self._flats:
            flat.pins += 1
        self._outer_modifiers.append({slot: slot.modifier for slot in self._slots})
        for slot in self._slots:
            if slot.param is not None:
                edits.lend(slot)
            if self._modifier is not None:
                slot.modifier, slot.handed_out = self._modifier, False

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        for flat in self._flats:
            flat.pins -= 1
        calls.release(self._gathered, "use")
        try:
            if self._slots and (error is None or (isinstance(error, Exception) and not isinstance(error, RankError))):
                self._settle()
        finally:
            for slot, modifier in self._outer_modifiers.pop().items():
                slot.modifier = modifier

    def _settle(self) -> None:
        doing = "leaving GatheredParameters"
        with calls.scope(Stance.AFTER_USE, doing):
            if self._modifier is not None:
                edits.synchronize([], doing, declared=[slot for slot in self._slots if slot.param is not None])
                return
            # Below stage 3 one rank may read by itself, so there an edit is settled at the next step.
            agreement = get_world().agreement
            for flat in self._flats:
                if flat.placement.partitioned and not flat.pins:
                    agreement.engage()
                    if edits.edited(flat):
                        agreement.ask(Verb.SETTLE, flat.number)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Has nothing to do: a parameter is gathered wherever it is used."""
    if not isinstance(parameter, nn.Parameter):
        raise UsageError(f"register_external_parameter takes an nn.Parameter, not a {type(parameter).__name__}.")


unregister_external_parameter = register_external_parameter
