"""Restores buffers, such as batch-norm statistics, that the batches of a skipped step have made non-finite."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from truezero import torch_private

# In elements. A larger buffer is usually constant, so its copy is on the host until the buffer is seen to change.
_LARGE = 1 << 20


class _Copy(NamedTuple):
    values: Tensor
    # The buffer's address and version when it was copied.
    stamp: tuple[int, int]


class BufferBackup:
    """Holds the buffers as they were when the current update's first batch came."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules())
        self._copies: dict[tuple[str, str], _Copy] = {}
        self._was_taken_in_forward = False
        self.take()

    def before_forward(self) -> None:
        """Copy the buffers at an update's first forward pass. Until then, the script may load or edit them."""
        if not self._was_taken_in_forward and torch.is_grad_enabled():
            self.take()
            self._was_taken_in_forward = True

    def after_step(self) -> None:
        if not self._was_taken_in_forward:  # The script calls the model and not the engine.
            self.take()
        self._was_taken_in_forward = False

    def take(self) -> None:
        earlier, self._copies = self._copies, {}
        with torch_private.unobserved():
            for buffers in self._by_module():
                for key, buffer in buffers.items():
                    old, is_large = earlier.pop(key, None), buffer.numel() > _LARGE
                    if old is None or not is_large or old.stamp != _stamp(buffer):
                        device = "cpu" if is_large and old is None else buffer.device
                        old = _Copy(buffer.detach().to(device, copy=True), _stamp(buffer))
                    self._copies[key] = old

    def restore(self, was_skipped: Tensor | None = None) -> None:
        """Reset the buffers of each module in which one is no longer finite.

        Pass `was_skipped` if only the device knows whether the step was skipped. The host then does not wait.
        """
        with torch_private.unobserved():
            for buffers in self._by_module():
                pairs = [
                    (buffer.data, old.values.to(buffer.device, buffer.dtype))
                    for key, buffer in buffers.items()
                    if (old := self._copies.get(key)) is not None and old.values.shape == buffer.shape
                    if was_skipped is None or buffer.numel() <= _LARGE or old.stamp != _stamp(buffer)
                ]
                # A mask may hold infinities by design.
                faults = [(~now.isfinite() & (now != old)).any() for now, old in pairs if now.is_floating_point()]
                if faults:
                    is_spoiled = torch.stack([fault.to(faults[0].device) for fault in faults]).any()
                    if was_skipped is not None:
                        is_spoiled &= was_skipped.to(is_spoiled.device, torch.bool)
                    elif not is_spoiled:
                        continue
                    for now, before in pairs:
                        now.copy_(torch.where(is_spoiled.to(now.device), before, now))

    def _by_module(self) -> Iterator[dict[tuple[str, str], Tensor]]:
        """The plain buffers of each module that has a floating-point one."""
        for path, module in self._modules.items():
            if not torch_private.has_buffers(module):  # Most have none, and this runs in every step.
                continue
            buffers = {(path, name): each for name, each in module.named_buffers(recurse=False) if _is_plain(each)}
            if any(buffer.is_floating_point() for buffer in buffers.values()):
                yield buffers


def _is_plain(buffer: Tensor) -> bool:
    """Whether `copy_` can restore a buffer: it is an ordinary dense tensor, neither quantised nor expanded."""
    if type(buffer) is not Tensor or buffer.layout != torch.strided or buffer.is_meta or buffer.is_inference():
        return False
    is_expanded = any(stride == 0 and size > 1 for size, stride in zip(buffer.shape, buffer.stride(), strict=True))
    return buffer.element_size() > 1 and not is_expanded


def _stamp(buffer: Tensor) -> tuple[int, int]:
    return buffer.data_ptr(), torch_private.version_of(buffer)
