"""Measures activations for `truezero plan`: forward and backward run on tensors with shapes but no memory."""

import copy
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truezero import log, torch_private
from truezero.config import Settings
from truezero.config.blocks import Bf16
from truezero.plan.experts import find_experts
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


def language_loss(model: Any, tokens: int) -> Tensor:
    """The loss on `tokens` dummy tokens, in as few sequences as the model's context length allows."""
    rows = -(-tokens // (getattr(model.config, "max_position_embeddings", None) or tokens))
    ids = torch.zeros(rows, -(-tokens // rows), dtype=torch.long)
    if model.get_output_embeddings() is not None and "labels" in inspect.signature(model.forward).parameters:
        return model(input_ids=ids, labels=ids).loss
    return model(input_ids=ids)[0].float().mean()


def traces_of(model: Any, settings: Settings, tokens: int) -> dict[bool, Trace]:
    """Activation traces without and with gradient checkpointing. One empty trace if the model needs real values."""
    variants = {False: model}
    if model.supports_gradient_checkpointing:
        variants[True] = copy.deepcopy(model)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Its successor is too new.
            variants[True].gradient_checkpointing_enable({"use_reentrant": False})
    scale = 1
    if next(find_experts(model), None):  # Without values, torch's grouped products run only in bf16.
        scale, settings = settings.dtype.itemsize // 2, Settings(bf16=Bf16(enabled=True))
    try:
        traces = {
            recomputes: trace_activations(variant, settings, lambda twin: language_loss(twin, tokens))
            for recomputes, variant in variants.items()
        }
        return {on: {name: scale * nbytes for name, nbytes in trace.items()} for on, trace in traces.items()}
    except Exception as error:  # Whatever the model's own code raises.
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        log.warn(f"Activations are left out, since this model does not run on tokens without values ({reason}).")
        return {False: Trace()}
