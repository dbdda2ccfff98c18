"""Under `remove_padding`, a head computes only the tokens that have a label."""

import contextlib
import sys

import torch
from torch import Tensor

from truezero.distributed.streams import start_download
from truezero.semantics.patching import patched

# These ask `_use_triton` whether their fused head is to select the labelled tokens. Its kernels ask for themselves.
_TRL_HEADS = ("trl.trainer.utils", "trl.trainer.distillation_trainer")


class LabelCount:
    """Counts a call's labels. The count travels to the host while the decoder starts, and so shares its one wait."""

    _arrival: torch.Event | None

    def __init__(self, labels: Tensor, ignored: int) -> None:
        self._labels, self._ignored = labels, ignored
        count = (labels != ignored).sum()
        self._count, self._arrival = (count, None) if count.is_cpu else start_download(count)

    def __int__(self) -> int:
        if self._arrival is not None and not self._arrival.query():
            self._arrival.synchronize()
        return int(self._count)

    def is_of(self, labels: Tensor, ignored: int) -> bool:
        """A model may give its loss other labels than it got."""
        return labels is self._labels and ignored == self._ignored

    def labelled(self, hidden: Tensor, targets: Tensor) -> list[Tensor]:
        """Both as one row, which has every token with a target. It is never empty, so that a graph remains."""
        targets = targets.flatten()
        chosen = (targets == self._ignored).to(torch.uint8).argsort(stable=True)[: max(int(self), 1)]
        return [each.index_select(0, chosen)[None] for each in (hidden.flatten(0, 1), targets)]


def select_labelled_in_trl(cleanup: contextlib.ExitStack) -> None:
    """trl's fused heads do so by themselves with Triton, and score every position elsewhere."""
    for module in map(sys.modules.get, _TRL_HEADS):
        if hasattr(module, "_use_triton"):
            cleanup.enter_context(patched(module, "_use_triton", _always))


def _always(device: torch.device) -> bool:
    return True
