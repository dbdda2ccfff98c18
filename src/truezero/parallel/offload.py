"""`truezero.offload_activations`: what forward saves for backward waits in pinned host memory.

With gradient checkpointing that is the checkpoints' inputs, also in compiled blocks, which save nothing else. Copies
run on side streams: one tensor is on its way down during forward, and the next one on its way back during backward.
"""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.execution.runtime import runtime
from truezero.execution.saved_tensors import SavedActivation, handle_for
from truezero.params.storage import SideCopy, Storage


class ActivationOffload:
    """Saved-tensor hooks around the model and each of its units, wherever no one else's are in place."""

    def __init__(self, storage: Storage, modules: Iterable[nn.Module], cleanup: contextlib.ExitStack) -> None:
        self.is_on = False
        self._storage = storage
        self._latest: Any = lambda: None  # A weak reference to the last `_Offloaded`.
        # By view and version, since several operations may save one tensor.
        self._saved: weakref.WeakValueDictionary[Any, _Offloaded] = weakref.WeakValueDictionary()
        # For each hooked module that is running, whether it has pushed the hooks.
        self.pushed: list[bool] = []
        for module in modules if storage.device.type != "cpu" else ():
            runtime.offloaders[module] = self
            cleanup.callback(_forget, weakref.ref(module))
            # Outside a unit's hooks, which keep the weights and pass the rest on.
            cleanup.enter_context(nn.Module.register_forward_pre_hook(module, _enter, prepend=True))
            cleanup.enter_context(nn.Module.register_forward_hook(module, _leave, always_call=True))

    @torch_private.never_compiled
    def pack(self, tensor: Tensor) -> "SavedActivation | _Offloaded":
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

    def unpack(self, packed: "SavedActivation | _Offloaded") -> Tensor:
        return packed.restore()


def _is_activation(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return False
    is_weight = isinstance(torch_private.view_base(tensor), nn.Parameter) or handle_for(tensor, {}, runtime.registry)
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


@torch_private.never_compiled
def _enter(module: nn.Module, args: Any) -> None:
    if offload := runtime.offloaders.get(module):
        applies = offload.is_on and torch.is_grad_enabled() and not torch_private.in_backward()
        offload.pushed.append(applies and torch_private.saved_hooks_allowed() and not runtime.calls.has_outer_hooks())
        if offload.pushed[-1]:
            torch_private.push_saved_hooks((offload.pack, offload.unpack))


@torch_private.never_compiled
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    if (offload := runtime.offloaders.get(module)) and offload.pushed and offload.pushed.pop():
        torch_private.pop_saved_hooks()


def _forget(reference: "weakref.ref[nn.Module]") -> None:
    if (module := reference()) is not None:
        runtime.offloaders.pop(module, None)
