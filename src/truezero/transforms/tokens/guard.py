"""Stops a run whose loss reads a position that `remove_padding` has dropped."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from truezero import log, torch_private
from truezero.core.extension import Extension
from truezero.core.runtime import runtime
from truezero.distributed.streams import start_download
from truezero.errors import UsageError
from truezero.sharding.model import ShardedModel
from truezero.transforms.base.transform import is_proving
from truezero.transforms.tokens import zero_slope

_MESSAGE = (
    "The loss reads a position that attention_mask marks as padding. Under remove_padding that position is not "
    "computed, so the step's gradients are discarded. Mask the loss, or pass the labels to the model, or set "
    '"truezero": {"remove_padding": false}.'
)


class PaddingGuard(Extension):
    """Looks for a gradient at the dropped positions, with no host wait.

    If there is one, the device turns the pass's gradients into NaN, so the update is skipped. A flag travels to the
    host meanwhile. Once any rank's host has received it, all ranks raise after the next update.
    """

    def __init__(self, model: ShardedModel) -> None:
        self._model = weakref.proxy(model)
        self._pending: list[tuple[Tensor, torch.Event | None]] = []
        self._has_found = self._has_outputs = False
        self._is_fp16 = torch.float16 in (model.settings.dtype, model.settings.autocast_dtype)

    def watch(self, output: Any) -> None:
        """`output` is the decoder's, and may have dropped positions."""
        self._has_outputs = True
        zero_slope.tag_outputs(output)

    @contextlib.contextmanager
    def around_autograd(self, roots: Sequence[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            if self._has_outputs and not is_proving() and not torch_private.in_backward():
                hook = functools.partial(zero_slope.inject_marker, is_fp16=self._is_fp16)
                for node in zero_slope.nodes_to_hook(roots):
                    hooks.enter_context(node.register_hook(hook))
            yield

    def checked(self, kept: Tensor, dropped: Tensor) -> Tensor:
        """The gradient of the `kept` positions, or NaN. An overflow turns zeros into NaN, so those do not count."""
        is_read = (dropped.abs() > 0).any()
        if not is_proving():
            self._pending.append((is_read, None) if is_read.is_cpu else start_download(is_read))
            self._take_arrivals()
        return kept.masked_fill(is_read, torch.nan)

    def _take_arrivals(self, *, wait: bool = False) -> None:
        while self._pending:
            if (arrival := self._pending[0][1]) is not None and not arrival.query():
                if not wait:
                    return
                arrival.synchronize()
            if self._pending.pop(0)[0]:
                self._has_found = True
                log.warn_once(_MESSAGE, any_rank=True)

    def before_other_work(self, work: str, elements: int) -> None:
        """A save may follow the run's last update, so warn now. The skipped update left the weights safe to save."""
        self._take_arrivals(wait=True)

    def close(self) -> None:
        self._take_arrivals(wait=True)

    def has_news(self) -> bool:
        self._take_arrivals()
        return self._has_found or bool(self._pending)

    def after_update(self) -> None:
        self._has_outputs = False
        if not self._model.has_news:
            return
        self._take_arrivals()
        has_found, self._has_found = self._has_found, False
        if any(runtime.all_gather_object("checking the gradients at dropped positions", has_found)):
            raise UsageError(_MESSAGE)
