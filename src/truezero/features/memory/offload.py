"""`truezero.offload_activations` and `cpu_checkpointing`: what forward saves for backward waits in pinned host memory.

With gradient checkpointing that is the checkpoints' inputs, also in compiled blocks, which save nothing else. Copies
run on side streams: one tensor is on its way down during forward, and the next one on its way back during backward.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.extension import Extension
from truezero.core.runtime import runtime
from truezero.core.saved_tensors import SavedActivation, handle_for
from truezero.core.storage import SideCopy, Storage
from truezero.core.unit_calls import UnitCalls
from truezero.sharding import hooks
from truezero.sharding.model import ShardedModel
from truezero.torch_private import SavedHooks
from truezero.transforms.chunks_and_tiles import ChunksAndTiles


class OffloadActivations(Extension):
    """Puts an `ActivationOffload`'s hooks around the model and each of its units, while the policy says so."""

    def __init__(self, model: ShardedModel, tiles: ChunksAndTiles | None) -> None:
        """`tiles` has the policy of a language model. For another model, offloading is always on."""
        self._offload, self._tiles = ActivationOffload(model.storage), tiles
        # For each followed module that is running, whether it has pushed the hooks.
        self._pushed: list[bool] = []
        for module in model.units if model.storage.device.type != "cpu" else ():
            hooks.follow(module, self)

    def before_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """This runs outside a unit's own hooks, which keep the weights and pass the rest on."""
        is_on = self._tiles is None or self._tiles.policy.offload_activations
        if saved_hooks := is_on and self._offload.saved_hooks():
            torch_private.push_saved_hooks(saved_hooks)
        self._pushed.append(bool(saved_hooks))

    def after_module(self, module: nn.Module) -> None:
        if self._pushed and self._pushed.pop():
            torch_private.pop_saved_hooks()


class ActivationOffload:
    """Makes saved-tensor hooks that move activations to the host, and bring them back ahead of their use."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._latest: Any = lambda: None  # A weak reference to the last `_Offloaded`.
        # By view and version, since several operations may save one tensor.
        self._saved: weakref.WeakValueDictionary[Any, _Offloaded] = weakref.WeakValueDictionary()

    def saved_hooks(self) -> SavedHooks | None:
        """The hooks to push now. None if nothing is saved, or if a checkpoint's or the script's hooks are in place."""
        if not torch.is_grad_enabled() or torch_private.in_backward() or not torch_private.saved_hooks_allowed():
            return None
        if UnitCalls.has_outer_hooks():
            return None
        of_unit = torch_private.current_saved_hooks()
        return functools.partial(self._pack, of_unit), functools.partial(_unpack, of_unit)

    @torch_private.never_compiled
    def _pack(self, of_unit: SavedHooks | None, tensor: Tensor) -> Any:
        if handle_for(tensor, {}, runtime.registry):  # The running unit gathers this weight again in backward.
            return of_unit[0](tensor) if of_unit else SavedActivation.of(tensor)
        saved = SavedActivation.of(tensor)
        if not _is_activation(tensor):
            return saved
        storage = tensor.untyped_storage()
        key = id(storage), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, saved.version
        if (known := self._saved.get(key)) and known.source() is storage:
            return known
        if earlier := self._latest():
            earlier.leave_device()
        self._saved[key] = offloaded = _Offloaded(saved, self._storage, self._latest)
        self._latest = weakref.ref(offloaded)
        return offloaded


def _unpack(of_unit: SavedHooks | None, packed: Any) -> Tensor:
    return of_unit[1](packed) if of_unit and not isinstance(packed, SavedActivation | _Offloaded) else packed.restore()


def _is_activation(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return False
    is_weight = isinstance(torch_private.view_base(tensor), nn.Parameter)
    return tensor.is_floating_point() and tensor.ndim > 1 and not is_weight


class _Offloaded:
    """One saved tensor. The last of a forward pass never leaves the device, since backward begins with it."""

    def __init__(self, saved: SavedActivation, storage: Storage, earlier: Any) -> None:
        self.source, self._storage, self._earlier = weakref.ref(saved.tensor.untyped_storage()), storage, earlier
        self._on_device: SavedActivation | None = saved
        with torch_private.unobserved():
            self._on_host = torch.empty_like(saved.tensor, device="cpu", pin_memory=True)
            with storage.side_stream("download") as copy:
                self._on_host.copy_(saved.tensor, non_blocking=True)
        self._copy: SideCopy = copy

    def leave_device(self) -> None:
        saved = self._on_device
        # One that has been written to stays, so that `restore` raises as autograd would.
        if saved and torch_private.version_of(saved.tensor) == saved.version:
            self._copy.wait_on_device()
            self._on_device = None

    def start_upload(self) -> None:
        if self._on_device is None:
            with torch_private.unobserved():
                values = torch.empty_like(self._on_host, device=self._storage.device)
                with self._storage.side_stream("upload") as self._copy:
                    values.copy_(self._on_host, non_blocking=True)
            self._on_device = SavedActivation.of(values)

    def restore(self) -> Tensor:
        self.start_upload()
        self._copy.wait_on_device()
        if earlier := self._earlier():
            earlier.start_upload()
        assert self._on_device is not None
        return self._on_device.restore()

    def __del__(self) -> None:
        if getattr(self, "_copy", None) and self._on_device:  # Its memory must not be reused while a copy runs.
            self._copy.wait_on_device()
