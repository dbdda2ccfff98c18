"""Keeps what checkpointed blocks save, so that backward need not recompute them.

The checkpoint stays in place, and the kept tensors are only a cache in front of it. So they can be dropped at any
moment, and backward then recomputes as usual.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.execution.runtime import runtime
from truezero.execution.saved_tensors import SavedActivation, WeightHandle, handle_for
from truezero.torch_private import SavedHooks


class KeptActivations:
    """Keeps block after block, until `allowance` bytes are in use."""

    def __init__(self) -> None:
        self.allowance = 0
        # The thread that runs the model's forward pass. Checkpoints elsewhere are left alone.
        self.thread: int | None = None
        # The most bytes that all blocks together would have kept at one time.
        self.wanted = 0
        self._most_kept = 0
        self._blocks: weakref.WeakSet[_Block] = weakref.WeakSet()

    def around(self, hooks: SavedHooks) -> SavedHooks:
        """The saved-tensor hooks for a checkpoint that begins now, given torch's."""
        if self.thread != threading.get_ident() or torch_private.in_backward():
            return hooks
        others = list(self._blocks)
        wanted_before = sum(other.nbytes for other in others)
        kept = sum(other.nbytes for other in others if other.is_kept)
        self._most_kept = max(self._most_kept, kept)

        def note_size(nbytes: int) -> None:
            self.wanted = max(self.wanted, wanted_before + nbytes)

        block = _Block(hooks, self.allowance - kept, note_size)
        self._blocks.add(block)
        return block.pack, block.unpack

    def widen(self, nbytes: int) -> None:
        """Allow `nbytes` more than has been kept so far."""
        self.allowance = max(self.allowance, self._most_kept + nbytes)

    def drop(self) -> None:
        self.allowance = self._most_kept = 0
        for block in self._blocks:
            block.drop()


class _Block:
    """One run of one checkpoint. The autograd graph keeps it alive."""

    def __init__(self, hooks: SavedHooks, room: int, note_size: Callable[[int], None]) -> None:
        self.nbytes, self.is_kept = 0, room > 0
        self._pack, self._recompute = hooks
        self._room, self._note_size = room, note_size
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        # By what torch's own hook has packed, which autograd frees as soon as it has used it.
        self._kept: weakref.WeakKeyDictionary[Any, SavedActivation | WeightHandle] = weakref.WeakKeyDictionary()
        # If the checkpoint runs inside a unit, this unshards that unit, as a recomputation would.
        self._reopen_unit = runtime.calls.reopening(lambda: None)
        self._collectives_before = runtime.script_collectives

    def drop(self) -> None:
        self.is_kept = False
        self._kept.clear()

    @torch_private.never_compiled
    def pack(self, tensor: Tensor) -> Any:
        packed = self._pack(tensor)
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            self.drop()  # Its size cannot be told.
            return packed
        if runtime.script_collectives != self._collectives_before:
            self.drop()  # A recomputation repeats the collective, so all ranks must make one.
            return packed
        if not (handle := handle_for(tensor, {}, runtime.registry)):
            self._count(tensor)
        if self.nbytes > self._room:
            self.drop()
        if self.is_kept:
            self._kept[packed] = handle or SavedActivation(Tensor.detach(tensor), torch_private.version_of(tensor))
        return packed

    def _count(self, tensor: Tensor) -> None:
        base = torch_private.view_base(tensor)
        if isinstance(base, nn.Parameter):
            return
        if (storage := tensor.untyped_storage()) not in self._counted:
            self._counted.add(storage)
            self.nbytes += storage.nbytes()
            self._note_size(self.nbytes)

    def unpack(self, packed: Any) -> Tensor:
        kept = self._kept.get(packed)
        if isinstance(kept, WeightHandle):
            self._reopen_unit()
            if kept.info.flat.is_unsharded and torch_private.version_of(kept.param) == kept.version:
                return kept.restore()
        elif kept is not None and torch_private.version_of(kept.tensor) == kept.version:
            return kept.tensor
        self.drop()  # Frees the room that the recomputation needs.
        return self._recompute(packed)
