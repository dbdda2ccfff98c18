"""Calls the decoder on other rows than the script has passed: a host's batch, or the rank's own batch again."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from truezero.core.runtime import runtime
from truezero.semantics.patching import patched
from truezero.transforms.balance.conditions import Checked, Conditions
from truezero.transforms.balance.inputs import MustStay, RowInputs
from truezero.transforms.base.deferred import Deferred
from truezero.transforms.base.forward_call import map_output
from truezero.transforms.base.module_state import autocast_to
from truezero.transforms.layout.blocks import CACHE_NAMES
from truezero.transforms.tokens.inputs import HostBatch
from truezero.transforms.tokens.source import CompactTokens


@dataclasses.dataclass
class Computation:
    """One call of the decoder, with all that is needed to make it again in backward."""

    forward: Callable[..., Any]
    compact: CompactTokens
    conditions: Conditions
    checked: Checked
    inputs: RowInputs
    batch: HostBatch

    def __post_init__(self) -> None:
        # The script may refill its tensors before backward. Autograd watches those that need a gradient.
        copies = {name: each.clone() for name, each in self.inputs.tensors.items() if not each.requires_grad}
        self.inputs = self.inputs._replace(tensors=self.inputs.tensors | copies)

    def run(self, tensors: dict[str, Tensor], batch: HostBatch) -> tuple[Any, list[Tensor]]:
        """The decoder's output, and its tensors as `[rows, length, ...]`."""
        # Some decoders write to their input, which a leaf forbids.
        copies = {name: each.clone() for name, each in tensors.items() if each.requires_grad}
        with patched(self.compact, "primed", batch):
            output = self.forward(**self.inputs.as_arguments(tensors | copies))
        if any(output[name].get_seq_length() for name in output if name in CACHE_NAMES):
            raise MustStay("the decoder fills a cache. Pass use_cache=False")
        results: list[Tensor] = []

        def collect(tensor: Tensor) -> Tensor:
            results.append(_by_row(tensor, batch.real.shape))
            return tensor

        return map_output(output, collect), results

    @contextlib.contextmanager
    def repeated(self, leaves: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """The outputs of the rank's own batch, with `leaves` as its differentiable inputs. Run backward inside."""
        tensors = self.inputs.tensors | dict(zip(self.inputs.differentiable, leaves, strict=True))
        with self.conditions.as_at(self.checked):
            autocast = autocast_to(self.checked.autocast, runtime.world.device)
            with torch.enable_grad(), autocast, self.compact.masks.recording():
                _, results = self.run(tensors, self.batch)
            yield results


def _by_row(output: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Router logits have their rows flattened with the tokens."""
    output = output.whole() if isinstance(output, Deferred) else output
    if output.ndim == 2 and len(output) == shape[0] * shape[1]:
        return output.unflatten(0, shape)
    if output.ndim < 3 or output.shape[:2] != shape:
        raise MustStay("the decoder has an output that cannot be cut into rows")
    return output
