"""Whole parameters for the length of a `with` block."""

import contextlib
from collections.abc import Iterable
from types import TracebackType
from typing import Any

from torch import Tensor, nn

from truezero.core.flat_param import FlatState
from truezero.core.gather_scheduler import Needs, Pass
from truezero.core.rewrite import by_flat
from truezero.core.runtime import info_of, runtime
from truezero.core.unsharded import Precision
from truezero.distributed.coordinator import Phase, RequestKind
from truezero.errors import RankError, UsageError
from truezero.semantics.parts import parts_of
from truezero.semantics.writes import OuterModifiers, writes_of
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
        parts = (part for param in listed if isinstance(param, nn.Parameter) for part in parts_of(param).values())
        self._infos = sorted({info for part in parts if (info := info_of(part))}, key=lambda info: info.order)
        self._flats = by_flat(self._infos)
        self._gathered = [flat for flat in self._flats if not flat.placement.persistent]
        self._modifier = modifier_rank
        # For each time that this object is entered, and each flat.
        self._outer_modifiers: list[list[OuterModifiers]] = []
        if self._infos and modifier_rank is not None and not 0 <= modifier_rank < runtime.world.size:
            raise UsageError(f"modifier_rank is {modifier_rank}, but the ranks are 0 to {runtime.world.size - 1}.")

    def __enter__(self) -> None:
        if not self._infos:
            return
        if self._modifier is not None:
            # Commit earlier writes first, so that the modifier's values do not replace them.
            runtime.executor.synchronize(self._flats, "entering GatheredParameters")
        if self._gathered:
            runtime.may_need_memory("gathering parameters", sum(flat.layout.numel for flat in self._gathered))
            activity = f"entering GatheredParameters for {self._infos[0].name}"
            runtime.executor.wait_for_peers(activity)
            with runtime.calls.scope(Phase.AFTER_USE, activity):
                runtime.calls.unshard(dict.fromkeys(self._gathered, Precision.EXACT))
        for flat in self._flats:
            flat.count_open_block(+1)
        self._outer_modifiers.append(
            [writes_of(flat).begin_block(infos, self._modifier) for flat, infos in self._flats.items()]
        )

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._infos:
            return
        for flat in self._flats:
            flat.count_open_block(-1)
        runtime.calls.reshard(self._gathered, Pass.SCRIPT)
        try:
            if error is None or (isinstance(error, Exception) and not isinstance(error, RankError)):
                self._commit_writes()
        finally:
            for flat, outer in zip(self._flats, self._outer_modifiers.pop(), strict=True):
                writes_of(flat).end_block(outer)

    def _worth_keeping(self) -> Needs:
        """A script that takes part of one unit is likely to stream the rest, so that stays until the next gather."""
        in_part = [flat for flat in self._gathered if len(self._flats[flat]) < len(flat.infos)]
        return dict.fromkeys(in_part, Precision.EXACT) if len({flat.name for flat in self._gathered}) == 1 else {}

    def _commit_writes(self) -> None:
        activity, executor = "leaving GatheredParameters", runtime.executor
        with runtime.calls.scope(Phase.AFTER_USE, activity, self._worth_keeping()), contextlib.ExitStack() as declared:
            if self._modifier is not None:
                for flat, infos in self._flats.items():
                    declared.enter_context(writes_of(flat).declaring(infos))
                executor.synchronize(self._flats, activity)
                return
            # Below stage 3 one rank may read by itself, so there a write is committed at the next step.
            for flat in self._flats:
                if flat.placement.is_stage3 and not flat.open_blocks and flat.state is not FlatState.FREED:
                    executor.mark_needed()
                    if flat.writes.find():
                        executor.request(RequestKind.COMMIT_WRITES, flat)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Has nothing to do: a parameter is gathered wherever it is used."""
    if not isinstance(parameter, nn.Parameter):
        raise UsageError(f"register_external_parameter takes an nn.Parameter, not a {type(parameter).__name__}.")


unregister_external_parameter = register_external_parameter
