"""Padded batches with common prompts, and a comparison of compact tokens with one process on the padded batch."""

from unittest import mock

import torch

import truezero
from support.language import lengths_seen, own_loss, settings
from support.training import parity

COMPACT = {"remove_padding": True, "share_prefixes": True}
# A letter stands for three tokens, and a dot for three of padding. Capitals have labels.
ROWS = {
    "right padded": ["aBCDEF", "gH....", "ijK..."],
    "pairs": ["abCD..", "eFGHIJ", "abK...", "eLM..."],
    "groups": ["..aBC.", "defG..", "..aH..", "defIJK", "..a..."],
    "turns": ["abCdE.", "abCdFG", "abH...", "abCd..", "abCdE."],
    "gaps": ["ab.cD.", "ab.cEF", "g..hI."],
    "full": ["aBCDEF", "gHIJKL"],
}


def padded(rows, seed=0, device="cpu"):
    rows = ROWS[rows] if isinstance(rows, str) else rows
    words = torch.randint(3, 61, (26, 3), generator=torch.Generator().manual_seed(seed))
    words[:, 0] = 3 + torch.randperm(58, generator=torch.Generator().manual_seed(seed))[:26]

    def of_letters(value):
        return torch.tensor([[value(letter) for letter in row] for row in rows])

    mask, is_labelled = (of_letters(each).repeat_interleave(3, 1) for each in (str.isalpha, str.isupper))
    ids = words[of_letters(lambda letter: (ord(letter.lower()) - ord("a")) % 26)].flatten(1)
    ids[~mask] = 2  # Not the configs' own pad id, whose embedding is zero.
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~is_labelled, -100)}
    return {name: value.to(device) for name, value in inputs.items()}


def real_tokens(rows):
    return 3 * sum(map(str.isalpha, "".join(ROWS[rows])))


def distinct_tokens(rows):
    return 3 * len({row[: at + 1].lower() for row in ROWS[rows] for at, letter in enumerate(row) if letter != "."})


def last_mlp(model):
    names = ("mlp", "feed_forward", "out_proj")
    modules = model.get_decoder().named_modules()
    return [module for name, module in modules if name.rpartition(".")[2] in names][-1]


def compact_parity(build, rows, loss=own_loss, prepare=None, steps=1, stage=3, lines=(), **keys):
    """On a rank. Returns the lengths that the last MLP has seen. Each warning must hold one of `lines`, in turn."""
    seen, devices = [], []

    def watch(engine):
        devices.append(engine.device)
        seen.append(lengths_seen(last_mlp(engine.module)))
        if prepare:
            prepare(engine)

    def loss_of(model, rank, step):
        return loss(model, padded(rows[step] if isinstance(rows, tuple) else rows, 100 * step + rank, devices[0]))

    with mock.patch.object(truezero.log, "warn_once") as warn:
        parity(build, settings(stage, **COMPACT | keys), loss_of, steps=steps, prepare=watch)
    told = list(dict.fromkeys(call.args[0] for call in warn.call_args_list))
    assert len(told) == len(lines) and all(map(str.__contains__, told, lines)), told
    return set(seen[0])
