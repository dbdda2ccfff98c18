"""The two ways in which a script hands a group its batch: whole on every rank, or already sliced, as for Ulysses."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import Tensor

from truezero import torch_private
from truezero.errors import UsageError
from truezero.execution.runtime import runtime
from truezero.parallel.sequence.exchange import even_bounds
from truezero.parallel.sequence.slices import Slicing
from truezero.params.fingerprint import fold

# The inputs that have a value for each token.
_BY_TOKEN = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position"),
    *("token_type_ids", "mm_token_type_ids", "seq_idx"),
)


def tokens_of(arguments: dict[str, Any]) -> Tensor | None:
    return next((arguments[name] for name in _BY_TOKEN[:2] if isinstance(arguments.get(name), Tensor)), None)


def even_slicing(ranks: tuple[int, ...], length: int) -> Slicing:
    return Slicing(ranks, ranks.index(runtime.world.rank), even_bounds(length, len(ranks)), {})


def check_same_batch(ranks: tuple[int, ...], arguments: dict[str, Any]) -> None:
    """On an accelerator this waits for the device once."""
    tensors: list[Tensor] = []
    torch_private.map_instances(Tensor, tensors.append, [value for _, value in sorted(arguments.items())])
    digest = xxhash.xxh32(repr([(each.shape, each.dtype) for each in tensors]).encode())
    with torch_private.unobserved():
        folds = [fold(each.detach().contiguous()).to(runtime.world.device) for each in tensors if each.numel()]
        digest.update(torch.cat(folds).cpu().numpy().data)
    digests = runtime.script_waits.meet(ranks, "starting a forward pass with sequence_parallel", digest.intdigest())
    if others := [rank for rank, theirs in zip(ranks, digests, strict=True) if theirs != digests[0]]:
        raise UsageError(
            f"With sequence_parallel {len(ranks)}, the ranks {list(ranks)} must pass the same batch, but that of rank "
            f"{others[0]} differs from that of rank {ranks[0]}. Use the engine's loader or accelerate's, or choose "
            f"batches by engine.get_data_parallel_rank(), which is rank // {len(ranks)}."
        )


def sharing_gradients(slicing: Slicing, arguments: dict[str, Any]) -> dict[str, Any]:
    """The inputs that need a gradient, made so that each rank gets that of all slices and not only of its own."""
    wanting = {name: each for name, each in arguments.items() if isinstance(each, Tensor) and each.requires_grad}
    return {name: _MeanGradient.apply(each, slicing) for name, each in wanting.items()}


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, slicing: Slicing) -> Tensor:
        ctx.slicing = slicing
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.slicing.sum(gradient, "an input's gradient") / len(ctx.slicing.ranks), None


def slicing_of_script(ranks: tuple[int, ...], tokens: Tensor) -> Slicing:
    """Slices may differ in length."""
    shape = tokens.shape[0] << 40 | tokens.shape[1]
    shapes = runtime.script_waits.meet(ranks, "starting a forward pass on slices of a sequence", shape)
    rows, lengths = zip(*(divmod(each, 1 << 40) for each in shapes), strict=True)
    if len(set(rows)) > 1 or not all(lengths):
        raise UsageError(
            f"The ranks {list(ranks)} share their sequences, but have {list(rows)} rows of {list(lengths)} tokens. "
            "Give each a slice of the same batch, with at least one token, as UlyssesSPDataLoaderAdapter does."
        )
    return Slicing(ranks, ranks.index(runtime.world.rank), (0, *itertools.accumulate(lengths)), {})


def gathered_inputs(slicing: Slicing, arguments: dict[str, Any], names: tuple[str, ...] = _BY_TOKEN) -> dict[str, Any]:
    """Those of the script's slices that are not whole yet."""
    gathered = {}
    for name in names:
        if (given := arguments.get(name)) is None:
            continue
        if not isinstance(given, Tensor) or (name == "attention_mask" and given.ndim != 2):
            raise UsageError(f"With sequence parallelism, pass {name} as a [batch, tokens] tensor, or leave it out.")
        dim = 1 if name == "inputs_embeds" else given.ndim - 1
        if given.shape[dim] != slicing.length:
            gathered[name] = slicing.gather(given, dim, name)
    return gathered


def own_hidden_states(output: Any, slicing: Slicing) -> Any:
    """A backbone's output for the whole sequence, narrowed to this rank's slice."""
    return map_output(output, lambda each: slicing.own(each, 1), ("last_hidden_state", "hidden_states"))


def map_output(output: Any, change: Callable[[Tensor], Tensor], keys: tuple[str, ...] | None = None) -> Any:
    """Change the tensors in a model's output, or only those under `keys`."""
    if not isinstance(output, dict):
        return torch_private.map_instances(Tensor, change, output)
    for key, value in list(output.items()):
        if isinstance(value, Tensor | tuple | list) and (keys is None or key in keys):
            output[key] = torch_private.map_instances(Tensor, change, value)
    return output
