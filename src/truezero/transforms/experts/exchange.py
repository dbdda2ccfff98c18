"""Sends rows to the owners of their experts, computes there, and sends the results back. All of a group call these."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truezero.distributed.group import Group
from truezero.transforms.experts.local_experts import LocalExperts
from truezero.transforms.experts.routes import Wave


class Tokens(NamedTuple):
    """The arguments of an experts module."""

    hidden: Tensor  # [tokens, width]
    chosen: Tensor  # [tokens, k], the indexes of their experts
    routing: Tensor  # [tokens, k], the weight of each expert's result


class Gradients(NamedTuple):
    hidden: Tensor
    routing: Tensor
    # By parameter: of the local experts, from all ranks' tokens.
    weights: dict[Any, Tensor]


def forward(group: Group, waves: Iterable[Wave], experts: LocalExperts, tokens: Tokens) -> Tensor:
    def work(slots: int, hidden: Tensor, chosen: Tensor, routing: Tensor) -> list[Tensor]:
        at, rows = _own_slots(experts, chosen, slots)
        return [sum_rows(experts.compute(hidden[rows], chosen.view(-1)[at], routing.view(-1)[at]), rows, len(hidden))]

    return _in_waves(group, waves, tokens, [tokens.hidden], work)[0]


def backward(group: Group, waves: Iterable[Wave], experts: LocalExperts, tokens: Tokens, gradient: Tensor) -> Gradients:
    def work(slots: int, hidden: Tensor, chosen: Tensor, routing: Tensor, gradient: Tensor) -> list[Tensor]:
        at, rows = _own_slots(experts, chosen, slots)
        of_hidden, of_slots = experts.gradients(hidden[rows], chosen.view(-1)[at], routing.view(-1)[at], gradient[rows])
        of_routing = routing.new_zeros(routing.numel()).scatter_(0, at, of_slots).view_as(routing)
        return [sum_rows(of_hidden, rows, len(hidden)), of_routing]

    of_hidden, of_routing = _in_waves(group, waves, [*tokens, gradient], [tokens.hidden, tokens.routing], work)
    return Gradients(of_hidden, of_routing, experts.weight_gradients())


def _in_waves(
    group: Group,
    waves: Iterable[Wave],
    inputs: Sequence[Tensor],
    like: Sequence[Tensor],
    work: Callable[..., list[Tensor]],
) -> list[Tensor]:
    """`work` maps the rows of `inputs` that arrive to rows of the results, which have the shapes of `like`."""
    results = [each.new_empty(each.shape) for each in like]
    for wave in waves:
        rows = _all_to_all(group, [each[wave.tokens] for each in inputs], wave.sent, wave.received)
        rows = work(wave.slots, *rows) if wave.slots else [each.new_empty(0, each.shape[1]) for each in like]
        rows = _all_to_all(group, rows, wave.received, wave.sent)
        for result in results:
            result[wave.span] = sum_rows(rows.pop(0), wave.tokens - wave.span.start, wave.span.stop - wave.span.start)
    return results


def _own_slots(experts: LocalExperts, chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` places in `chosen` that name a local expert, and their rows. `nonzero` would wait."""
    is_foreign = (chosen < experts.indexes.start) | (chosen >= experts.indexes.stop)
    at = is_foreign.view(-1).to(torch.uint8).argsort(stable=True)[:count]
    return at, at // chosen.shape[1]


def _all_to_all(group: Group, tensors: list[Tensor], sent: list[int], received: list[int]) -> list[Tensor]:
    if group.handle is None:
        return tensors
    results, waits = [each.new_empty(sum(received), each.shape[1]) for each in tensors], []
    for tensor, result in zip(tensors, results, strict=True):
        outgoing, incoming = _split(tensor.contiguous(), sent), _split(result, received)
        waits.append(group.all_to_all(outgoing, incoming))
        incoming[group.index].copy_(outgoing[group.index])
    for wait in waits:
        wait()
    return results


def _split(rows: Tensor, counts: list[int]) -> list[Tensor]:
    return [rows[start:stop].view(-1) for start, stop in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def sum_rows(values: Tensor, targets: Tensor, count: int) -> Tensor:
    """`count` rows, each the sum of the `values` that have it as their target.

    Unlike `index_add_`, this sums 16-bit values in fp32, and gives the same bits each time on a GPU.
    """
    if not len(values):
        return values.new_zeros(count, values.shape[1])
    targets, order = targets.sort(stable=True)
    starts = torch.searchsorted(targets, torch.arange(count, device=targets.device))
    return torch.nn.functional.embedding_bag(order, values, starts, mode="sum")
