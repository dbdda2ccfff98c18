"""The one collective of sequence parallelism, as a differentiable operator that the compiler can keep in a graph."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truezero import torch_private
from truezero.core.runtime import runtime
from truezero.errors import RankError
from truezero.transforms.sequence.groups import groups


class Cut(NamedTuple):
    """Which span of one dimension belongs to each rank of the group. Spans may overlap, or be empty."""

    dim: int
    starts: Sequence[int]
    stops: Sequence[int]

    @classmethod
    def at(cls, dim: int, bounds: Sequence[int]) -> "Cut":
        return cls(dim, bounds[:-1], bounds[1:])

    @classmethod
    def everything(cls, dim: int, size: int, ranks: int) -> "Cut":
        return cls(dim, [0] * ranks, [size] * ranks)

    def part(self, tensor: Tensor, index: int) -> Tensor:
        return tensor.narrow(self.dim, self.starts[index], self.stops[index] - self.starts[index])


def even_bounds(total: int, parts: int) -> tuple[int, ...]:
    """The bounds of `parts` spans that are as equal as can be, the larger ones first."""
    return tuple(part * (total // parts) + min(part, total % parts) for part in range(parts + 1))


def exchange(
    tensors: Sequence[Tensor], cuts: Sequence[Cut], joins: Sequence[Cut], ranks: Sequence[int], what: str
) -> list[Tensor]:
    """Send each rank its `cut` of each tensor, and put what each sends at its `join`, summed where those overlap.

    That makes an all-to-all, an all-gather, a reduce-scatter or an all-reduce. Its transpose swaps the two.
    """
    # As an argument, since it decides the shapes, and ranks share the compiler's cache.
    place = list(ranks).index(runtime.world.rank)
    return _exchange(list(tensors), _flattened(cuts), _flattened(joins), list(ranks), place, what)


def _flattened(cuts: Sequence[Cut]) -> list[int]:
    return [number for cut in cuts for number in (cut.dim, *cut.starts, *cut.stops)]


def _cuts(numbers: list[int], ranks: int) -> list[Cut]:
    rows = (numbers[at : at + 2 * ranks + 1] for at in range(0, len(numbers), 2 * ranks + 1))
    return [Cut(row[0], row[1 : ranks + 1], row[ranks + 1 :]) for row in rows]


@torch.library.custom_op("truezero::exchange", mutates_args=())
def _exchange(
    tensors: list[Tensor], cuts: list[int], joins: list[int], ranks: list[int], place: int, what: str
) -> list[Tensor]:
    group = groups.by_ranks[tuple(ranks)]
    runtime.script_collectives += 1
    # A member may still be waiting for an all-gather of weights, which needs this rank.
    origins = groups.meet(ranks, f"exchanging {what} for sequence_parallel", groups.transposing)
    if len(set(origins) - {None}) > 1:
        raise RankError(
            f"With sequence_parallel, the ranks {ranks} backpropagate through different layers or forward passes: "
            f"{' and '.join(dict.fromkeys(filter(None, origins)))}. Call backward on the same losses in the same order."
        )
    groups.exchanges[tuple(ranks)] += 1
    with torch_private.unobserved():
        results = _empty_results(tensors, cuts, joins, ranks, place, what)
        for tensor, result, cut, join in zip(
            tensors, results, _cuts(cuts, group.size), _cuts(joins, group.size), strict=True
        ):
            _move(group, tensor, result, cut, join)
    return results


def _move(group: Any, tensor: Tensor, result: Tensor, cut: Cut, join: Cut) -> None:
    peers = range(group.size)
    spans = [span for span in zip(join.starts, join.stops, strict=True) if span[0] < span[1]]
    is_sum = any(earlier[1] != later[0] for earlier, later in itertools.pairwise(spans))
    outgoing = [cut.part(tensor, peer) for peer in peers]
    outgoing = [part if peer == group.index else part.contiguous() for peer, part in enumerate(outgoing)]
    places = [join.part(result, peer) for peer in peers]
    incoming = [place if place.is_contiguous() and not is_sum else place.new_empty(place.shape) for place in places]
    group.all_to_all(outgoing, incoming)()
    incoming[group.index] = outgoing[group.index]
    if is_sum:
        result.zero_()
    for place, part in zip(places, incoming, strict=True):  # In one order, so that all ranks get the same bits.
        if is_sum:
            place.add_(part)
        elif part is not place:
            place.copy_(part)


def _empty_results(
    tensors: list[Tensor], cuts: list[int], joins: list[int], ranks: list[int], place: int, what: str
) -> list[Tensor]:
    results = []
    for tensor, cut, join in zip(tensors, _cuts(cuts, len(ranks)), _cuts(joins, len(ranks)), strict=True):
        shape = list(tensor.shape)
        shape[cut.dim] = cut.stops[place] - cut.starts[place]
        shape[join.dim] = join.stops[-1]
        results.append(tensor.new_empty(shape))
    return results


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, ctx.cuts, ctx.joins, ctx.ranks, ctx.place, ctx.what = inputs
    is_traced, number = type(output[0]) is not Tensor, groups.exchanges[tuple(ctx.ranks)]
    ctx.origin = None if is_traced else f"exchange {number} ({groups.computing or ctx.what})"


def _transposed(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    what = f"the gradient of {ctx.what}"
    groups.transposing = ctx.origin
    try:
        return _exchange(gradients, ctx.joins, ctx.cuts, ctx.ranks, ctx.place, what), *[None] * 5
    finally:
        groups.transposing = None


_exchange.register_fake(_empty_results)
_exchange.register_autograd(_transposed, setup_context=_remember)
