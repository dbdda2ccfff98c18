"""`truezero.offload_activations` and `cpu_checkpointing`: what forward saves for backward waits in pinned host memory.

With gradient checkpointing that is the checkpoints' inputs, also in compiled blocks, which save nothing else. Copies
run on side streams: one tensor is on its way down during forward, and the next one on its way back during backward.
"""

import collections
import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truezero import log, torch_private
from truezero.config.memory import decimal_size
from truezero.core.extension import Extension
from truezero.core.runtime import runtime
from truezero.core.saved_tensors import SavedActivation, handle_for
from truezero.core.storage import SideCopy, Storage
from truezero.core.unit_calls import UnitCalls
from truezero.device_memory import new_buffer
from truezero.features.memory.host import host_memory
from truezero.sharding import hooks
from truezero.sharding.model import ShardedModel
from truezero.torch_private import SavedHooks
from truezero.transforms.chunks_and_tiles import ChunksAndTiles

# torch rounds pinned memory up to a power of two, and caches it by size. Pieces of this size waste nothing, and serve
# sequences of any length.
_PIECE_BYTES = 1 << 25
# A tensor of this size comes back only when it is needed. Its block computes for so long that the wait does not show.
_TOO_LARGE_TO_PREFETCH = 1 << 31
# Offloading leaves this share of the host's memory free.
_HOST_RESERVE = 0.05
# A gradient and Adam's two moments, for each element.
_STATE_BYTES = 12
# A view with more gaps than this for each element stays on the device, since the gaps would travel too.
_MOST_GAPS = 16


class OffloadActivations(Extension):
    """Puts an `ActivationOffload`'s hooks around the model and each of its units, while the policy says so.

    With `cpu_checkpointing` it also puts them around each stack of transformers' checkpointed layers.
    """

    def __init__(self, model: ShardedModel, tiles: ChunksAndTiles | None) -> None:
        """`tiles` has the policy of a language model. For another model, the config decides."""
        self._tiles, self._is_asked_for = tiles, bool(model.settings.truezero.offload_activations)
        on_host = (
            flat for flat in model.flats if flat.placement.trainable and flat.placement.master_tier.medium == "cpu"
        )
        state_to_come = sum(flat.layout.shard_numel for flat in on_host) * _STATE_BYTES * model.world.node_size
        self._offload = ActivationOffload(model.storage, state_to_come)
        # For each followed module that is running, whether offloading is on inside, and whether it has pushed hooks.
        self._running: list[tuple[bool, bool]] = []
        self._stacks = weakref.WeakSet[nn.Module]()
        if model.settings.activation_checkpointing.cpu_checkpointing:
            self._stacks.update(module for module in model.module.modules() if _checkpointable_layers(module))
        if model.storage.device.type != "cpu" and (tiles or self._is_asked_for or self._stacks):
            for module in (*model.units, *self._stacks):
                hooks.follow(module, self)

    def after_update(self) -> None:
        self._offload.spoken_for = 0

    def before_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """This runs outside a unit's own hooks, which keep the weights and pass the rest on."""
        is_on = self._tiles.policy.offload_activations if self._tiles else self._is_asked_for
        if module in self._stacks:
            is_on |= any(layer.training and layer.gradient_checkpointing for layer in _checkpointable_layers(module))
        is_on |= any(is_on for is_on, _ in self._running)
        if saved_hooks := is_on and self._offload.saved_hooks():
            torch_private.push_saved_hooks(saved_hooks)
        self._running.append((is_on, bool(saved_hooks)))

    def after_module(self, module: nn.Module) -> None:
        if self._running and self._running.pop()[1]:
            torch_private.pop_saved_hooks()


def _checkpointable_layers(module: nn.Module) -> list[Any]:
    stacks = (child for child in module.children() if isinstance(child, nn.ModuleList))
    return [layer for stack in stacks for layer in stack if hasattr(layer, "gradient_checkpointing")]


class ActivationOffload:
    """Makes saved-tensor hooks that move activations to the host, and bring them back ahead of their use."""

    def __init__(self, storage: Storage, spoken_for: int = 0) -> None:
        """`spoken_for` is host memory that the optimizers of this node have yet to take."""
        self._storage, self.spoken_for = storage, spoken_for
        self._latest: Any = lambda: None  # A weak reference to the last `_Offloaded`.
        # By range and version, since several operations may save views of one tensor.
        self._saved: weakref.WeakValueDictionary[Any, _Offloaded] = weakref.WeakValueDictionary()
        # By `_bin_of`: the pieces that have been freed. torch keeps them, and reuses each only for its own size.
        self._cached: collections.Counter[int] = collections.Counter()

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
        storage, (start, stop) = tensor.untyped_storage(), _range_of(tensor)
        key = id(storage), start, stop, tensor.dtype, saved.version
        if not (offloaded := self._saved.get(key)) or offloaded.source() is not storage:
            if earlier := self._latest():
                earlier.leave_device()
            with torch_private.unobserved():
                values = SavedActivation(saved.tensor.as_strided((stop - start,), (1,), start), saved.version)
                if (pieces := self._pin(values.tensor)) is None:
                    return saved
                self._saved[key] = offloaded = _Offloaded(values, pieces, self._storage, self._latest)
            weakref.finalize(offloaded, self._cached.update, [_bin_of(piece.nbytes) for piece in pieces])
            self._latest = weakref.ref(offloaded)
        return _OffloadedView(offloaded, tensor.shape, tensor.stride(), int(tensor.storage_offset()) - start)

    def _pin(self, values: Tensor) -> list[Tensor] | None:
        """Host memory for `values`, or None if the host is full. The node's other ranks take theirs meanwhile."""
        pieces: list[Tensor] = []
        most = _PIECE_BYTES // values.itemsize
        for start in range(0, len(values), most):
            numel = min(most, len(values) - start)
            if self._cached[size := _bin_of(numel * values.itemsize)]:
                self._cached[size] -= 1
            elif (host := host_memory()).available - self.spoken_for < _HOST_RESERVE * host.total:
                log.warn_once(
                    f"This job's {decimal_size(host.total)} of host memory are full, so some activations stay on "
                    "the device. Give the job more host memory, or each rank fewer tokens."
                )
                self._cached.update(_bin_of(piece.nbytes) for piece in pieces)
                return None
            pieces.append(self._storage.staging.empty((numel,), values.dtype))
        return pieces


def _bin_of(nbytes: int) -> int:
    """The power of two that torch rounds a pinned allocation up to."""
    return (nbytes - 1).bit_length()


def _unpack(of_unit: SavedHooks | None, packed: Any) -> Tensor:
    return (
        of_unit[1](packed) if of_unit and not isinstance(packed, SavedActivation | _OffloadedView) else packed.restore()
    )


def _is_activation(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return False
    is_weight = isinstance(torch_private.view_base(tensor), nn.Parameter)
    is_dense = 0 < _extent(tensor) <= _MOST_GAPS * tensor.numel()
    return tensor.is_floating_point() and tensor.ndim > 1 and is_dense and not is_weight


def _extent(tensor: Tensor) -> int:
    """The elements of its storage from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _range_of(tensor: Tensor) -> tuple[int, int]:
    """The elements of its storage that travel. A view of most of it takes all, so that q, k and v share one copy."""
    start, extent, whole = (
        int(tensor.storage_offset()),
        _extent(tensor),
        tensor.untyped_storage().nbytes() // tensor.itemsize,
    )
    return (0, whole) if 2 * extent > whole else (start, start + extent)


class _OffloadedView(NamedTuple):
    """A saved tensor. It comes back with its strides, since kernels check them, and a broadcast takes no memory."""

    values: "_Offloaded"
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def restore(self) -> Tensor:
        values = self.values.restore()
        with torch_private.unobserved():
            return values.as_strided(self.shape, self.strides, values.storage_offset() + self.offset)


class _Offloaded:
    """A range of one storage. The last of a forward pass never leaves the device, since backward begins with it."""

    def __init__(self, saved: SavedActivation, pieces: list[Tensor], storage: Storage, earlier: Any) -> None:
        self.source, self._storage, self._earlier = weakref.ref(saved.tensor.untyped_storage()), storage, earlier
        self._on_device: SavedActivation | None = saved
        self.nbytes = saved.tensor.nbytes
        self._pieces, self._lengths = pieces, [len(piece) for piece in pieces]
        with storage.side_stream("download") as copy:
            for piece, part in zip(pieces, saved.tensor.split(self._lengths), strict=True):
                piece.copy_(part, non_blocking=True)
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
                values = new_buffer(sum(self._lengths), self._pieces[0].dtype, self._storage.device)
                with self._storage.side_stream("upload") as self._copy:
                    for part, piece in zip(values.split(self._lengths), self._pieces, strict=True):
                        part.copy_(piece, non_blocking=True)
            self._on_device = SavedActivation.of(values)

    def restore(self) -> Tensor:
        self.start_upload()
        self._copy.wait_on_device()
        if (earlier := self._earlier()) and earlier.nbytes < _TOO_LARGE_TO_PREFETCH:
            earlier.start_upload()
        assert self._on_device is not None
        return self._on_device.restore()

    def __del__(self) -> None:
        if getattr(self, "_copy", None) and self._on_device:  # Its memory must not be reused while a copy runs.
            self._copy.wait_on_device()
