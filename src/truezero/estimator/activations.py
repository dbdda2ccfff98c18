"""Measures activations by running forward and backward on tensors that have shapes but no memory."""

import copy
import functools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from truezero import torch_private
from truezero.config import Settings
from truezero.plan.shard_plan import CAST_DTYPES

# Parameter names in the order of their gradients, each with the peak activation bytes since the previous gradient.
Trace = dict[str, int]


class _Tally:
    def __init__(self) -> None:
        self.live = self.most = 0
        self._counted: set[int] = set()

    def count(self, tensor: Tensor, *, free: bool = False) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._counted:
            nbytes = 0 if free else storage.nbytes()
            self._counted.add(id(storage))
            weakref.finalize(storage, self._release, id(storage), nbytes)
            self.live += nbytes
            self.most = max(self.most, self.live)

    def _release(self, key: int, nbytes: int) -> None:
        self._counted.discard(key)
        self.live -= nbytes


def trace_activations(model: nn.Module, settings: Settings, loss_of: Callable[[nn.Module], Tensor]) -> Trace:
    """Measure activations in one forward and backward. `loss_of` gets a copy of `model` and makes the inputs."""
    tally, trace, mode = _Tally(), Trace(), torch_private.fake_tensors()

    def arrived(name: str, param: Tensor) -> None:
        param.grad = None
        trace[name], tally.most = tally.most, tally.live

    stand_ins: dict[int, Tensor] = {}
    with mode:
        for name, param in model.named_parameters():
            cast = settings.dtype != torch.float32 and param.dtype in CAST_DTYPES
            values = torch.empty(param.shape, dtype=settings.dtype if cast else param.dtype)
            stand_ins[id(param)] = stand_in = nn.Parameter(values, param.requires_grad)
            if param.requires_grad:
                stand_in.register_post_accumulate_grad_hook(functools.partial(arrived, name))
        stand_ins |= {id(buffer): torch.empty(buffer.shape, dtype=buffer.dtype) for buffer in model.buffers()}
    for tensor in stand_ins.values():
        tally.count(tensor, free=True)
    twin = copy.deepcopy(model, dict(stand_ins)).train()
    with mode, torch_private.watching_results(tally.count):
        with torch.autocast("cpu", settings.autocast_dtype, enabled=settings.autocast_dtype is not None):
            loss = loss_of(twin)
        loss.backward()
    return trace
