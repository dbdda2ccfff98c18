"""Lopsided batches, and a comparison of balance_tokens with one process."""

from unittest import mock

import torch.distributed as dist

import truezero
from support.language import own_loss, settings
from support.padded import COMPACT, padded
from support.training import parity
from truezero.transforms.tokens.setup import source_of

BALANCED = COMPACT | {"balance_tokens": True}
# By rank. Widths, row counts and the side of the padding differ.
LOPSIDED = (["abCDEF..", "abGHIJK.", ".lmNOPQR", "sTUVW..."], ["aB.", "cD."], [".eF.", "gH..", "iJ.."])
HOME_TOKENS = (69, 12, 18)


def lopsided(model, rank, step, seed=0):
    return padded(LOPSIDED[rank], 100 * step + 10 * seed + rank, model.device)


def usual_loss(model, rank, step):
    return own_loss(model, lopsided(model, rank, step))


def tokens_computed(engine):
    """A list that gets the number of tokens of each of this rank's calls of the decoder."""
    counts = []
    source_of(engine._sharded).watchers.append(lambda slots, tokens: counts.append(tokens))
    return counts


def balance_parity(build, loss_of=usual_loss, *, prepare=None, steps=2, config=None, compare=parity):
    """On a rank. Returns for each of rank 0's calls whether it has got rid of rows, and all ranks' warnings."""
    counts = []

    def watch(engine):
        counts.append(tokens_computed(engine))
        if prepare:
            prepare(engine)

    with mock.patch.object(truezero.log, "warn_once") as warn:
        compare(build, config or settings(**BALANCED), loss_of, steps=steps, prepare=watch)
    reports = [None] * dist.get_world_size()
    dist.all_gather_object(reports, (counts[0], [call.args[0] for call in warn.call_args_list]))
    return [count < HOME_TOKENS[0] for count in reports[0][0]], " ".join(line for _, lines in reports for line in lines)
