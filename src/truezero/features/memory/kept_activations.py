"""Keeps what checkpointed blocks save, so that backward need not recompute them.

The checkpoint stays in place, and the kept tensors are only a cache in front of it. So they can be dropped at any
moment, and backward then recomputes as usual.
"""

import functools
import threading
import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.runtime import runtime
from truezero.core.saved_tensors import SavedActivation, WeightHandle, handle_for
from truezero.semantics.patching import patched
from truezero.torch_private import SavedHooks


class KeptActivations:
    """Keeps block after block, until `allowance` bytes are in use."""

    def __init__(self) -> None:
        self.allowance = 0
        # The thread that runs the model's forward pass. Checkpoints elsewhere are left alone.
        self.thread: int | None = None
        # The most bytes that all blocks together would have kept at one time.
        self.wanted = 0
        # Over the blocks that are alive: the bytes that they would keep, and that they do.
        self.saved_bytes = self.kept_bytes = 0
        # The most that has been kept at one time since the last `drop`.
        self.most_kept = 0
        self._blocks: weakref.WeakSet[_Block] = weakref.WeakSet()

    def intercepting_checkpoints(self) -> AbstractContextManager[None]:
        """Inside, torch's non-reentrant checkpoints save through this cache."""
        make_hooks = getattr(*torch_private.CHECKPOINT_HOOKS)

        @torch_private.never_compiled
        def make_and_wrap(hooks: Any, *args: Any, **kwargs: Any) -> None:
            make_hooks(hooks, *args, **kwargs)
            if self.thread != threading.get_ident() or torch_private.in_backward():
                return
            self.most_kept = max(self.most_kept, self.kept_bytes)
            own = hooks.pack_hook
            self._blocks.add(block := _Block((own, hooks.unpack_hook), self))
            # From 2.14 on, torch keeps attributes on the first hook, which a method cannot have.
            hooks.pack_hook, hooks.unpack_hook = functools.partial(block.pack), block.unpack
            vars(hooks.pack_hook).update(vars(own))

        return patched(*torch_private.CHECKPOINT_HOOKS, make_and_wrap)

    def allow(self, nbytes: int) -> None:
        """Blocks that are already kept stay."""
        self.allowance = nbytes

    def drop(self) -> None:
        self.allowance = self.most_kept = 0
        for block in self._blocks:
            block.drop()


class _Saved:
    """One saved tensor: what torch's own hook has packed, and the tensor if it is kept. Autograd frees it after use."""

    __slots__ = ("__weakref__", "kept", "packed")

    def __init__(self, packed: Any) -> None:
        self.packed = packed
        self.kept: SavedActivation | WeightHandle | None = None


class _Block:
    """One run of one checkpoint. The autograd graph keeps it alive."""

    def __init__(self, hooks: SavedHooks, cache: KeptActivations) -> None:
        self._cache, self.nbytes, self.is_kept = cache, 0, cache.kept_bytes < cache.allowance
        self._pack, self._recompute = hooks
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._kept: list[weakref.ref[_Saved]] = []
        # If the checkpoint runs inside a unit, this unshards that unit, as a recomputation would.
        self._reopen_unit = runtime.calls.reopening(lambda: None)
        self._collectives_before = runtime.script_collectives

    def drop(self) -> None:
        self._cache.kept_bytes -= self.nbytes * self.is_kept
        self.is_kept = False
        while self._kept:
            if saved := self._kept.pop()():
                saved.kept = None

    def __del__(self) -> None:
        self._cache.saved_bytes -= self.nbytes
        self._cache.kept_bytes -= self.nbytes * self.is_kept

    @torch_private.starts_no_graph
    def pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(self._pack(tensor))
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            self.drop()  # Its size cannot be told.
            return saved
        if runtime.script_collectives != self._collectives_before:
            self.drop()  # A recomputation repeats the collective, so all ranks must make one.
            return saved
        if not (handle := handle_for(tensor, {}, runtime.registry)):
            self._count(tensor)
        if self._cache.kept_bytes > self._cache.allowance:
            self.drop()
        if self.is_kept:
            saved.kept = handle or SavedActivation(Tensor.detach(tensor), torch_private.version_of(tensor))
            self._kept.append(weakref.ref(saved))
        return saved

    def _count(self, tensor: Tensor) -> None:
        base = torch_private.view_base(tensor)
        if isinstance(base, nn.Parameter):
            return
        if (storage := tensor.untyped_storage()) not in self._counted:
            self._counted.add(storage)
            cache, nbytes = self._cache, storage.nbytes()
            self.nbytes += nbytes
            cache.saved_bytes += nbytes
            cache.kept_bytes += nbytes * self.is_kept
            cache.wanted = max(cache.wanted, cache.saved_bytes)

    def unpack(self, saved: _Saved) -> Tensor:
        kept = saved.kept
        if isinstance(kept, WeightHandle):
            self._reopen_unit()
            if kept.info.flat.is_unsharded and torch_private.version_of(kept.param) == kept.version:
                return kept.restore()
        elif kept is not None and torch_private.version_of(kept.tensor) == kept.version:
            return kept.tensor
        self.drop()  # Frees the room that the recomputation needs.
        return self._recompute(saved.packed)
