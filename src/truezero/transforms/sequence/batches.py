"""The two ways in which a script hands a group its batch: whole on every rank, or already sliced, as for Ulysses."""

import itertools
from typing import Any

import torch
import xxhash
from torch import Tensor

from truezero import torch_private
from truezero.core.runtime import runtime
from truezero.errors import UsageError
from truezero.semantics.fingerprint import fold
from truezero.transforms.base.forward_call import map_output
from truezero.transforms.layout.token_layout import Layouts
from truezero.transforms.sequence.groups import groups
from truezero.transforms.sequence.slices import Slices

# The inputs that have a value for each token.
_BY_TOKEN = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position"),
    *("token_type_ids", "mm_token_type_ids", "seq_idx"),
)


def check_same_batch(ranks: tuple[int, ...], arguments: dict[str, Any]) -> None:
    """On an accelerator this waits for the device once."""
    tensors = torch_private.instances_in(Tensor, [value for _, value in sorted(arguments.items())])
    digest = xxhash.xxh32(repr([(each.shape, each.dtype) for each in tensors]).encode())
    with torch_private.unobserved():
        folds = [fold(each.detach().contiguous()).to(runtime.world.device) for each in tensors if each.numel()]
        digest.update(torch.cat(folds).cpu().numpy().data)
    digests = groups.meet(ranks, "starting a forward pass with sequence_parallel", digest.intdigest())
    if others := [rank for rank, theirs in zip(ranks, digests, strict=True) if theirs != digests[0]]:
        raise UsageError(
            f"With sequence_parallel {len(ranks)}, the ranks {list(ranks)} must pass the same batch, but that of rank "
            f"{others[0]} differs from that of rank {ranks[0]}. Use the engine's loader or accelerate's, or choose "
            f"batches by engine.get_data_parallel_rank(), which is rank // {len(ranks)}."
        )


def sharing_gradients(slices: Slices, arguments: dict[str, Any]) -> dict[str, Any]:
    """The inputs that need a gradient, made so that each rank gets that of all slices and not only of its own."""
    wanting = {name: each for name, each in arguments.items() if isinstance(each, Tensor) and each.requires_grad}
    return {name: _MeanGradient.apply(each, slices) for name, each in wanting.items()}


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, slices: Slices) -> Tensor:
        ctx.slices = slices
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.slices.sum(gradient, "an input's gradient") / len(ctx.slices.ranks), None


def slices_of_script(ranks: tuple[int, ...], tokens: Tensor) -> Slices:
    """Slices may differ in length."""
    shapes = groups.meet(ranks, "starting a forward pass on slices of a sequence", tuple(tokens.shape[:2]))
    rows, lengths = zip(*shapes, strict=True)
    if len(set(rows)) > 1 or not all(lengths):
        raise UsageError(
            f"The ranks {list(ranks)} share their sequences, but have {list(rows)} rows of {list(lengths)} tokens. "
            "Give each a slice of the same batch, with at least one token, as UlyssesSPDataLoaderAdapter does."
        )
    return Slices(
        ranks, ranks.index(runtime.world.rank), rows[0], (0, *itertools.accumulate(lengths)), has_whole_loss=False
    )


def gathered_inputs(slices: Slices, arguments: dict[str, Any], names: tuple[str, ...] = _BY_TOKEN) -> dict[str, Any]:
    """The inputs that the script has sliced, made whole."""
    gathered = {}
    for name in names:
        if (given := arguments.get(name)) is None:
            continue
        if not isinstance(given, Tensor) or (name == "attention_mask" and given.ndim != 2):
            raise UsageError(f"With sequence parallelism, pass {name} as a [batch, tokens] tensor, or leave it out.")
        dim = 1 if name == "inputs_embeds" else given.ndim - 1
        if given.shape[dim] != slices.shape[1]:
            gathered[name] = slices.restore(given, dim, name)
    return gathered


def own_hidden_states(output: Any, slices: Slices) -> Any:
    """A backbone's output for the whole sequence, narrowed to this rank's slice."""
    return map_output(output, lambda each: Layouts((slices,)).select(each, 1), ("last_hidden_state", "hidden_states"))
