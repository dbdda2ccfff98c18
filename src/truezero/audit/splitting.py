"""Each block gives the same result on a short sequence, split or whole.

The engine's survey looks for layers that mix tokens when it starts. This also sees the script's hooks, modules that
were swapped in later, and layers that hide a NaN.
"""

import torch
from torch import Tensor

from truezero.audit.findings import Finding, Tally
from truezero.audit.sketch import rounding_bound
from truezero.execution.runtime import runtime
from truezero.parallel import survey
from truezero.parallel.sequence.batches import even_slicing
from truezero.parallel.sequence.model import SequenceSplit
from truezero.parallel.sequence.slices import KEYWORD, Slicing, token_dim

_ROWS, _TOKENS_FOR_A_RANK = 5, 7


def compare_with_whole(split: SequenceSplit, autocast: torch.dtype | None, tally: Tally) -> None:
    """All ranks call this."""
    anatomy = split.anatomy
    slicing = even_slicing(split.ranks, _TOKENS_FOR_A_RANK * len(split.ranks) + 1)
    names = {module: name for name, module in anatomy.model.named_modules()}
    with survey.trial_runs(anatomy.model, autocast):
        with survey.recording(anatomy.blocks, before_hooks=True) as calls, split.suspended():
            survey.run_decoder(anatomy, _ROWS, slicing.length)
        for block, call in calls.items():
            if block not in split.split_blocks:
                continue
            whole = survey.first_of(call.output)
            sliced = survey.first_of(block(*call.args, **call.kwargs, **{KEYWORD: slicing})).clone()
            difference = _largest_difference(sliced, whole, slicing)
            if difference <= 4 * rounding_bound(autocast or whole.dtype, runtime.world.device):
                tally.counts["splitting", "blocks equal their whole result"] += 1
                continue
            problem = f"Split over {len(split.ranks)} ranks, this block's result is {difference:.1%} off the whole one."
            cause = "a layer or hook in it mixes tokens outside attention, or counts positions by itself."
            advice = "add that layer before initialize(), which then gathers its input, or turn sequence_parallel off."
            tally.findings.append(Finding("splitting", problem, cause, advice, names[block], difference=difference))


def _largest_difference(got: Tensor, want: Tensor, slicing: Slicing) -> float:
    """Relative, at the worst position. The median over rows forgives a token that rounding sent to other experts."""
    dim = token_dim(want, slicing.length)
    assert dim is not None
    got, want = (each.float().movedim((dim - 1, dim), (0, 1)).flatten(2) for each in (got, want))
    differences = (got - want).norm(dim=2) / want.norm(dim=2).clamp(min=1e-30)
    return float(differences.median(dim=0).values.max())
